/* A rank among ranks of PyTorch's NCCL backend makes the communicators that they make.
 *
 * With `device_id` (eager) PyTorch makes one at once, and runs everything on it. Without it (lazy)
 * it makes that one at the first collective or batch, and one for each pair at its first lone
 * transfer, which serves both directions. */
#include "gpu/nccl/layouts.h"

#include "gpu/form.h"
#include "gpu/nccl/state.h"
#include "store/torch_job.h"

#include <stdio.h>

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
    mu_nccl_id id;
    if (lane->kind != MU_LANE_COLLECTIVE) {
        snprintf(name, sizeof name, "%d:%d", MU_MIN(rank, lane->peer), MU_MAX(rank, lane->peer));
        rank = rank > lane->peer;
        size = 2;
        lane->connection->other_end = 1 - rank;
    }
    /* A lane is made only for a pending operation, whose deadline fails the group. */
    mu_wait_limit until_failure = {.deadline = MU_NEVER,
                                   .cancel_fd = mu_health_failure_fd(gpu->health)};
    if (rank == 0)
        MU_TRY(MU_NCCL(mu_nccl_of(gpu), ncclGetUniqueId, &id));
    MU_TRY(
        mu_torch_job_share_id(gpu->layout_state, name, rank == 0, &id, sizeof id, until_failure));
    return mu_comm_init(&lane->connection->comm, size, rank, &id, 1);
}

/* The layout's state is the rendezvous, where the ids are. */
static void release_rendezvous(void *state) {
    mu_rendezvous_release(state);
}

static const mu_layout eager = {.send_lane = MU_LANE_COLLECTIVE,
                                .recv_lane = MU_LANE_COLLECTIVE,
                                .connects_at_once = true,
                                .needs_nccl = true,
                                .reserves_streams = true,
                                .check = check,
                                .connect = connect_lane,
                                .free_state = release_rendezvous};

static const mu_layout lazy = {.send_lane = MU_LANE_SEND,
                               .recv_lane = MU_LANE_SEND,
                               .needs_nccl = true,
                               .reserves_streams = true,
                               .check = check,
                               .connect = connect_lane,
                               .free_state = release_rendezvous};

const mu_layout *mu_torch_layout_of(const mu_ledger *ledger) {
    if (ledger->peers == MU_MUSTER_PEERS)
        return NULL;
    return ledger->peers == MU_EAGER_TORCH_PEERS ? &eager : &lazy;
}

muster_status mu_gpu_form_mixed(mu_gpu *gpu, mu_rendezvous *rendezvous, mu_wait_limit limit) {
    MU_TRY(mu_torch_job_check_in(rendezvous, limit));
    gpu->layout_state = mu_rendezvous_retain(rendezvous);
    return mu_gpu_connect(gpu, mu_nccl_group_prepare);
}
