/* Looking at a message without receiving it. */
#include "group/post.h"
#include "op/progress.h"

static bool is_answered(const void *arg) {
    const mu_op *op = arg;
    return op->host.finished ||
           !mu_group_takes_operations(MU_CONTAINER(op->ledger, muster_group, ledger));
}

/* It can be given up, so it is no operation: the ledger and the recorder do not see it. */
static muster_status peek_for(muster_group *group, const mu_arguments *arguments,
                              const muster_call *call, int64_t deadline) {
    mu_ledger *ledger = &group->ledger;
    mu_op op;
    MU_GROUP_GUARD(group);
    MU_TRY(mu_describe(group, arguments, call, &op));
    mu_ledger_lock(ledger);
    bool is_taken = mu_group_takes_operations(group);
    if (is_taken)
        mu_host_submit(group->host, &op);
    mu_ledger_unlock(ledger);
    if (!is_taken)
        return mu_group_return(group, mu_group_refuse(group, &op));
    mu_progress_until(ledger, is_answered, &op, deadline);
    mu_ledger_lock(ledger);
    bool is_found = op.host.finished;
    if (!is_found && !mu_ledger_failure(ledger))
        mu_list_remove(&op.host.link);
    mu_ledger_unlock(ledger);
    if (is_found || mu_group_takes_operations(group))
        return is_found ? MUSTER_OK : MUSTER_PENDING;
    return mu_group_return(group, mu_group_refuse(group, &op));
}

muster_status muster_peek(muster_group *group, int peer, int tag, int64_t wait_ms,
                          muster_envelope *found) {
    mu_arguments arguments = {.kind = MU_PEEK, .rank = peer, .tag = tag};
    const muster_call *call = MUSTER_CALL(.flags = MUSTER_HOST_BUFFERS, .envelope = found);
    if (wait_ms < 0)
        return mu_post(group, &arguments, call);
    return peek_for(group, &arguments, call, mu_deadline_in(wait_ms));
}
