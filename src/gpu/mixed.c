#include "gpu/mixed.h"

#include "op/progress.h"
#include "store/torch_job.h"

#include <stdio.h>

muster_status mu_mixed_check(const mu_op *entry) {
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

muster_status mu_mixed_connect(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    int rank = gpu->ledger->rank;
    int size = gpu->ledger->size;
    char name[32] = "0";
    if (lane->kind != MU_LANE_COLLECTIVE) {
        snprintf(name, sizeof name, "%d:%d", MU_MIN(rank, lane->peer), MU_MAX(rank, lane->peer));
        rank = rank > lane->peer;
        size = 2;
    }
    /* A lane is made only for a pending operation, whose deadline fails the group. */
    mu_patience patience = {.deadline = MU_NEVER, .cancel_fd = mu_health_failure_fd(gpu->health)};
    if (rank == 0)
        MU_TRY(MU_NCCL(&gpu->nccl, ncclGetUniqueId, &lane->id));
    MU_TRY(mu_torch_job_share_id(gpu->rendezvous, name, rank == 0, &lane->id, sizeof lane->id,
                                 patience));
    return mu_comm_init(&lane->comm, size, rank, &lane->id, 1);
}

static bool is_connected(const void *arg) {
    const mu_gpu *gpu = arg;
    return gpu->collective_lane->state == MU_LANE_READY || gpu->stopping;
}

static muster_status load(mu_gpu *gpu) {
    bool pushed = false;
    MU_TRY(mu_gpu_need_context(gpu));
    MU_TRY(mu_cuda_enter(&gpu->cuda, &pushed));
    mu_cuda_relax(&gpu->cuda);
    muster_status status = mu_cuda_reserve_streams(&gpu->cuda);
    mu_cuda_leave(&gpu->cuda, pushed);
    return status == MUSTER_OK ? mu_gpu_need_nccl(gpu) : status;
}

muster_status mu_gpu_form_mixed(mu_gpu *gpu, mu_rendezvous *rendezvous, mu_patience patience) {
    mu_ledger *ledger = gpu->ledger;
    mu_lane *lane = NULL;
    MU_TRY(mu_torch_job_check_in(rendezvous, patience));
    MU_TRY(load(gpu));
    if (ledger->peers == MU_EAGER_TORCH_PEERS)
        MU_TRY(mu_lane_get(gpu, MU_LANE_COLLECTIVE, 0, &lane));
    mu_ledger_lock(ledger);
    gpu->rendezvous = mu_rendezvous_retain(rendezvous);
    gpu->agreed = true;
    MU_LIST_EACH(node, &gpu->lanes)
        mu_bell_ring_fenced(&MU_CONTAINER(node, mu_lane, link)->bell);
    mu_ledger_unlock(ledger);
    if (lane)
        mu_progress_until(ledger, is_connected, gpu, MU_NEVER);
    mu_ledger_lock(ledger);
    mu_order_settle(&gpu->forming);
    mu_ledger_unlock(ledger);
    return MUSTER_OK;
}
