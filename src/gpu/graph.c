/* CUDA graphs: how long each lives, and whether a replay is stuck.
 *
 * No call of muster's sees a replay. So each captured task has a word in pinned memory, which the
 * graph sets to RUNNING before the kernel and to IDLE after it. The watcher turns RUNNING into
 * SEEN, and a word that stays SEEN belongs to one replay, not to many in a row. */
#include "gpu/graph.h"

#include "gpu/lane.h"
#include "gpu/words.h"

#include <stdlib.h>

enum { IDLE, RUNNING, SEEN };

/* On a thread of CUDA's, which must not call CUDA. */
static void on_destroyed(void *graph) {
    ((mu_graph *)graph)->destroyed = true;
}

static void free_graph(const mu_cuda *cuda, mu_graph *graph) {
    if (graph->stream)
        cuda->cuStreamDestroy_v2(graph->stream);
    free(graph);
}

/* From when the user object exists, only its destructor may let the record go. */
static muster_status tie_to_capture(mu_lane *lane, mu_graph *graph, const mu_capture *capture) {
    const mu_cuda *cuda = &lane->gpu->cuda;
    mu_user_object *object = NULL;
    muster_status status =
        mu_cuda_make_stream(cuda, lane->gpu->config.high_priority, &graph->stream);
    if (status == MUSTER_OK)
        status = MU_CUDA(cuda, cuUserObjectCreate, &object, graph, on_destroyed, 1,
                         MU_CUDA_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    if (status != MUSTER_OK) {
        free_graph(cuda, graph);
        return status;
    }
    status =
        MU_CUDA(cuda, cuGraphRetainUserObject, capture->graph, object, 1, MU_CUDA_USER_OBJECT_MOVE);
    if (status != MUSTER_OK)
        cuda->cuUserObjectRelease(object, 1);
    mu_ledger_lock(lane->gpu->ledger);
    graph->capture_id = status == MUSTER_OK ? capture->id : UINT64_MAX;
    mu_list_append(&lane->graphs, &graph->link);
    mu_lane_wake(lane);
    mu_ledger_unlock(lane->gpu->ledger);
    return status;
}

static muster_status admit(mu_task *task, const mu_capture *capture) {
    mu_lane *lane = task->lane;
    MU_TRY(mu_lane_take_word(lane, &task->replay_word));
    *task->replay_word = IDLE;
    mu_ledger_lock(lane->gpu->ledger);
    MU_LIST_EACH(node, &lane->graphs) {
        if (MU_CONTAINER(node, mu_graph, link)->capture_id == capture->id)
            task->use.graph = MU_CONTAINER(node, mu_graph, link);
    }
    mu_ledger_unlock(lane->gpu->ledger);
    if (task->use.graph)
        return MUSTER_OK;
    mu_graph *graph = calloc(1, sizeof *graph);
    if (!graph)
        return mu_out_of_memory();
    mu_list_init(&graph->tasks);
    MU_TRY(tie_to_capture(lane, graph, capture));
    task->use.graph = graph;
    return MUSTER_OK;
}

/* Teardown waits for this count, so that nothing is added to a lane that has ended. */
static bool begin_admitting(mu_lane *lane) {
    mu_ledger_lock(lane->gpu->ledger);
    bool open = !lane->gpu->stopping;
    lane->admitting += open;
    mu_ledger_unlock(lane->gpu->ledger);
    return open;
}

muster_status mu_graph_admit(mu_task *task, const mu_capture *capture) {
    mu_gpu *gpu = task->lane->gpu;
    if (!begin_admitting(task->lane))
        return mu_gpu_refuse_stopped(gpu);
    gpu->has_captured = true;
    int mode = mu_cuda_relax(&gpu->cuda);
    muster_status status = admit(task, capture);
    mu_cuda_restore_mode(&gpu->cuda, mode);
    mu_ledger_lock(gpu->ledger);
    task->lane->admitting--;
    mu_ledger_unlock(gpu->ledger);
    return status;
}

muster_status mu_graph_mark_replay(const mu_task *task, mu_stream *stream, bool running) {
    return MU_CUDA(&task->lane->gpu->cuda, cuStreamWriteValue32_v2, stream,
                   (void *)task->replay_word, running ? RUNNING : IDLE, 0);
}

/* A task whose replay has begun and not ended, the one that began first; NULL if there is none. */
static mu_task *find_replay(mu_lane *lane, int64_t now) {
    mu_task *oldest = NULL;
    MU_LIST_EACH(graph_node, &lane->graphs) {
        MU_LIST_EACH(node, &MU_CONTAINER(graph_node, mu_graph, link)->tasks) {
            mu_task *task = mu_task_at(node);
            uint32_t word = *task->replay_word;
            if (word == RUNNING && atomic_compare_exchange_strong(task->replay_word, &word, SEEN))
                task->use.since_ns = now;
            if (word != IDLE && (!oldest || task->use.since_ns < oldest->use.since_ns))
                oldest = task;
        }
    }
    return oldest;
}

static void fail_stuck_replay(mu_ledger *ledger, mu_task *task) {
    const mu_op *op = mu_first_entry(task->op);
    char storage[256];
    mu_text text = MU_TEXT(storage);
    mu_text_add_op(&text, op);
    mu_text_add(&text, " for ");
    mu_text_add_duration(&text, op->timeout_ns);
    mu_ledger_unlock(ledger);
    mu_ledger_fail(
        ledger, MUSTER_ERR_TIMEOUT,
        "a CUDA graph replayed on rank %d has been stuck in %s; every rank that captured "
        "it must replay it",
        mu_ledger_own_job_rank(ledger), storage);
    mu_ledger_lock(ledger);
}

static bool is_queued_for(mu_lane *lane, const mu_graph *graph) {
    MU_LIST_EACH(node, &lane->queue) {
        if (mu_task_at(node)->use.graph == graph)
            return true;
    }
    return false;
}

static void forget_destroyed(mu_lane *lane) {
    MU_LIST_EACH(node, &lane->graphs) {
        mu_graph *graph = MU_CONTAINER(node, mu_graph, link);
        if (!graph->destroyed || is_queued_for(lane, graph))
            continue;
        mu_list_remove(node);
        mu_tasks_drop_all(&graph->tasks);
        mu_ledger_unlock(lane->gpu->ledger);
        free_graph(&lane->gpu->cuda, graph);
        mu_ledger_lock(lane->gpu->ledger);
    }
}

void mu_graphs_watch(mu_lane *lane) {
    forget_destroyed(lane);
    int64_t now = mu_now();
    mu_task *task = lane->gpu->stopping ? NULL : find_replay(lane, now);
    if (task && now - task->use.since_ns >= mu_first_entry(task->op)->timeout_ns)
        fail_stuck_replay(lane->gpu->ledger, task);
    else if (task && now > task->use.since_ns)
        mu_lane_poll(lane, now);
}

bool mu_lane_is_held_by_graph(mu_lane *lane) {
    bool held = false;
    mu_ledger_lock(lane->gpu->ledger);
    MU_LIST_EACH(node, &lane->graphs)
        held |= !MU_CONTAINER(node, mu_graph, link)->destroyed;
    mu_ledger_unlock(lane->gpu->ledger);
    return held;
}

/* Whether a replay is running that had begun by `then`. */
static bool is_replaying(mu_gpu *gpu, int64_t then, int64_t now) {
    bool replaying = false;
    mu_ledger_lock(gpu->ledger);
    MU_LIST_EACH(node, &gpu->lanes) {
        const mu_task *task = find_replay(MU_CONTAINER(node, mu_lane, link), now);
        replaying |= task && (then == now || task->use.since_ns <= then);
    }
    mu_ledger_unlock(gpu->ledger);
    return replaying;
}

/* Both waits end: a stuck replay fails the group at its deadline, and a failure on the machine soon
 * reaches this rank. */
bool mu_gpu_await_replays(mu_gpu *gpu, int64_t deadline) {
    mu_ledger *ledger = gpu->ledger;
    if (!gpu->has_captured)
        return true;
    int64_t started = mu_now();
    for (int64_t now = started;
         is_replaying(gpu, started, now) || mu_ledger_machine_has_failure(ledger); now = mu_now()) {
        if (mu_ledger_failure(ledger) != MUSTER_OK)
            break;
        if (now >= deadline)
            return false;
        mu_sleep_until(now + MU_MIN(MU_MAX((now - started) / 8, 20 * MU_US), MU_MS));
    }
    return true;
}
