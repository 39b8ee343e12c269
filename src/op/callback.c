#include "op/callback.h"

#include "base/clock.h"
#include "base/error.h"

static void run(mu_op *op, void (*done)(muster_status, void *), void *arg) {
    if (mu_op_get_state(op) == MU_FAILED)
        mu_ledger_await_buffers(op->ledger);
    done(mu_op_get_state(op) == MU_DONE ? MUSTER_OK : mu_ledger_report(op->ledger, op), arg);
}

static void *run_callbacks(void *arg) {
    mu_ledger *ledger = arg;
    mu_ledger_lock(ledger);
    while (!mu_list_empty(&ledger->callbacks) || !ledger->stopping) {
        if (mu_list_empty(&ledger->callbacks)) {
            uint32_t ticket = mu_bell_arm(&ledger->notifier.bell);
            mu_ledger_unlock(ledger);
            if (!ledger->stopping)
                mu_bell_sleep(&ledger->notifier.bell, ticket, MU_NEVER);
            mu_ledger_lock(ledger);
            continue;
        }
        mu_op *op = MU_CONTAINER(ledger->callbacks.next, mu_op, in_ledger);
        mu_list_remove(&op->in_ledger);
        mu_ledger_unlock(ledger);
        run(op, op->callback, op->callback_arg);
        mu_ledger_lock(ledger);
        mu_ledger_drop_op(op);
    }
    mu_ledger_unlock(ledger);
    mu_ledger_release(ledger);
    return NULL;
}

static muster_status attach(mu_op *op, void (*done)(muster_status, void *), void *arg) {
    mu_ledger *ledger = op->ledger;
    if (!ledger->notifier.thread.started) {
        MU_TRY(mu_thread_start(&ledger->notifier.thread, "muster-callback", run_callbacks, ledger));
        mu_ledger_retain(ledger);
    }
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
    mu_ledger_hold_op(op);
    mu_list_append(&op->ledger->callbacks, &op->in_ledger);
    mu_bell_ring_fenced(&op->ledger->notifier.bell);
}

void mu_callback_stop(mu_ledger *ledger, int64_t deadline) {
    mu_thread *thread = &ledger->notifier.thread;
    mu_bell_ring(&ledger->notifier.bell);
    if (thread->started && pthread_equal(thread->id, pthread_self()))
        mu_thread_detach(thread);
    else
        mu_thread_join_until(thread, deadline);
}
