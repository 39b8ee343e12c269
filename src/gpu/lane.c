/* Making lanes, and the job of each: it does whatever may have to wait for a peer. "The lane's
 * thread" is the pool's thread that runs it. An idle lane has none. */
#include "gpu/backend.h"

#include "gpu/exit.h"
#include "gpu/ipc/ipc.h"

#include <stdlib.h>

/* No bell rings when another lane's turn is settled, or a call has been checked. */
#define HELD_BACK_NAP_NS MU_MS
/* An idle lane keeps its thread for this long. */
#define LINGER_NS (100 * MU_MS)

int mu_most_in_flight = 128;

void mu_lane_wake(mu_lane *lane) {
    mu_bell_ring_fenced(&lane->bell);
    if (!lane->is_served)
        (void)mu_job_schedule(&lane->job);
    lane->is_served = true;
}

void mu_lane_sleep(mu_lane *lane, int64_t deadline) {
    uint32_t ticket = mu_bell_arm(&lane->bell);
    mu_ledger_unlock(lane->gpu->ledger);
    mu_bell_sleep(&lane->bell, ticket, deadline);
    mu_ledger_lock(lane->gpu->ledger);
}

static bool is_overtaking(const mu_lane *lane) {
    return !mu_list_empty(&lane->flying) &&
           mu_order_overtakes(MU_CONTAINER(lane->flying.previous, mu_task, link)->use.turn.number);
}

bool mu_lane_has_room(const mu_lane *lane) {
    return lane->flying_count < mu_most_in_flight && !is_overtaking(lane);
}

void mu_lane_leave(mu_lane *lane) {
    lane->busy = false;
    if (!mu_list_empty(&lane->queue) || lane->gpu->stopping)
        mu_lane_wake(lane);
}

void mu_lane_break(mu_lane *lane, muster_status status) {
    mu_ledger *ledger = lane->gpu->ledger;
    lane->state = MU_LANE_BROKEN;
    if (lane->gpu->stopping)
        return;
    if (status == MU_SYMPTOM)
        mu_ledger_suspect(ledger, MUSTER_ERR_DEVICE, "on rank %d, %s", ledger->rank,
                          muster_last_error());
    else
        mu_ledger_fail_here(ledger, status);
}

void mu_lane_check(mu_lane *lane, int64_t now) {
    if (lane->busy || lane->state != MU_LANE_READY || lane->gpu->stopping ||
        now - lane->checked_ns < MU_WATCH_NS)
        return;
    lane->checked_ns = now;
    lane->busy = true;
    mu_ledger_unlock(lane->gpu->ledger);
    muster_status status = mu_comm_check(&lane->comm);
    if (status != MUSTER_OK)
        mu_lane_break(lane, status);
    mu_ledger_lock(lane->gpu->ledger);
    mu_lane_leave(lane);
}

static mu_task *first_of_kind(mu_lane *lane, mu_kind kind) {
    MU_LIST_EACH(node, &lane->queue) {
        mu_task *task = MU_CONTAINER(node, mu_task, link);
        if (task->op->signature.kind == kind)
            return task;
    }
    return NULL;
}

/* A task that is not handed over still belongs to its poster, who may submit it. */
static mu_task *next_task(mu_lane *lane, mu_task **partner) {
    if (lane->busy || lane->state != MU_LANE_READY || mu_list_empty(&lane->queue))
        return NULL;
    mu_task *task = MU_CONTAINER(lane->queue.next, mu_task, link);
    if (lane->kind == MU_LANE_SELF) {
        task = first_of_kind(lane, MU_RECV);
        *partner = first_of_kind(lane, MU_SEND);
        if (!*partner || !(*partner)->use.handed_over || !mu_ipc_has_turn(*partner))
            return NULL;
    }
    return task && task->use.handed_over && mu_ipc_has_turn(task) ? task : NULL;
}

