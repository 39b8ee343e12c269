/* How lanes end. NCCL's teardown can block for good, so it runs on threads that close may leave
 * behind; each holds a reference to the ledger. */
#include "gpu/backend.h"

#include "base/log.h"
#include "gpu/exit.h"
#include "gpu/ipc/ipc.h"

/* How long a thread inside NCCL gets to come out unasked. One that polls does so at once. */
#define BLOCKING_PATIENCE_NS (20 * MU_MS)
#define POLLING_PATIENCE_NS (500 * MU_MS)
/* CUDA tells of a graph's end from a thread of its own, a little after the event. */
#define GRAPH_GRACE_NS MU_SECOND
/* Destroying can wait for peers on this machine, which need not be closing. */
#define FREEING_GRACE_NS (3 * MU_SECOND)
#define ABORT_GRACE_NS (10 * MU_SECOND)
#define LEAST_GRACE_NS MU_SECOND

static bool await_idle(mu_lane *lane, int64_t deadline) {
    mu_ledger_lock(lane->gpu->ledger);
    while (lane->busy && mu_now() < deadline)
        mu_lane_sleep(lane, deadline);
    bool idle = !lane->busy;
    mu_ledger_unlock(lane->gpu->ledger);
    return idle;
}

static void await_exit(void *lane) {
    await_idle(lane, MU_NEVER);
}

/* Without a context NCCL would still interrupt, but on the way make one for device 0. */
static void interrupt(mu_lane *lane) {
    const mu_cuda *cuda = &lane->gpu->cuda;
    bool pushed = false;
    (void)mu_cuda_enter(cuda, &pushed);
    mu_cuda_relax(cuda);
    mu_comm_interrupt(&lane->comm, await_exit, lane);
    mu_cuda_leave(cuda, pushed);
}

static void *rescue(void *arg) {
    mu_lane *lane = arg;
    mu_gpu *gpu = lane->gpu;
    mu_gpu_await_release(gpu);
    int64_t patience = gpu->nccl.blocking ? BLOCKING_PATIENCE_NS : POLLING_PATIENCE_NS;
    /* A lane that is being set up may yet get a communicator, and stick in its handshake. */
    while (!await_idle(lane, mu_now() + patience)) {
        if (lane->comm.working) {
            interrupt(lane);
            break;
        }
    }
    return NULL;
}

void mu_lane_start_rescue(mu_lane *lane) {
    /* Without a rescuer the lane stays stuck, which close reports. */
    if (lane->busy && lane->defers_exit && lane->gpu->has_nccl)
        (void)mu_thread_start(&lane->rescuer, "muster-rescue", rescue, lane);
}

static void cancel_splits(mu_lane *lane) {
    mu_ledger *ledger = lane->gpu->ledger;
    mu_list splits;
    mu_list_init(&splits);
    mu_ledger_lock(ledger);
    MU_LIST_EACH(node, &lane->queue) {
        if (!MU_CONTAINER(node, mu_task, link)->op) {
            mu_list_remove(node);
            mu_list_append(&splits, node);
        }
    }
    mu_ledger_unlock(ledger);
    MU_LIST_EACH(node, &splits)
        mu_split_deliver(MU_CONTAINER(node, mu_task, link), NULL);
    mu_ledger_lock(ledger);
    mu_tasks_drop_all(&splits);
    mu_ledger_unlock(ledger);
}

static bool has_graphs(const mu_lane *lane) {
    return !mu_list_empty(&lane->graphs) || lane->admitting > 0;
}

/* Programs often leave their graphs to the end of the process, so that ends the wait. */
static bool await_graphs(mu_lane *lane) {
    mu_ledger_lock(lane->gpu->ledger);
    mu_tasks_drop_all(&lane->queue);
    mu_tasks_drop_all(&lane->flying);
    mu_graphs_watch(lane);
    while (has_graphs(lane) && !mu_exit_has_begun()) {
        mu_lane_sleep(lane, mu_now() + MU_WATCH_NS);
        mu_graphs_watch(lane);
    }
    bool gone = !has_graphs(lane);
    mu_ledger_unlock(lane->gpu->ledger);
    return gone;
}

