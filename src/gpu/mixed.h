/* A rank among ranks of PyTorch's NCCL backend makes the communicators that they make.
 *
 * With `device_id` (eager) PyTorch makes one at once, and runs everything on it. Without it (lazy)
 * it makes that one at the first collective or batch, and one for each pair at its first lone
 * transfer, which serves both directions. */
#ifndef MU_GPU_MIXED_H
#define MU_GPU_MIXED_H

#include "gpu/backend.h"

/* MUSTER_ERR_UNSUPPORTED for a call whose NCCL operations would not be PyTorch's. */
muster_status mu_mixed_check(const mu_op *entry);
/* On the lane's thread. */
muster_status mu_mixed_connect(mu_lane *lane);

static inline mu_lane_kind mu_mixed_lane_kind(const mu_op *unit) {
    bool is_lazy = unit->ledger->peers == MU_LAZY_TORCH_PEERS;
    return is_lazy && mu_kind_is_transfer(unit->signature.kind) ? MU_LANE_SEND : MU_LANE_COLLECTIVE;
}

#endif
