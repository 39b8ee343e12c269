/* How lanes end. */
#ifndef MU_GPU_TEARDOWN_H
#define MU_GPU_TEARDOWN_H

#include "gpu/backend.h"

/* With the lock: sets `stopping`, and has the lanes end. */
void mu_gpu_stop_lanes(mu_gpu *gpu);
/* The last act of the lane's thread, without the lock. False if the process's exit cut it short. */
bool mu_lane_tear_down(mu_lane *lane);

#endif
