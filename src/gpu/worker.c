/* A lane's job does whatever may have to wait for a peer. "The lane's
 * thread" is the pool's thread that runs it. An idle lane has none. */
#include "gpu/worker.h"

#include "gpu/check.h"
#include "gpu/exit.h"
#include "gpu/graph.h"
#include "gpu/lane.h"
#include "gpu/task.h"
#include "gpu/teardown.h"

#include <stdlib.h>

/* Nothing wakes the thread when another lane's late launch is made, or a call has been checked. */
#define HELD_BACK_NAP_NS MU_MS
/* An idle lane keeps its thread for this long. */
#define LINGER_NS (100 * MU_MS)

static mu_task *first_of_kind(mu_lane *lane, mu_kind kind) {
    MU_LIST_EACH(node, &lane->queue) {
        mu_task *task = mu_task_at(node);
        if (task->op->signature.kind == kind)
            return task;
    }
    return NULL;
}

/* A task that is not handed over still belongs to its poster, who may submit it. */
static bool is_ready_for_thread(const mu_task *task) {
    if (!task || !task->use.handed_over)
        return false;
    const mu_transport *transport = mu_lane_transport(task->lane);
    return !transport->may_launch || transport->may_launch(task);
}

static mu_task *next_task(mu_lane *lane, mu_task **partner) {
    if (lane->busy || lane->state != MU_LANE_READY || mu_list_empty(&lane->queue))
        return NULL;
    mu_task *task = mu_task_at(lane->queue.next);
    if (lane->kind == MU_LANE_SELF) {
        task = first_of_kind(lane, MU_RECV);
        *partner = first_of_kind(lane, MU_SEND);
        if (!is_ready_for_thread(*partner))
            return NULL;
    }
    return is_ready_for_thread(task) ? task : NULL;
}

static void run_split(mu_lane *lane, mu_task *task) {
    muster_status status = mu_lane_transport(lane)->run_split(task);
    if (status != MUSTER_OK)
        mu_lane_break(lane, status);
    mu_ledger_lock(lane->gpu->ledger);
    mu_list_remove(&task->link);
    mu_task_drop(task);
    mu_lane_leave(lane);
    mu_ledger_unlock(lane->gpu->ledger);
}

/* With the lock, which it drops meanwhile. */
static void run_task(mu_lane *lane, mu_task *task, mu_task *partner) {
    const mu_transport *transport = mu_lane_transport(lane);
    if (transport->choose_followers && !partner)
        transport->choose_followers(task);
    lane->busy = true;
    mu_ledger_unlock(lane->gpu->ledger);
    task->op ? mu_task_submit(task, partner) : run_split(lane, task);
    mu_ledger_lock(lane->gpu->ledger);
}

static bool has_chore_due(const mu_lane *lane) {
    return lane->chore && !lane->busy && lane->state == MU_LANE_READY &&
           mu_list_empty(&lane->queue);
}

/* With the lock, which it drops meanwhile. A chore that fails is never done: the group fails. */
static void run_chore(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    mu_chore *chore = lane->chore;
    lane->chore = NULL;
    lane->busy = true;
    mu_ledger_unlock(gpu->ledger);
    muster_status status = chore(lane);
    if (status != MUSTER_OK)
        mu_lane_break(lane, status);
    mu_ledger_lock(gpu->ledger);
    mu_lane_leave(lane);
    if (status == MUSTER_OK && --gpu->suspension.chores_left == 0)
        mu_ledger_wake(gpu->ledger);
}

static bool await_match(mu_lane *lane, int64_t deadline) {
    const mu_transport *transport = mu_lane_transport(lane);
    return transport->await_match && transport->await_match(lane, deadline);
}

/* Sleeps as mu_lane_sleep does. Returns false if nothing has come, and the thread may go. */
static bool linger(mu_lane *lane) {
    const mu_transport *transport = mu_lane_transport(lane);
    bool keeps_thread = transport->keeps_thread && transport->keeps_thread(lane);
    int64_t deadline = keeps_thread ? MU_NEVER : mu_now() + LINGER_NS;
    mu_lane_sleep(lane, deadline);
    return mu_now() < deadline || !mu_list_empty(&lane->queue) || !mu_list_empty(&lane->graphs) ||
           lane->chore;
}

/* Until the group stops or the lane is idle. */
static void serve(mu_lane *lane) {
    for (int64_t next_watch = 0; !lane->gpu->stopping;) {
        mu_task *partner = NULL;
        mu_task *task = next_task(lane, &partner);
        bool has_graphs = !mu_list_empty(&lane->graphs);
        if (has_graphs && mu_now() >= next_watch) {
            mu_graphs_watch(lane);
            next_watch = mu_now() + MU_WATCH_NS;
        } else if (task && !(mu_lane_has_room(lane) && mu_check_allows(task))) {
            mu_lane_sleep(lane, mu_now() + HELD_BACK_NAP_NS);
        } else if (task) {
            run_task(lane, task, partner);
        } else if (has_chore_due(lane)) {
            run_chore(lane);
        } else if (await_match(lane, has_graphs ? next_watch : MU_NEVER)) {
            continue;
        } else if (has_graphs) {
            mu_lane_sleep(lane, next_watch);
        } else if (!linger(lane)) {
            return;
        }
    }
}

static muster_status set_up(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    const mu_transport *transport = gpu->transport;
    MU_TRY(mu_cuda_make_stream(&gpu->cuda, gpu->config.high_priority, &lane->stream));
    return mu_lane_has_peers(lane) && transport->connect ? transport->connect(lane) : MUSTER_OK;
}

