/* A rank among ranks of PyTorch's NCCL backend makes the communicators that they make.
 *
 * With `device_id` (eager) PyTorch makes one at once, and runs everything on it. Without it (lazy)
 * it makes that one at the first collective or batch, and one for each pair at its first lone
 * transfer, which serves both directions. */
#include "gpu/backend.h"

#include "store/torch_job.h"

#include <stdio.h>

static mu_lane_kind eager_lane_kind(const mu_op *unit) {
    (void)unit;
    return MU_LANE_COLLECTIVE;
}

static mu_lane_kind lazy_lane_kind(const mu_op *unit) {
    return mu_kind_is_transfer(unit->signature.kind) ? MU_LANE_SEND : MU_LANE_COLLECTIVE;
}

static muster_status check(const mu_op *entry) {
    const mu_signature *signature = &entry->signature;
    bool is_transfer = mu_kind_is_transfer(signature->kind);
    const char *refused = NULL;
    if (signature->flags & MU_UNEVEN)
        refused = "_v collective";
    else if (is_transfer && entry->peer == entry->ledger->rank)
        refused = "transfer to oneself";
    else if (is_transfer && signature->tag != 0)
        refused = "tag";
    else if (signature->count == 0 && signature->kind != MU_BARRIER)
        refused = "empty buffer";
    if (!refused)
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_UNSUPPORTED, "a group with PyTorch's ranks takes no %s", refused);
}

static muster_status connect_lane(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    int rank = gpu->ledger->rank;
    int size = gpu->ledger->size;
    char name[32] = "0";
    if (lane->kind != MU_LANE_COLLECTIVE) {
        snprintf(name, sizeof name, "%d:%d", MU_MIN(rank, lane->peer), MU_MAX(rank, lane->peer));
        rank = rank > lane->peer;
        size = 2;
        lane->other_end = 1 - rank;
    }
    /* A lane is made only for a pending operation, whose deadline fails the group. */
    mu_patience patience = {.deadline = MU_NEVER, .cancel_fd = mu_health_failure_fd(gpu->health)};
    if (rank == 0)
        MU_TRY(MU_NCCL(&gpu->nccl, ncclGetUniqueId, &lane->id));
    MU_TRY(mu_torch_job_share_id(gpu->rendezvous, name, rank == 0, &lane->id, sizeof lane->id,
                                 patience));
    return mu_comm_init(&lane->comm, size, rank, &lane->id, 1);
}

const mu_layout mu_eager_torch_layout = {.lane_kind = eager_lane_kind,
                                         .check = check,
                                         .connect = connect_lane,
                                         .connects_at_once = true};

const mu_layout mu_lazy_torch_layout = {
    .lane_kind = lazy_lane_kind, .check = check, .connect = connect_lane};
