/* Making lanes, each with the job that serves it. */
#ifndef MU_GPU_WORKER_H
#define MU_GPU_WORKER_H

#include "gpu/backend.h"

static inline _Atomic(mu_lane *) *mu_lane_slot(mu_gpu *gpu, mu_lane_kind kind, int peer) {
    if (kind == MU_LANE_COLLECTIVE)
        return &gpu->collective_lane;
    if (kind == MU_LANE_SELF)
        return &gpu->self_lane;
    return &gpu->pair_lanes[2 * (size_t)peer + (kind == MU_LANE_RECV)];
}

/* Without the lock. From the call of a suspend on, a pair's lane is made only for a peer that has
 * the other end. */
muster_status mu_lane_make(mu_gpu *gpu, mu_lane_kind kind, int peer, bool for_peer, mu_lane **lane);
/* Without the lock: makes all that it lacks in one step, so that each knows how many there are. */
muster_status mu_lanes_make_for_batch(mu_gpu *gpu, mu_op *batch);

/* Without the lock; makes it if need be. */
static inline muster_status mu_lane_get(mu_gpu *gpu, mu_lane_kind kind, int peer, mu_lane **lane) {
    *lane = *mu_lane_slot(gpu, kind, peer);
    return MU_LIKELY(*lane) ? MUSTER_OK : mu_lane_make(gpu, kind, peer, false, lane);
}

#endif
