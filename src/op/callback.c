#include "op/callback.h"

#include "base/error.h"
#include "op/ledger.h"

static void run(mu_op *op, void (*done)(muster_status, void *), void *arg) {
    if (mu_op_get_state(op) == MU_FAILED)
        mu_ledger_await_buffers(op->ledger);
    done(mu_op_get_state(op) == MU_DONE ? MUSTER_OK : mu_ledger_report(op->ledger, op), arg);
}

static void run_queued(void *arg) {
    mu_ledger *ledger = arg;
    mu_ledger_lock(ledger);
    while (!mu_list_empty(&ledger->callbacks.queue)) {
        mu_op *op = MU_CONTAINER(ledger->callbacks.queue.next, mu_op, in_ledger);
        mu_list_remove(&op->in_ledger);
        mu_ledger_unlock(ledger);
        run(op, op->callback, op->callback_arg);
        mu_ledger_lock(ledger);
        mu_ledger_drop_op(op);
    }
    mu_ledger_unlock(ledger);
}

void mu_callback_init(mu_ledger *ledger) {
    mu_list_init(&ledger->callbacks.queue);
    ledger->callbacks.job = mu_ledger_job(ledger, MU_THREAD_CALLBACK, run_queued, ledger);
}

static muster_status attach(mu_op *op, void (*done)(muster_status, void *), void *arg) {
    mu_callbacks *callbacks = &op->ledger->callbacks;
    if (!callbacks->has_thread)
        MU_TRY(mu_pool_prepare(MU_THREAD_CALLBACK));
    callbacks->has_thread = true;
    op->callback = done;
    op->callback_arg = arg;
    return MUSTER_OK;
}

muster_status mu_callback_set(mu_op *op, void (*done)(muster_status, void *), void *arg) {
    muster_status status = MUSTER_OK;
    mu_ledger_lock(op->ledger);
    bool over = mu_op_is_over(op);
    if (op->callback)
        status = mu_error(MUSTER_ERR_INVALID, "this work has a callback already");
    else if (over)
        op->callback = done;
    else
        status = attach(op, done, arg);
    mu_ledger_unlock(op->ledger);
    if (status == MUSTER_OK && over)
        run(op, done, arg);
    return status;
}

void mu_callback_queue(mu_op *op) {
    mu_callbacks *callbacks = &op->ledger->callbacks;
    bool is_first = mu_list_empty(&callbacks->queue);
    mu_ledger_hold_op(op);
    mu_list_append(&callbacks->queue, &op->in_ledger);
    if (is_first)
        mu_job_schedule(&callbacks->job);
}

void mu_callback_stop(mu_ledger *ledger, int64_t deadline) {
    mu_job_wait(&ledger->callbacks.job, deadline);
}
