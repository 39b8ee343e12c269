/* A task's life: taken from its lane's pool, put on a stream, finished and given back. */
#include "gpu/backend.h"

#include "gpu/ipc/ipc.h"

#include <stdlib.h>

static void assign(mu_task *task, mu_op *op) {
    task->references = 1;
    task->op = op;
    memset(&task->use, 0, sizeof task->use);
    if (op) {
        mu_ledger_hold_op(op);
        op->device.task = task;
    }
}

muster_status mu_task_take(mu_lane *lane, mu_op *op, mu_task **task) {
    mu_ledger *ledger = lane->gpu->ledger;
    mu_ledger_lock(ledger);
    if (mu_list_empty(&lane->spare)) {
        *task = calloc(1, sizeof **task);
    } else {
        *task = MU_CONTAINER(lane->spare.previous, mu_task, link);
        mu_list_remove(&(*task)->link);
    }
    if (*task) {
        (*task)->lane = lane;
        assign(*task, op);
    }
    mu_ledger_unlock(ledger);
    return *task ? MUSTER_OK : mu_out_of_memory();
}

void mu_task_hand_over(mu_task *task) {
    task->use.handed_over = true;
    if (!task->lane->gpu->stopping && !task->lane->gpu->ipc)
        mu_order_owe(&task->use.turn);
    mu_lane_wake(task->lane);
}

void mu_task_drop(mu_task *task) {
    if (--task->references > 0)
        return;
    mu_order_settle(&task->use.turn);
    if (task->op) {
        task->op->device.task = NULL;
        mu_ledger_drop_op(task->op);
    }
    mu_list_append(&task->lane->spare, &task->link);
}

void mu_tasks_drop_all(mu_list *tasks) {
    MU_LIST_EACH(node, tasks) {
        mu_list_remove(node);
        mu_task_drop(MU_CONTAINER(node, mu_task, link));
    }
}

void mu_task_finish(mu_task *task) {
    MU_EACH_ENTRY(entry, task->op)
        mu_ledger_finish_part(entry);
}

static muster_status record(const mu_cuda *cuda, mu_event **event, mu_stream *stream) {
    if (!*event)
        MU_TRY(MU_CUDA(cuda, cuEventCreate, event, MU_CUDA_EVENT_DISABLE_TIMING));
    return MU_CUDA(cuda, cuEventRecord, *event, stream);
}

muster_status mu_task_mark_ready(mu_task *task) {
    MU_TRY(mu_ipc_mark(task, MU_MARK_READY, task->op->stream));
    return record(&task->lane->gpu->cuda, &task->ready, task->op->stream);
}

static muster_status copy_to_self(const mu_task *receive, const mu_task *send, mu_stream *stream) {
    const mu_cuda *cuda = &send->lane->gpu->cuda;
    if (receive->use.graph != send->use.graph)
        return mu_error(MUSTER_ERR_MISMATCH,
                        "a send to oneself and its recv must be captured in the same CUDA graph");
    MU_TRY(MU_CUDA(cuda, cuStreamWaitEvent, stream, send->ready, 0));
    return mu_cuda_copy(cuda, receive->op->out, send->op->in, mu_op_in_bytes(send->op), stream);
}

static muster_status launch_by_transport(mu_task *task, mu_stream *stream) {
    mu_lane *lane = task->lane;
    mu_launch target = mu_lane_launch(lane, stream);
    target.leftover = task->use.graph ? NULL : &lane->leftover;
    return lane->gpu->ipc ? mu_ipc_launch(task, stream) : mu_calls_launch(&target, task->op);
}

static muster_status launch(mu_task *task, mu_stream *stream) {
    if (!task->use.graph)
        return launch_by_transport(task, stream);
    MU_TRY(mu_graph_mark_replay(task, stream, true));
    MU_TRY(launch_by_transport(task, stream));
    return mu_graph_mark_replay(task, stream, false);
}

/* The only place where a `done` event is recorded. */
static muster_status put_on_stream(mu_task *task, mu_task *partner) {
    const mu_cuda *cuda = &task->lane->gpu->cuda;
    mu_stream *stream = task->op->stream;
    if (!task->use.direct) {
        stream = task->use.graph ? task->use.graph->stream : task->lane->stream;
        MU_TRY(mu_ipc_await_mark(task, MU_MARK_READY, stream));
        MU_TRY(MU_CUDA(cuda, cuStreamWaitEvent, stream, task->ready, 0));
    }
    for (mu_task *launched = task; launched; launched = mu_task_follower(launched))
        MU_TRY(mu_hold_begin(launched));
    MU_TRY(partner ? copy_to_self(task, partner, stream) : launch(task, stream));
    /* A wait behind a receive on its side stream could hold up the sends of other lanes. */
    if (task->use.direct || task->lane->kind == MU_LANE_COLLECTIVE)
        MU_TRY(mu_hold_stream(task, stream));
    MU_TRY(mu_ipc_mark(task, MU_MARK_DONE, stream));
    if (partner)
        MU_TRY(record(cuda, &partner->done, stream));
    for (mu_task *launched = task; launched; launched = mu_task_follower(launched))
        MU_TRY(record(cuda, &launched->done, stream));
    return MUSTER_OK;
}

/* A captured task runs only when its graph does, so being captured is all there is to wait for. */
static void leave_queue(mu_task *task) {
    mu_lane *lane = task->lane;
    mu_list_remove(&task->link);
    mu_order_settle(&task->use.turn);
    MU_EACH_ENTRY(entry, task->op)
        mu_ledger_mark_submitted(entry);
    mu_precheck_count(task);
    if (lane->routes)
        lane->routes[task->use.route / 2 % MU_ROUTE_COUNT] = task->use.route;
    if (task->use.graph) {
        mu_list_append(&task->use.graph->tasks, &task->link);
        mu_task_finish(task);
    } else {
        mu_list_append(&lane->flying, &task->link);
        lane->flying_count++;
    }
}

void mu_task_submit(mu_task *task, mu_task *partner) {
    mu_lane *lane = task->lane;
    mu_ledger *ledger = lane->gpu->ledger;
    muster_status status = put_on_stream(task, partner);
    if (status != MUSTER_OK)
        mu_lane_break(lane, status);
    mu_ledger_lock(ledger);
    if (status == MUSTER_OK && partner)
        leave_queue(partner);
    for (mu_task *next = task; next && status == MUSTER_OK; next = mu_task_follower(next))
        leave_queue(next);
    if (task->use.handed_over)
        mu_ledger_wake(ledger);
    mu_lane_leave(lane);
    mu_ledger_unlock(ledger);
}
