#include "gpu/task.h"

#include "gpu/check.h"
#include "gpu/graph.h"
#include "gpu/hold.h"
#include "gpu/lane.h"

enum { MOST_FINISHED_AT_ONCE = 1024 };

static void finish(mu_task *task) {
    MU_EACH_ENTRY(entry, task->op)
        mu_ledger_finish_part(entry);
}

static muster_status record(const mu_cuda *cuda, mu_event **event, mu_stream *stream) {
    if (!*event)
        MU_TRY(MU_CUDA(cuda, cuEventCreate, event, MU_CUDA_EVENT_DISABLE_TIMING));
    return MU_CUDA(cuda, cuEventRecord, *event, stream);
}

static muster_status before_record(mu_task *task, mu_mark mark, mu_stream *stream) {
    const mu_transport *transport = mu_lane_transport(task->lane);
    return transport->before_record ? transport->before_record(task, mark, stream) : MUSTER_OK;
}

static muster_status wait_for_event(const mu_task *task, mu_mark mark, mu_stream *stream) {
    const mu_transport *transport = mu_lane_transport(task->lane);
    task = mu_task_with_event(task);
    if (transport->before_wait)
        MU_TRY(transport->before_wait(task, mark, stream));
    return MU_CUDA(&task->lane->gpu->cuda, cuStreamWaitEvent, stream,
                   mark == MU_MARK_READY ? task->ready : task->done, 0);
}

/* ---- Submitting ---- */

muster_status mu_task_mark_ready(mu_task *task, mu_task **first) {
    if (*first) {
        mu_ledger_lock(task->op->ledger);
        mu_task_borrow_event(task, *first);
        mu_ledger_unlock(task->op->ledger);
        return MUSTER_OK;
    }
    *first = task;
    MU_TRY(before_record(task, MU_MARK_READY, task->op->stream));
    return record(&task->lane->gpu->cuda, &task->ready, task->op->stream);
}

static muster_status copy_to_self(const mu_task *receive, const mu_task *send, mu_stream *stream) {
    const mu_cuda *cuda = &send->lane->gpu->cuda;
    if (receive->use.graph != send->use.graph)
        return mu_error(MUSTER_ERR_MISMATCH,
                        "a send to oneself and its recv must be captured in the same CUDA graph");
    MU_TRY(MU_CUDA(cuda, cuStreamWaitEvent, stream, mu_task_with_event(send)->ready, 0));
    return mu_cuda_copy(cuda, receive->op->out, send->op->in, mu_op_in_bytes(send->op), stream);
}

/* In a group of one, every collective's output is its input. */
static muster_status copy_locally(const mu_task *task, mu_stream *stream) {
    MU_EACH_ENTRY(entry, task->op)
        MU_TRY(mu_cuda_copy(&task->lane->gpu->cuda, entry->out, entry->in, mu_op_out_bytes(entry),
                            stream));
    return MUSTER_OK;
}

static muster_status launch(mu_task *task, mu_stream *stream) {
    if (task->use.graph)
        MU_TRY(mu_graph_mark_replay(task, stream, true));
    if (mu_lane_has_peers(task->lane))
        MU_TRY(mu_lane_transport(task->lane)->launch(task, stream));
    else
        MU_TRY(copy_locally(task, stream));
    return task->use.graph ? mu_graph_mark_replay(task, stream, false) : MUSTER_OK;
}

/* The only place where a `done` event is recorded, and only once the launch has succeeded. */
static muster_status put_on_stream(mu_task *task, mu_task *partner) {
    const mu_cuda *cuda = &task->lane->gpu->cuda;
    mu_stream *stream = task->op->stream;
    if (!task->use.direct) {
        stream = task->use.graph ? task->use.graph->stream : task->lane->stream;
        MU_TRY(wait_for_event(task, MU_MARK_READY, stream));
    }
    if (task->lane->gpu->holds.are_needed) {
        for (mu_task *launched = task; launched; launched = mu_task_follower(launched))
            MU_TRY(mu_hold_begin(launched));
    }
    MU_TRY(partner ? copy_to_self(task, partner, stream) : launch(task, stream));
    /* A wait behind a receive on its side stream could hold up the sends that its peer waits for.
     */
    if (task->use.held && (task->use.direct || !mu_task_is_transfer(task)))
        MU_TRY(mu_hold_stream(task, stream));
    MU_TRY(before_record(task, MU_MARK_DONE, stream));
    return record(cuda, &task->done, stream);
}

/* A captured task runs only when its graph does, so being captured is all there is to wait for. */
static void leave_queue(mu_task *task, mu_task *first) {
    mu_lane *lane = task->lane;
    mu_task_borrow_event(task, task == first ? NULL : first);
    mu_list_remove(&task->link);
    mu_order_clear_late(&task->use.order);
    MU_EACH_ENTRY(entry, task->op)
        mu_ledger_mark_submitted(entry);
    if (task->use.graph) {
        mu_list_append(&task->use.graph->tasks, &task->link);
        finish(task);
    } else {
        mu_list_append(&lane->in_flight, &task->link);
        lane->in_flight_count++;
    }
}