static void run_split(mu_lane *lane, mu_task *task) {
    muster_status status = mu_lane_split(lane, task);
    if (status != MUSTER_OK)
        mu_lane_break(lane, status);
    mu_ledger_lock(lane->gpu->ledger);
    mu_list_remove(&task->link);
    mu_task_drop(task);
    mu_lane_leave(lane);
    mu_ledger_unlock(lane->gpu->ledger);
}

/* Up to NCCL 2.26, a call leaves pointers to its thread's state in the communicator. */
static bool is_tied_to_thread(const mu_lane *lane) {
    return mu_lane_uses_nccl(lane) && lane->gpu->has_nccl &&
           lane->gpu->nccl.quirks.thread_local_jobs;
}

/* Sleeps as mu_lane_sleep does. Returns false if nothing has come, and the thread may go. */
static bool linger(mu_lane *lane) {
    int64_t deadline = is_tied_to_thread(lane) ? MU_NEVER : mu_now() + LINGER_NS;
    mu_lane_sleep(lane, deadline);
    return mu_now() < deadline || !mu_list_empty(&lane->queue) || !mu_list_empty(&lane->graphs);
}

/* Until the group stops or the lane is idle. */
static void serve(mu_lane *lane) {
    mu_ledger *ledger = lane->gpu->ledger;
    for (int64_t next_watch = 0; !lane->gpu->stopping;) {
        mu_task *partner = NULL;
        mu_task *task = next_task(lane, &partner);
        bool has_graphs = !mu_list_empty(&lane->graphs);
        if (has_graphs && mu_now() >= next_watch) {
            mu_graphs_watch(lane);
            next_watch = mu_now() + MU_WATCH_NS;
        } else if (task && !(mu_lane_has_room(lane) && mu_precheck_passes(task))) {
            mu_lane_sleep(lane, mu_now() + HELD_BACK_NAP_NS);
        } else if (task) {
            lane->busy = true;
            mu_ledger_unlock(ledger);
            task->op ? mu_task_submit(task, partner) : run_split(lane, task);
            mu_ledger_lock(ledger);
        } else if (mu_ipc_await_turn(lane, has_graphs ? next_watch : MU_NEVER)) {
            continue;
        } else if (has_graphs) {
            mu_lane_sleep(lane, next_watch);
        } else if (!linger(lane)) {
            return;
        }
    }
}

static bool shakes_hands(const mu_gpu *gpu, mu_lane_kind kind) {
    return kind != MU_LANE_COLLECTIVE && gpu->layout->shake_hands;
}

static muster_status set_up(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    MU_TRY(mu_cuda_make_stream(&gpu->cuda, gpu->config.high_priority, &lane->stream));
    if (!mu_lane_uses_nccl(lane))
        return MUSTER_OK;
    MU_TRY(MU_CUDA(&gpu->cuda, cuMemAlloc_v2, (void **)&lane->scratch, 2 * sizeof(float)));
    MU_TRY(gpu->layout->connect(lane));
    MU_TRY(mu_lane_grow_stacks(lane));
    return shakes_hands(gpu, lane->kind) ? gpu->layout->shake_hands(lane) : MUSTER_OK;
}

static muster_status enter(mu_gpu *gpu, bool *pushed) {
    MU_TRY(mu_gpu_need_context(gpu));
    MU_TRY(mu_cuda_enter(&gpu->cuda, pushed));
    mu_cuda_relax(&gpu->cuda);
    return MUSTER_OK;
}

