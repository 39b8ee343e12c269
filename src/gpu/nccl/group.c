/* A group's share of NCCL. */
#include "gpu/nccl/state.h"

#include "base/log.h"

#include <stdlib.h>

muster_status mu_nccl_group_create(mu_gpu *gpu) {
    gpu->nccl = calloc(1, sizeof *gpu->nccl);
    if (!gpu->nccl)
        return mu_out_of_memory();
    gpu->nccl->loading.level = MU_LOCK_OUTER;
    return MUSTER_OK;
}

void mu_nccl_group_destroy(mu_gpu *gpu) {
    free(gpu->nccl->ids);
    free(gpu->nccl);
}

static muster_status load_nccl(mu_gpu *gpu) {
    if (gpu->nccl->is_loaded)
        return MUSTER_OK;
    MU_TRY(mu_nccl_load(&gpu->nccl->library, &gpu->ledger->settings));
    if (mu_nccl_of(gpu)->quirks.fragile_connect)
        MU_TRY(mu_nccl_connect_eagerly());
    gpu->nccl->is_loaded = true;
    char storage[128];
    mu_text text = MU_TEXT(storage);
    mu_nccl_describe(mu_nccl_of(gpu), &text);
    mu_log(MUSTER_LOG_INFO, "rank %d of group %s uses %s", mu_ledger_own_job_rank(gpu->ledger),
           gpu->ledger->label, storage);
    return MUSTER_OK;
}

muster_status mu_gpu_need_nccl(mu_gpu *gpu) {
    if (gpu->nccl->is_loaded)
        return MUSTER_OK;
    mu_lock_take(&gpu->nccl->loading);
    muster_status status = load_nccl(gpu);
    mu_lock_drop(&gpu->nccl->loading);
    return status;
}

muster_status mu_nccl_group_prepare(mu_gpu *gpu) {
    if (gpu->layout->reserves_streams)
        MU_TRY(mu_cuda_reserve_streams(&gpu->cuda, (int)gpu->ledger->settings.gpu_streams));
    return mu_gpu_need_nccl(gpu);
}
