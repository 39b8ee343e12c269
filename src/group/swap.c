#include "group/swap.h"

#include "base/clock.h"
#include "op/progress.h"

static bool can_swap(const void *arg) {
    const mu_op *op = arg;
    if (mu_op_is_over(op))
        return true;
    return mu_kinds[op->signature.kind].collective ? op->host.finished : op->ledger->formed;
}

void mu_swap_begin(mu_swap *swap, muster_group *group, mu_signature signature) {
    mu_ledger *ledger = &group->ledger;
    mu_op *op = &swap->op;
    bool collective = mu_kinds[signature.kind].collective;
    swap->group = group;
    *op = (mu_op){.signature = signature, .ledger = ledger, .timeout_ns = ledger->timeout_ns};
    op->has_handle = !collective; /* its caller does not wait for it */
    mu_ledger_lock(ledger);
    mu_ledger_retain(ledger);
    if (!mu_group_takes_operations(group)) {
        op->state = MU_FAILED;
    } else {
        mu_ledger_post(ledger, op, 1 + collective);
        mu_ledger_stamp(op);
        if (collective)
            mu_host_submit(group->host, op);
        mu_host_poll(group->host);
    }
    mu_ledger_unlock(ledger);
}

muster_status mu_swap_await(mu_swap *swap) {
    mu_op *op = &swap->op;
    mu_progress_until(op->ledger, can_swap, op, MU_NEVER);
    return mu_op_is_over(op) ? mu_group_refuse(swap->group, op) : MUSTER_OK;
}

/* A failure that comes after the swap is the parent's alone: the child needs nothing more of it. */
muster_status mu_swap_end(mu_swap *swap, muster_status status) {
    mu_ledger *ledger = &swap->group->ledger;
    if (status != MUSTER_OK && (mu_ledger_failure(ledger) || !mu_op_is_over(&swap->op))) {
        mu_ledger_fail_here(ledger, status);
        status = mu_group_return(swap->group, mu_ledger_report(ledger, &swap->op));
    }
    mu_ledger_lock(ledger);
    mu_ledger_finish_part(&swap->op);
    mu_ledger_unlock(ledger);
    mu_ledger_release(ledger);
    return status;
}