static void begin(mu_lane *lane, bool *pushed) {
    mu_gpu *gpu = lane->gpu;
    mu_ledger *ledger = gpu->ledger;
    mu_ledger_lock(ledger);
    while (!gpu->agreed && !gpu->stopping)
        mu_lane_sleep(lane, MU_NEVER);
    lane->busy = true;
    mu_ledger_unlock(ledger);

    muster_status status = gpu->stopping ? MUSTER_ERR_ABORTED : enter(gpu, pushed);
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

static void resume(mu_lane *lane, bool *pushed) {
    muster_status status = enter(lane->gpu, pushed);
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
        resume(lane, &pushed);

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

static _Atomic(mu_lane *) *slot_of(mu_gpu *gpu, mu_lane_kind kind, int peer) {
    if (kind == MU_LANE_COLLECTIVE)
        return &gpu->collective_lane;
    if (kind == MU_LANE_SELF)
        return &gpu->self_lane;
    return &gpu->pair_lanes[2 * (size_t)peer + (kind == MU_LANE_RECV)];
}

static mu_lane *find_lane(mu_gpu *gpu, mu_lane_kind kind, int peer) {
    return *slot_of(gpu, kind, peer);
}

static mu_lane *allocate_lane(mu_gpu *gpu, mu_lane_kind kind, int peer) {
    size_t routes = !shakes_hands(gpu, kind) && gpu->ledger->size > 1 ? MU_ROUTE_COUNT : 0;
    mu_lane *lane = calloc(1, sizeof *lane + routes * sizeof *lane->routes);
    if (!lane)
        return NULL;
    lane->gpu = gpu;
    lane->kind = kind;
    lane->peer = peer;
    lane->other_end = MU_NO_PAIR;
    lane->routes = routes ? (uint64_t *)(lane + 1) : NULL;
    lane->comm.nccl = &gpu->nccl;
    lane->comm.give_up = &gpu->stopping;
    lane->comm.min_ctas = gpu->config.min_ctas;
    lane->comm.max_ctas = gpu->config.max_ctas;
    mu_list_init(&lane->queue);
    mu_list_init(&lane->flying);
    mu_list_init(&lane->graphs);
    mu_list_init(&lane->spare);
    return lane;
}

/* With the lock. A lane that gets no thread stays, for the next free one to tear it down. */
static muster_status start_lane(mu_gpu *gpu, mu_lane_kind kind, int peer) {
    if (gpu->stopping)
        return mu_gpu_refuse_stopped(gpu);
    MU_TRY(mu_pool_prepare(MU_THREAD_LANE));
    mu_lane *lane = allocate_lane(gpu, kind, peer);
    if (!lane)
        return mu_out_of_memory();
    lane->job = mu_ledger_job(gpu->ledger, MU_THREAD_LANE, run_lane, lane);
    mu_list_append(&gpu->lanes, &lane->link);
    *slot_of(gpu, kind, peer) = lane;
    lane->is_served = true;
    if (!mu_job_schedule(&lane->job))
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot start thread muster-lane");
    return MUSTER_OK;
}

muster_status mu_lane_get(mu_gpu *gpu, mu_lane_kind kind, int peer, mu_lane **lane) {
    *lane = find_lane(gpu, kind, peer);
    if (MU_LIKELY(*lane))
        return MUSTER_OK;
    mu_ledger_retain(gpu->ledger);
    mu_ledger_lock(gpu->ledger);
    bool absent = !find_lane(gpu, kind, peer);
    muster_status status = absent ? start_lane(gpu, kind, peer) : MUSTER_OK;
    *lane = find_lane(gpu, kind, peer);
    mu_ledger_unlock(gpu->ledger);
    if (!absent || !*lane)
        mu_ledger_release(gpu->ledger);
    return status != MUSTER_OK && *lane ? mu_ledger_fail_here(gpu->ledger, status) : status;
}

void mu_lane_free(mu_lane *lane) {
    const mu_cuda *cuda = &lane->gpu->cuda;
    MU_LIST_EACH(node, &lane->spare) {
        mu_task *task = MU_CONTAINER(node, mu_task, link);
        if (task->ready)
            cuda->cuEventDestroy_v2(task->ready);
        if (task->done)
            cuda->cuEventDestroy_v2(task->done);
        free(task);
    }
    free(lane);
}
