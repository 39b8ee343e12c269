/* The backend's own life. */
#include "gpu/check.h"
#include "gpu/form.h"
#include "gpu/lane.h"
#include "gpu/nccl.h"
#include "gpu/nccl/layouts.h"
#include "gpu/release.h"
#include "gpu/task.h"
#include "gpu/teardown.h"

#include <stdlib.h>

static const mu_layout *choose_layout(const mu_ledger *ledger) {
    const mu_layout *theirs = mu_torch_layout_of(ledger);
    if (theirs)
        return theirs;
    return ledger->settings.gpu_lanes == MU_GROUP_LANES ? &mu_group_layout : &mu_pair_layout;
}

static void on_failure(void *self) {
    mu_gpu *gpu = self;
    mu_gpu_note_spoilt(gpu);
    mu_gpu_stop_lanes(gpu);
    const mu_transport *transport = gpu->transport;
    if (!transport->interrupt)
        return;
    MU_LIST_EACH(node, &gpu->lanes)
        transport->interrupt(MU_CONTAINER(node, mu_lane, link));
}

muster_status mu_gpu_create(mu_ledger *ledger, mu_health *health, const mu_gpu_config *config,
                            mu_gpu **gpu) {
    mu_gpu *made = calloc(1, sizeof *made + 2 * (size_t)ledger->size * sizeof *made->pair_lanes);
    if (!made)
        return mu_out_of_memory();
    made->ledger = ledger;
    made->health = health;
    made->config = *config;
    made->loading.level = MU_LOCK_OUTER;
    made->layout = choose_layout(ledger);
    if (mu_check_create(made) != MUSTER_OK || mu_transports_create(made) != MUSTER_OK) {
        mu_check_free(made);
        free(made);
        return mu_out_of_memory();
    }
    made->pair_lanes = (_Atomic(mu_lane *) *)(made + 1);
    mu_list_init(&made->lanes);
    mu_list_init(&made->registrations);
    mu_list_init(&made->holds.unchecked);
    made->forming.number = ledger->size > 1 ? mu_order_next() : 0;
    mu_order_set_late(&made->forming);
    ledger->device = (mu_engine){
        .self = made, .poll = mu_gpu_poll, .fail = on_failure, .may_compare = mu_check_may_compare};
    *gpu = made;
    return MUSTER_OK;
}

void mu_gpu_destroy(mu_gpu *gpu) {
    MU_LIST_EACH(node, &gpu->lanes)
        mu_lane_free(MU_CONTAINER(node, mu_lane, link));
    if (gpu->has_context)
        gpu->cuda.cuDevicePrimaryCtxRelease_v2(gpu->cuda.device);
    if (gpu->layout->free_state)
        gpu->layout->free_state(gpu->layout_state);
    mu_transports_destroy(gpu);
    mu_check_free(gpu);
    free(gpu);
}

const char *mu_gpu_transport(const mu_gpu *gpu) {
    if (!gpu->ledger->formed || gpu->ledger->size == 1)
        return "none";
    return gpu->transport->name;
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