void mu_task_submit(mu_task *task, mu_task *partner) {
    mu_lane *lane = task->lane;
    mu_ledger *ledger = lane->gpu->ledger;
    muster_status status = put_on_stream(task, partner);
    if (status != MUSTER_OK)
        mu_lane_break(lane, status);
    mu_ledger_lock(ledger);
    lane->has_stray_work |= status != MUSTER_OK;
    for (mu_task *next = task; next && status == MUSTER_OK; next = mu_task_follower(next))
        leave_queue(next, task);
    if (status == MUSTER_OK && partner)
        leave_queue(partner, task);
    if (task->use.handed_over)
        mu_ledger_wake(ledger);
    mu_lane_leave(lane);
    mu_ledger_unlock(ledger);
}

muster_status mu_task_follow(const mu_task *task, mu_stream *stream) {
    if (task->use.direct && stream == task->op->stream)
        return MUSTER_OK;
    MU_TRY(wait_for_event(task, MU_MARK_DONE, stream));
    if (task->use.held && mu_task_is_transfer(task))
        return mu_hold_stream(task, stream);
    return MUSTER_OK;
}

/* ---- Noticing that the work has ended ---- */

/* An aborted kernel ends like any other, here or on a peer whose garbage it then passes on. So the
 * machine's flag is looked at after the event, and under the lock that failing takes. */
static bool retire(mu_task *task) {
    mu_gpu *gpu = task->lane->gpu;
    if (gpu->stopping || mu_ledger_machine_has_failure(gpu->ledger))
        return false;
    mu_list_remove(&task->link);
    task->lane->in_flight_count--;
    if (!mu_list_empty(&task->lane->queue))
        mu_lane_wake(task->lane);
    finish(task);
    mu_task_drop(task);
    return true;
}

static void watch_for_errors(mu_task *task) {
    int64_t now = mu_now();
    if (!task->use.since_ns)
        task->use.since_ns = now;
    else if (now - task->use.since_ns >= MU_WATCH_NS)
        mu_lane_poll(task->lane, now);
}

static mu_task *next_to_end(mu_lane *lane) {
    const mu_transport *transport = mu_lane_transport(lane);
    MU_LIST_EACH(node, &lane->in_flight) {
        if (!transport->may_end || !mu_lane_has_peers(lane) || transport->may_end(mu_task_at(node)))
            return mu_task_at(node);
    }
    return NULL;
}

/* With the lock, which it drops meanwhile. */
static bool poll_oldest(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    const mu_transport *transport = gpu->transport;
    if (mu_list_empty(&lane->in_flight))
        return false;
    /* If none can end yet, the oldest one's event still shows an error of the device. */
    mu_task *next = next_to_end(lane);
    mu_task *task = next ? next : mu_task_at(lane->in_flight.next);
    task->references++;
    mu_ledger_unlock(gpu->ledger);
    int result = gpu->cuda.cuEventQuery(mu_task_with_event(task)->done);
    if (result == MU_CUDA_SUCCESS && (!next || (transport->is_over && !transport->is_over(task))))
        result = MU_CUDA_NOT_READY;
    if (result != MU_CUDA_SUCCESS && result != MU_CUDA_NOT_READY)
        mu_lane_break(lane, mu_cuda_check(&gpu->cuda, "cuEventQuery", result));
    mu_ledger_lock(gpu->ledger);
    bool retired = result == MU_CUDA_SUCCESS && retire(task);
    if (result == MU_CUDA_NOT_READY)
        watch_for_errors(task);
    mu_task_drop(task);
    return retired;
}

static bool poll_lanes(mu_gpu *gpu) {
    bool moved = false;
    mu_ledger_lock(gpu->ledger);
    MU_LIST_EACH(node, &gpu->lanes) {
        mu_lane *lane = MU_CONTAINER(node, mu_lane, link);
        for (int i = 0;
             i < MOST_FINISHED_AT_ONCE && lane->state == MU_LANE_READY && poll_oldest(lane); i++)
            moved = true;
    }
    if (moved)
        mu_ledger_wake(gpu->ledger);
    mu_ledger_unlock(gpu->ledger);
    return moved;
}

bool mu_gpu_poll(void *self) {
    mu_gpu *gpu = self;
    if (!gpu->has_context || gpu->stopping || gpu->polling || atomic_exchange(&gpu->polling, true))
        return false;
    bool pushed = false;
    bool moved = false;
    muster_status status = mu_cuda_enter(&gpu->cuda, &pushed);
    if (status == MUSTER_OK) {
        int mode = mu_cuda_relax(&gpu->cuda);
        moved = poll_lanes(gpu);
        mu_cuda_restore_mode(&gpu->cuda, mode);
    } else {
        mu_ledger_fail_here(gpu->ledger, status);
    }
    mu_cuda_leave(&gpu->cuda, pushed);
    gpu->polling = false;
    return moved;
}
