/* The part of the call check that is for groups with `holds.are_needed`; see check.h. */
#ifndef MU_GPU_HOLD_H
#define MU_GPU_HOLD_H

#include "gpu/backend.h"

/* Without the lock, in the context, before the task is launched: sets `held` if streams are to wait
 * for its check as well as for its kernel. */
muster_status mu_hold_begin(mu_task *task);
/* For a task that is held. */
muster_status mu_hold_stream(const mu_task *task, mu_stream *stream);
/* Without the lock, once the group is stopping and its streams may go on. */
void mu_holds_open_all(mu_gpu *gpu);

#endif
