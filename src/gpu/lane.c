#include "gpu/lane.h"

#include <stdlib.h>

#define QUIETING_NS MU_SECOND

int mu_most_in_flight = 128;

void mu_lane_wake(mu_lane *lane) {
    mu_event_count_notify_fenced(&lane->wakeups);
    if (!lane->is_served)
        (void)mu_job_schedule(&lane->job);
    lane->is_served = true;
}

void mu_lane_sleep(mu_lane *lane, int64_t deadline) {
    uint32_t ticket = mu_event_count_prepare(&lane->wakeups);
    mu_ledger_unlock(lane->gpu->ledger);
    mu_event_count_wait(&lane->wakeups, ticket, deadline);
    mu_ledger_lock(lane->gpu->ledger);
}

static bool is_overtaking(const mu_lane *lane) {
    return !mu_list_empty(&lane->in_flight) &&
           mu_order_overtakes(mu_task_at(lane->in_flight.previous)->use.order.number);
}

bool mu_lane_has_room(const mu_lane *lane) {
    return lane->in_flight_count < mu_most_in_flight && !is_overtaking(lane);
}

bool mu_lane_has_graphs(const mu_lane *lane) {
    return !mu_list_empty(&lane->graphs) || lane->admitting > 0;
}

void mu_lane_leave(mu_lane *lane) {
    lane->busy = false;
    if (!mu_list_empty(&lane->queue) || lane->chore || lane->gpu->stopping)
        mu_lane_wake(lane);
}

void mu_lane_break(mu_lane *lane, muster_status status) {
    mu_ledger *ledger = lane->gpu->ledger;
    lane->state = MU_LANE_BROKEN;
    if (lane->gpu->stopping)
        return;
    if (status == MU_SYMPTOM)
        mu_ledger_suspect(ledger, MUSTER_ERR_DEVICE, "on rank %d, %s",
                          mu_ledger_own_job_rank(ledger), muster_last_error());
    else
        mu_ledger_fail_here(ledger, status);
}

void mu_lane_poll(mu_lane *lane, int64_t now) {
    const mu_transport *transport = mu_lane_transport(lane);
    if (!transport->poll || lane->busy || lane->state != MU_LANE_READY || lane->gpu->stopping ||
        now - lane->polled_ns < MU_WATCH_NS)
        return;
    lane->polled_ns = now;
    lane->busy = true;
    mu_ledger_unlock(lane->gpu->ledger);
    muster_status status = transport->poll(lane);
    if (status != MUSTER_OK)
        mu_lane_break(lane, status);
    mu_ledger_lock(lane->gpu->ledger);
    mu_lane_leave(lane);
}

bool mu_lane_await_idle(mu_lane *lane, int64_t deadline) {
    mu_ledger_lock(lane->gpu->ledger);
    while (lane->busy && mu_now() < deadline)
        mu_lane_sleep(lane, deadline);
    bool idle = !lane->busy;
    mu_ledger_unlock(lane->gpu->ledger);
    return idle;
}

/* A graph may be replaying, and a network adapter may be writing to registered memory. */
static bool has_only_tasks(mu_lane *lane) {
    mu_ledger_lock(lane->gpu->ledger);
    bool only = !lane->has_stray_work && !mu_lane_has_graphs(lane) && lane->gpu->registered == 0;
    mu_ledger_unlock(lane->gpu->ledger);
    return only;
}

/* Once the group is stopping, only this thread changes what is in flight. */
void mu_lane_await_quiet(mu_lane *lane) {
    int64_t deadline = mu_now() + QUIETING_NS;
    if (!has_only_tasks(lane))
        return;
    MU_LIST_EACH(node, &lane->in_flight) {
        mu_event *done = mu_task_with_event(mu_task_at(node))->done;
        int result = 0;
        while ((result = lane->gpu->cuda.cuEventQuery(done)) != MU_CUDA_SUCCESS) {
            if (result != MU_CUDA_NOT_READY || mu_now() >= deadline)
                return;
            mu_sleep_until(mu_now() + MU_MS);
        }
    }
    lane->end = MU_LANE_QUIET;
}

void mu_lane_free(mu_lane *lane) {
    const mu_cuda *cuda = &lane->gpu->cuda;
    MU_LIST_EACH(node, &lane->spare) {
        mu_task *task = mu_task_at(node);
        if (task->ready)
            cuda->cuEventDestroy_v2(task->ready);
        if (task->done)
            cuda->cuEventDestroy_v2(task->done);
        free(task);
    }
    free(lane->connection);
    free(lane);
}

/* ---- The pool of tasks ---- */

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
        *task = mu_task_at(lane->spare.previous);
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
    if (!task->lane->gpu->stopping && mu_lane_transport(task->lane)->waits_on_gpu)
        mu_order_set_late(&task->use.order);
    mu_lane_wake(task->lane);
}

void mu_task_drop(mu_task *task) {
    for (; task && --task->references == 0; task = task->use.lender) {
        mu_order_clear_late(&task->use.order);
        if (task->op) {
            task->op->device.task = NULL;
            mu_ledger_drop_op(task->op);
        }
        mu_list_append(&task->lane->spare, &task->link);
    }
}

void mu_task_borrow_event(mu_task *task, mu_task *lender) {
    if (lender)
        lender->references++;
    mu_task_drop(task->use.lender);
    task->use.lender = lender;
}

void mu_tasks_drop_all(mu_list *tasks) {
    MU_LIST_EACH(node, tasks) {
        mu_list_remove(node);
        mu_task_drop(mu_task_at(node));
    }
}
