/* The backend's own life, and loading what it needs. */
#include "gpu/backend.h"

#include "base/log.h"
#include "gpu/exit.h"
#include "gpu/ipc/ipc.h"

#include <stdlib.h>

static const mu_layout *const layouts[] = {[MU_MUSTER_PEERS] = &mu_own_layout,
                                           [MU_EAGER_TORCH_PEERS] = &mu_eager_torch_layout,
                                           [MU_LAZY_TORCH_PEERS] = &mu_lazy_torch_layout};

static void stop_lane(mu_lane *lane) {
    lane->defers_exit = mu_exit_defer();
    MU_LIST_EACH(node, &lane->queue)
        mu_order_settle(&MU_CONTAINER(node, mu_task, link)->use.turn);
    mu_lane_wake(lane);
}

void mu_gpu_stop_lanes(mu_gpu *gpu) {
    if (atomic_exchange(&gpu->stopping, true))
        return;
    mu_order_settle(&gpu->forming);
    MU_LIST_EACH(node, &gpu->lanes)
        stop_lane(MU_CONTAINER(node, mu_lane, link));
}

muster_status mu_gpu_refuse_stopped(const mu_gpu *gpu) {
    if (mu_ledger_failure(gpu->ledger) != MUSTER_OK)
        return mu_ledger_report(gpu->ledger, NULL);
    return mu_error(MUSTER_ERR_INVALID, "another thread has closed group %s", gpu->ledger->label);
}

muster_status mu_gpu_fail_op(mu_gpu *gpu, const mu_op *op, muster_status status) {
    if (mu_ledger_failure(gpu->ledger) == MUSTER_OK)
        mu_ledger_fail_here(gpu->ledger, status);
    return mu_ledger_report(gpu->ledger, op);
}

static void on_failure(void *self) {
    mu_gpu *gpu = self;
    mu_gpu_note_spoilt(gpu);
    mu_gpu_stop_lanes(gpu);
    MU_LIST_EACH(node, &gpu->lanes)
        mu_lane_start_rescue(MU_CONTAINER(node, mu_lane, link));
}

muster_status mu_gpu_create(mu_ledger *ledger, mu_health *health, const mu_gpu_config *config,
                            mu_gpu **gpu) {
    mu_gpu *made = calloc(1, sizeof *made + 2 * (size_t)ledger->size * sizeof *made->pair_lanes);
    if (!made)
        return mu_out_of_memory();
    made->ledger = ledger;
    made->health = health;
    made->config = *config;
    made->loading_cuda.level = made->loading_nccl.level = MU_LOCK_OUTER;
    made->layout = layouts[ledger->peers];
    made->pair_lanes = (_Atomic(mu_lane *) *)(made + 1);
    mu_list_init(&made->lanes);
    mu_list_init(&made->registrations);
    mu_list_init(&made->holds.unchecked);
    made->forming.number = ledger->size > 1 ? mu_order_next() : 0;
    mu_order_owe(&made->forming);
    ledger->device = (mu_engine){.self = made, .poll = mu_gpu_poll, .fail = on_failure};
    *gpu = made;
    return MUSTER_OK;
}

void mu_gpu_destroy(mu_gpu *gpu) {
    MU_LIST_EACH(node, &gpu->lanes)
        mu_lane_free(MU_CONTAINER(node, mu_lane, link));
    if (gpu->has_context)
        gpu->cuda.cuDevicePrimaryCtxRelease_v2(gpu->cuda.device);
    mu_rendezvous_release(gpu->rendezvous);
    mu_ipc_destroy(gpu->ipc);
    mu_precheck_free(gpu);
    free(gpu->ids);
    free(gpu);
}

static muster_status load_device(mu_gpu *gpu) {
    if (gpu->has_device)
        return MUSTER_OK;
    MU_TRY(mu_cuda_load(&gpu->cuda));
    MU_TRY(mu_cuda_choose(&gpu->cuda, gpu->config.ordinal, gpu->config.local_rank));
    gpu->has_device = true;
    return MUSTER_OK;
}

static muster_status load_context(mu_gpu *gpu) {
    if (gpu->has_context)
        return MUSTER_OK;
    MU_TRY(load_device(gpu));
    MU_TRY(MU_CUDA(&gpu->cuda, cuDevicePrimaryCtxRetain, &gpu->cuda.context, gpu->cuda.device));
    gpu->has_context = true;
    return MUSTER_OK;
}

static muster_status load_nccl(mu_gpu *gpu) {
    if (gpu->has_nccl)
        return MUSTER_OK;
    MU_TRY(mu_nccl_load(&gpu->nccl, &gpu->ledger->settings));
    if (gpu->nccl.quirks.fragile_connect)
        MU_TRY(mu_nccl_connect_eagerly());
    gpu->has_nccl = true;
    char storage[128];
    mu_text text = MU_TEXT(storage);
    mu_nccl_describe(&gpu->nccl, &text);
    mu_log(MUSTER_LOG_INFO, "rank %d of group %s uses %s", gpu->ledger->rank, gpu->ledger->label,
           storage);
    return MUSTER_OK;
}

static muster_status load_alone(mu_gpu *gpu, mu_lock *lock, muster_status (*load)(mu_gpu *)) {
    mu_lock_take(lock);
    muster_status status = load(gpu);
    mu_lock_drop(lock);
    return status;
}

muster_status mu_gpu_need_context(mu_gpu *gpu) {
    return gpu->has_context ? MUSTER_OK : load_alone(gpu, &gpu->loading_cuda, load_context);
}

muster_status mu_gpu_need_nccl(mu_gpu *gpu) {
    return gpu->has_nccl ? MUSTER_OK : load_alone(gpu, &gpu->loading_nccl, load_nccl);
}

int mu_gpu_ordinal(mu_gpu *gpu) {
    return load_alone(gpu, &gpu->loading_cuda, load_device) == MUSTER_OK ? gpu->cuda.ordinal : -1;
}

const char *mu_gpu_transport(const mu_gpu *gpu) {
    if (!gpu->ledger->formed || gpu->ledger->size == 1)
        return "none";
    return gpu->ipc ? "ipc" : "nccl";
}

muster_status mu_gpu_probe_cuda(mu_text *text) {
    mu_cuda cuda = {0};
    MU_TRY(mu_cuda_load(&cuda));
    return mu_cuda_describe(&cuda, text);
}

muster_status mu_gpu_probe_nccl(const mu_settings *settings, mu_text *text) {
    mu_nccl nccl;
    MU_TRY(mu_nccl_load(&nccl, settings));
    mu_nccl_describe(&nccl, text);
    return MUSTER_OK;
}