static void finish_gently(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    lane->end = MU_LANE_FREEING;
    if (lane->kind == MU_LANE_COLLECTIVE)
        mu_registrations_clear(gpu, true);
    if (mu_comm_finish(&lane->comm, mu_now() + FREEING_GRACE_NS / 2) != MUSTER_OK)
        mu_log(MUSTER_LOG_INFO, "rank %d aborts a communicator of group %s: %s", gpu->ledger->rank,
               gpu->ledger->label, muster_last_error());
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

/* A communicator that the parent split off, and that this lane never came to use. */
static void claim_inheritance(mu_lane *lane) {
    mu_nccl_comm *inherited = mu_split_take(lane->gpu);
    if (inherited)
        lane->comm.offspring = inherited;
}

bool mu_lane_tear_down(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    await_exit(lane);
    cancel_splits(lane);
    mu_gpu_await_release(gpu);
    bool failed = mu_ledger_failure(gpu->ledger) != MUSTER_OK;
    mu_thread_join(&lane->rescuer);
    if (lane->kind == MU_LANE_COLLECTIVE)
        claim_inheritance(lane);
    if (!failed && lane->state == MU_LANE_READY) {
        if (!await_graphs(lane))
            return false;
        finish_gently(lane);
    }
    mu_comm_abort(&lane->comm);
    if (!await_graphs(lane))
        return false;
    mu_ipc_end_lane(lane);
    free_resources(lane);
    return true;
}

static bool is_held_by_graph(mu_lane *lane) {
    bool held = false;
    mu_ledger_lock(lane->gpu->ledger);
    MU_LIST_EACH(node, &lane->graphs)
        held |= !MU_CONTAINER(node, mu_graph, link)->destroyed;
    mu_ledger_unlock(lane->gpu->ledger);
    return held;
}

static muster_status await_lane(mu_lane *lane, int64_t started, int64_t deadline) {
    const mu_ledger *ledger = lane->gpu->ledger;
    for (;;) {
        int64_t now = mu_now();
        mu_sleep_until(now + (lane->end == MU_LANE_ENDED ? 0 : MU_MS));
        if (lane->end == MU_LANE_ENDED) {
            mu_job_wait(&lane->job, MU_NEVER);
            return MUSTER_OK;
        }
        if (now >= MU_MIN(started + GRAPH_GRACE_NS, deadline) && is_held_by_graph(lane))
            return mu_error(MUSTER_ERR_TIMEOUT,
                            "a CUDA graph still holds the communicator of group %s on rank %d; it "
                            "is freed when the graph and its executables are destroyed",
                            ledger->label, ledger->rank);
        if (lane->end == MU_LANE_FREEING && now >= MU_MIN(started + FREEING_GRACE_NS, deadline))
            return MUSTER_OK;
        if (now >= deadline)
            return mu_error(MUSTER_ERR_TIMEOUT,
                            "NCCL is stuck in a communicator of group %s on rank %d; a thread is "
                            "left to free it",
                            ledger->label, ledger->rank);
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

muster_status mu_gpu_close(mu_gpu *gpu, int64_t deadline) {
    mu_gpu_stop(gpu, deadline);
    /* The lanes get a fair chance even if the flush has used up the deadline. */
    int64_t started = mu_now();
    deadline = MU_MIN(MU_MAX(deadline, started + LEAST_GRACE_NS), started + ABORT_GRACE_NS);
    muster_status status = MUSTER_OK;
    MU_LIST_EACH(node, &gpu->lanes) {
        muster_status left = await_lane(MU_CONTAINER(node, mu_lane, link), started, deadline);
        status = left != MUSTER_OK ? left : status;
    }
    return status;
}
