#include "gpu/form.h"

#include "gpu/ipc/ipc.h"
#include "gpu/lane.h"
#include "gpu/nccl/layouts.h"
#include "gpu/nccl/transport.h"
#include "gpu/worker.h"
#include "host/shm/segment.h"

muster_status mu_transports_create(mu_gpu *gpu) {
    gpu->transport = &mu_nccl_transport;
    gpu->provisional = mu_ipc_is_possible(gpu) ? &mu_nccl_transport : NULL;
    return mu_nccl_group_create(gpu);
}

void mu_transports_destroy(mu_gpu *gpu) {
    mu_ipc_destroy(gpu->ipc);
    mu_nccl_group_destroy(gpu);
}

/* With the lock: undoes what was planned for kernels that wait on the GPU. */
static void replan_queued_tasks(mu_gpu *gpu) {
    MU_LIST_EACH(lane_node, &gpu->lanes) {
        MU_LIST_EACH(node, &MU_CONTAINER(lane_node, mu_lane, link)->queue) {
            mu_order_clear_late(&mu_task_at(node)->use.order);
            mu_task_at(node)->op->device.follower = NULL;
        }
    }
}

static muster_status switch_to_ipc(mu_gpu *gpu, mu_ipc *ipc) {
    mu_ledger_lock(gpu->ledger);
    bool has_stopped = gpu->stopping;
    if (!has_stopped) {
        mu_ipc_attach(ipc);
        /* Its lanes cost next to nothing, whatever MUSTER_GPU_LANES says. */
        gpu->layout = &mu_pair_layout;
        gpu->transport = &mu_ipc_transport;
        replan_queued_tasks(gpu);
        mu_ledger_wake(gpu->ledger);
    }
    mu_ledger_unlock(gpu->ledger);
    if (!has_stopped)
        return MUSTER_OK;
    mu_ipc_discard(ipc);
    return mu_error(MUSTER_ERR_ABORTED, "group %s has stopped", gpu->ledger->label);
}

static muster_status stay_with_nccl(mu_gpu *gpu) {
    mu_ledger_lock(gpu->ledger);
    gpu->provisional = NULL;
    mu_ledger_wake(gpu->ledger);
    mu_ledger_unlock(gpu->ledger);
    return mu_nccl_form(gpu);
}

static muster_status compare_lanes(mu_gpu *gpu) {
    const mu_ledger *ledger = gpu->ledger;
    mu_votes grouped;
    MU_TRY(mu_health_vote(gpu->health, MU_GPU_KEY(MU_SHARE_LANES),
                          ledger->settings.gpu_lanes == MU_GROUP_LANES, &grouped));
    if (grouped.first_no < 0 || grouped.first_yes < 0)
        return MUSTER_OK;
    bool is_first_grouped = grouped.first_yes == 0;
    return mu_error(MUSTER_ERR_MISMATCH,
                    "rank %d has \"%s\" lanes and rank %d has \"%s\" lanes; all ranks need "
                    "the same gpu_lanes option, or MUSTER_GPU_LANES",
                    mu_ledger_job_rank(ledger, 0), is_first_grouped ? "group" : "pair",
                    mu_ledger_job_rank(ledger, MU_MAX(grouped.first_no, grouped.first_yes)),
                    is_first_grouped ? "pair" : "group");
}

static muster_status choose_transport(mu_gpu *gpu) {
    mu_ipc *ipc = NULL;
    if (gpu->ledger->size == 1)
        return MUSTER_OK;
    MU_TRY(compare_lanes(gpu));
    MU_TRY(mu_ipc_create(gpu, &ipc));
    return ipc ? switch_to_ipc(gpu, ipc) : stay_with_nccl(gpu);
}

static bool is_ready_or_stopping(const void *arg) {
    const mu_lane *lane = arg;
    return lane->state == MU_LANE_READY || lane->gpu->stopping;
}

static muster_status connect_lanes(mu_gpu *gpu) {
    mu_ledger *ledger = gpu->ledger;
    mu_lane *lane = NULL;
    if (gpu->layout->connects_at_once)
        MU_TRY(mu_lane_get(gpu, MU_LANE_COLLECTIVE, 0, &lane));
    mu_ledger_lock(ledger);
    gpu->agreed = true;
    MU_LIST_EACH(node, &gpu->lanes)
        mu_lane_wake(MU_CONTAINER(node, mu_lane, link));
    mu_ledger_unlock(ledger);
    mu_topic_handler *on_message =
        gpu->transport->on_message ? gpu->transport->on_message : gpu->layout->on_message;
    if (on_message)
        mu_health_subscribe(gpu->health, MU_TOPIC_GPU, on_message, gpu);
    if (lane)
        mu_progress_until(ledger, is_ready_or_stopping, lane, MU_NEVER);
    mu_ledger_lock(ledger);
    mu_order_clear_late(&gpu->forming);
    mu_ledger_unlock(ledger);
    return mu_ledger_failure(ledger) == MUSTER_OK ? MUSTER_OK : mu_ledger_report(ledger, NULL);
}

muster_status mu_gpu_connect(mu_gpu *gpu, muster_status (*agree)(mu_gpu *gpu)) {
    bool pushed = false;
    MU_TRY(mu_gpu_enter_relaxed(gpu, &pushed));
    muster_status status = agree(gpu);
    mu_cuda_leave(&gpu->cuda, pushed);
    return status == MUSTER_OK ? connect_lanes(gpu) : status;
}

muster_status mu_gpu_form(mu_gpu *gpu, const struct mu_segment *segment) {
    gpu->segment = segment;
    gpu->holds.are_needed = gpu->config.guards_streams && segment->count < gpu->ledger->size;
    MU_TRY(mu_gpu_connect(gpu, choose_transport));
    const mu_transport *transport = gpu->transport;
    if (gpu->ledger->size == 1 || !transport->finish_forming)
        return MUSTER_OK;
    return transport->finish_forming(gpu);
}

muster_status mu_gpu_split(mu_gpu *parent, mu_gpu *child, int color, int key) {
    const mu_transport *transport = parent->transport;
    /* A suspended parent has nothing to split, and its child starts afresh. */
    mu_gpu_await_transition(parent);
    if (parent->ledger->size == 1 || !transport->queue_split || mu_gpu_is_suspended(parent))
        return MUSTER_OK;
    return transport->queue_split(parent, child, color, key);
}
