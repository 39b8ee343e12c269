/* A transport's teardown can block for good, so it runs on threads that close may leave behind;
 * each holds a reference to the ledger. */
#include "gpu/teardown.h"

#include "gpu/exit.h"
#include "gpu/graph.h"
#include "gpu/lane.h"
#include "gpu/registrations.h"
#include "gpu/words.h"

/* CUDA tells of a graph's end from a thread of its own, a little after the event. */
#define GRAPH_GRACE_NS MU_SECOND
/* Destroying can wait for peers on this machine, which need not be closing. */
#define FREEING_GRACE_NS (3 * MU_SECOND)
#define ABORT_GRACE_NS (10 * MU_SECOND)
#define LEAST_GRACE_NS MU_SECOND

static void stop_lane(mu_lane *lane) {
    lane->defers_exit = mu_exit_defer();
    MU_LIST_EACH(node, &lane->queue)
        mu_order_clear_late(&mu_task_at(node)->use.order);
    mu_lane_wake(lane);
}

void mu_gpu_stop_lanes(mu_gpu *gpu) {
    if (atomic_exchange(&gpu->stopping, true))
        return;
    mu_order_clear_late(&gpu->forming);
    MU_LIST_EACH(node, &gpu->lanes)
        stop_lane(MU_CONTAINER(node, mu_lane, link));
}

static void cancel_splits(mu_lane *lane) {
    mu_ledger *ledger = lane->gpu->ledger;
    mu_list splits;
    mu_list_init(&splits);
    mu_ledger_lock(ledger);
    MU_LIST_EACH(node, &lane->queue) {
        if (!mu_task_at(node)->op) {
            mu_list_remove(node);
            mu_list_append(&splits, node);
        }
    }
    mu_ledger_unlock(ledger);
    MU_LIST_EACH(node, &splits)
        mu_lane_transport(lane)->cancel_split(mu_task_at(node));
    mu_ledger_lock(ledger);
    mu_tasks_drop_all(&splits);
    mu_ledger_unlock(ledger);
}

/* Programs often leave their graphs to the end of the process, so that ends the wait. */
static bool await_graphs(mu_lane *lane) {
    mu_ledger_lock(lane->gpu->ledger);
    mu_tasks_drop_all(&lane->queue);
    mu_tasks_drop_all(&lane->in_flight);
    mu_graphs_watch(lane);
    while (mu_lane_has_graphs(lane) && !mu_exit_has_begun()) {
        mu_lane_sleep(lane, mu_now() + MU_WATCH_NS);
        mu_graphs_watch(lane);
    }
    bool gone = !mu_lane_has_graphs(lane);
    mu_ledger_unlock(lane->gpu->ledger);
    return gone;
}

static void finish_gently(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    lane->end = MU_LANE_FREEING;
    if (lane->kind == MU_LANE_COLLECTIVE)
        mu_registrations_clear(gpu, true);
    if (mu_lane_transport(lane)->close)
        mu_lane_transport(lane)->close(lane, mu_now() + FREEING_GRACE_NS / 2);
}

static void free_resources(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    if (lane->kind == MU_LANE_COLLECTIVE)
        mu_registrations_clear(gpu, false);
    mu_lane_free_words(lane);
    if (lane->stream)
        gpu->cuda.cuStreamDestroy_v2(lane->stream);
    if (lane->leftover)
        gpu->cuda.cuMemFree_v2(lane->leftover);
    if (lane->scratch)
        gpu->cuda.cuMemFree_v2(lane->scratch);
}

bool mu_lane_tear_down(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    const mu_transport *transport = gpu->transport;
    mu_lane_await_idle(lane, MU_NEVER);
    cancel_splits(lane);
    mu_gpu_await_release(gpu);
    bool failed = mu_ledger_failure(gpu->ledger) != MUSTER_OK;
    if (!failed && lane->state == MU_LANE_READY) {
        if (!await_graphs(lane))
            return false;
        finish_gently(lane);
    }
    if (lane->added_by->abort)
        lane->added_by->abort(lane);
    if (!await_graphs(lane))
        return false;
    if (transport->free_lane)
        transport->free_lane(lane);
    free_resources(lane);
    return true;
}

static muster_status await_lane(mu_lane *lane, bool hurries, int64_t started, int64_t deadline) {
    const mu_ledger *ledger = lane->gpu->ledger;
    for (;;) {
        int64_t now = mu_now();
        mu_sleep_until(now + (lane->end == MU_LANE_ENDED ? 0 : MU_MS));
        if (lane->end == MU_LANE_ENDED) {
            mu_job_wait(&lane->job, MU_NEVER);
            return MUSTER_OK;
        }
        if (hurries && lane->end == MU_LANE_QUIET)
            return MUSTER_OK;
        if (now >= MU_MIN(started + GRAPH_GRACE_NS, deadline) && mu_lane_is_held_by_graph(lane))
            return mu_error(MUSTER_ERR_TIMEOUT,
                            "a CUDA graph still holds the communicator of group %s on rank %d; it "
                            "is freed when the graph and its executables are destroyed",
                            ledger->label, mu_ledger_own_job_rank(ledger));
        if (lane->end == MU_LANE_FREEING && now >= MU_MIN(started + FREEING_GRACE_NS, deadline))
            return MUSTER_OK;
        if (now >= deadline)
            return mu_error(MUSTER_ERR_TIMEOUT,
                            "NCCL is stuck in a communicator of group %s on rank %d; a thread is "
                            "left to free it",
                            ledger->label, mu_ledger_own_job_rank(ledger));
    }
}

static void await_splits(mu_gpu *gpu, int64_t deadline) {
    while (gpu->splits_pending > 0 && !gpu->stopping && mu_now() < deadline)
        mu_sleep_until(mu_now() + MU_MS);
}

void mu_gpu_stop(mu_gpu *gpu, int64_t deadline) {
    await_splits(gpu, deadline);
    mu_ledger_lock(gpu->ledger);
    mu_gpu_stop_lanes(gpu);
    mu_ledger_unlock(gpu->ledger);
}

muster_status mu_gpu_close(mu_gpu *gpu, bool hurries, int64_t deadline) {
    mu_gpu_stop(gpu, deadline);
    /* The lanes get a fair chance even if the flush has used up the deadline. */
    int64_t started = mu_now();
    deadline = MU_MIN(MU_MAX(deadline, started + LEAST_GRACE_NS), started + ABORT_GRACE_NS);
    muster_status status = MUSTER_OK;
    MU_LIST_EACH(node, &gpu->lanes) {
        muster_status left =
            await_lane(MU_CONTAINER(node, mu_lane, link), hurries, started, deadline);
        status = left != MUSTER_OK ? left : status;
    }
    return status;
}