static void begin(mu_lane *lane, bool *pushed) {
    mu_gpu *gpu = lane->gpu;
    mu_ledger *ledger = gpu->ledger;
    mu_ledger_lock(ledger);
    while (!gpu->agreed && !gpu->stopping)
        mu_lane_sleep(lane, MU_NEVER);
    lane->busy = true;
    mu_ledger_unlock(ledger);

    muster_status status = gpu->stopping ? MUSTER_ERR_ABORTED : mu_gpu_enter_relaxed(gpu, pushed);
    if (status == MUSTER_OK) {
        status = set_up(lane);
        mu_exit_watch();
    }
    if (status != MUSTER_OK)
        mu_lane_break(lane, status);

    mu_ledger_lock(ledger);
    if (status == MUSTER_OK)
        lane->state = MU_LANE_READY;
    mu_lane_leave(lane);
    mu_ledger_wake(ledger);
    mu_ledger_unlock(ledger);
}

static void carry_on(mu_lane *lane, bool *pushed) {
    muster_status status = mu_gpu_enter_relaxed(lane->gpu, pushed);
    if (status != MUSTER_OK)
        mu_lane_break(lane, status);
}

static void end(mu_lane *lane, bool pushed) {
    bool defers_exit = lane->defers_exit;
    bool freed = defers_exit && mu_lane_tear_down(lane);
    mu_cuda_leave(&lane->gpu->cuda, pushed && freed);
    lane->end = MU_LANE_ENDED;
    if (freed)
        mu_ledger_release(lane->gpu->ledger);
    if (defers_exit)
        mu_exit_allow();
}

static void run_lane(void *arg) {
    mu_lane *lane = arg;
    mu_gpu *gpu = lane->gpu;
    bool pushed = false;
    if (lane->state == MU_LANE_NEW)
        begin(lane, &pushed);
    else if (gpu->has_context)
        carry_on(lane, &pushed);

    mu_ledger_lock(gpu->ledger);
    serve(lane);
    bool is_ending = gpu->stopping;
    lane->is_served = is_ending;
    mu_ledger_unlock(gpu->ledger);

    if (is_ending)
        end(lane, pushed);
    else
        mu_cuda_leave(&gpu->cuda, pushed);
}

static mu_lane *allocate_lane(mu_gpu *gpu, mu_lane_kind kind, int peer) {
    const mu_transport *transport = gpu->transport;
    mu_lane *lane = calloc(1, sizeof *lane);
    if (!lane)
        return NULL;
    lane->gpu = gpu;
    lane->kind = kind;
    lane->peer = peer;
    lane->added_by = transport;
    mu_list_init(&lane->queue);
    mu_list_init(&lane->in_flight);
    mu_list_init(&lane->graphs);
    mu_list_init(&lane->spare);
    if (!transport->add_lane || transport->add_lane(lane) == MUSTER_OK)
        return lane;
    free(lane);
    return NULL;
}

/* With the lock. A lane that gets no thread stays, for the next free one to tear it down. */
static muster_status start_lane(mu_gpu *gpu, mu_lane_kind kind, int peer, bool *lacks_thread) {
    if (*mu_lane_slot(gpu, kind, peer))
        return MUSTER_OK;
    if (gpu->stopping)
        return mu_gpu_refuse_stopped(gpu);
    MU_TRY(mu_pool_prepare(MU_THREAD_LANE));
    mu_lane *lane = allocate_lane(gpu, kind, peer);
    if (!lane)
        return mu_out_of_memory();
    mu_ledger_retain(gpu->ledger);
    lane->job = mu_ledger_job(gpu->ledger, MU_THREAD_LANE, run_lane, lane);
    mu_list_append(&gpu->lanes, &lane->link);
    *mu_lane_slot(gpu, kind, peer) = lane;
    lane->is_served = true;
    *lacks_thread = !mu_job_schedule(&lane->job);
    return *lacks_thread ? mu_error_errno(MUSTER_ERR_SYSTEM, "cannot start thread muster-lane")
                         : MUSTER_OK;
}

muster_status mu_lane_make(mu_gpu *gpu, mu_lane_kind kind, int peer, bool for_peer,
                           mu_lane **lane) {
    bool lacks_thread = false;
    mu_ledger_lock(gpu->ledger);
    muster_status status =
        for_peer || kind == MU_LANE_COLLECTIVE ? MUSTER_OK : mu_gpu_refuse_suspended(gpu);
    if (status == MUSTER_OK)
        status = start_lane(gpu, kind, peer, &lacks_thread);
    *lane = *mu_lane_slot(gpu, kind, peer);
    mu_ledger_unlock(gpu->ledger);
    return lacks_thread ? mu_ledger_fail_here(gpu->ledger, status) : status;
}

muster_status mu_lanes_make_for_batch(mu_gpu *gpu, mu_op *batch) {
    bool lacks_thread = false;
    mu_ledger_lock(gpu->ledger);
    muster_status status = mu_gpu_refuse_suspended(gpu);
    MU_EACH_ENTRY(transfer, batch) {
        if (status == MUSTER_OK)
            status = start_lane(gpu, mu_layout_lane_for(gpu->layout, transfer), transfer->peer,
                                &lacks_thread);
    }
    mu_ledger_unlock(gpu->ledger);
    return lacks_thread ? mu_ledger_fail_here(gpu->ledger, status) : status;
}
