#include "group/flush.h"

#include "group/process.h"
#include "op/progress.h"

/* While one group is waited for, the others are looked at this often. */
#define CHECK_EVERY (20 * MU_MS)

typedef struct backlog {
    const mu_ledger *ledger;
    uint64_t last_record;
} backlog;

static backlog take_backlog(mu_ledger *ledger, int64_t deadline) {
    /* Only the operations' deadlines can end a wait that has none. */
    bool sets_deadlines = deadline == MU_NEVER && ledger->timeout_ns != MU_NEVER;
    mu_ledger_lock(ledger);
    backlog posted = {ledger, ledger->recorder.written};
    MU_LIST_EACH(node, &ledger->pending) {
        mu_op *op = MU_CONTAINER(node, mu_op, in_ledger);
        op->awaited = true;
        if (op->timeout_ns == MU_NEVER && sets_deadlines)
            mu_ledger_set_timeout(op, ledger->timeout_ns);
    }
    mu_ledger_unlock(ledger);
    return posted;
}

static bool is_cleared(const void *arg) {
    const backlog *posted = arg;
    return posted->ledger->recorder.over >= posted->last_record;
}

static muster_status await_backlog(muster_group *group, backlog posted, int64_t deadline) {
    mu_ledger *ledger = &group->ledger;
    bool cleared = mu_progress_until(ledger, is_cleared, &posted, deadline) &&
                   (!group->gpu || mu_gpu_await_replays(group->gpu, deadline));
    if (!mu_ledger_failure(ledger))
        return cleared ? MUSTER_OK : MUSTER_PENDING;
    return mu_ledger_report_unfinished(ledger);
}

muster_status mu_group_flush(muster_group *group, int64_t deadline) {
    return await_backlog(group, take_backlog(&group->ledger, deadline), deadline);
}

muster_status muster_group_flush_for(muster_group *group, int64_t wait_ms) {
    MU_GROUP_GUARD(group);
    return mu_group_return(group, mu_group_flush(group, mu_deadline_in(wait_ms)));
}

muster_status muster_group_flush(muster_group *group) {
    return muster_group_flush_for(group, MUSTER_FOREVER);
}

typedef struct sweep {
    int64_t deadline;
    muster_status status;
} sweep;

static bool is_intact(muster_group *group, void *arg) {
    if (!mu_ledger_failure(&group->ledger))
        return true;
    ((sweep *)arg)->status = mu_group_return(group, mu_group_flush(group, 0));
    return false;
}

static bool flush_one(muster_group *group, void *arg) {
    sweep *all = arg;
    backlog posted = take_backlog(&group->ledger, all->deadline);
    do {
        int64_t until = MU_MIN(all->deadline, mu_now() + CHECK_EVERY);
        all->status = mu_group_return(group, await_backlog(group, posted, until));
        if (all->status == MUSTER_PENDING)
            mu_process_each(is_intact, all);
    } while (all->status == MUSTER_PENDING && mu_now() < all->deadline);
    return all->status == MUSTER_OK;
}

muster_status muster_flush_all(int64_t wait_ms) {
    sweep all = {mu_deadline_in(wait_ms), MUSTER_OK};
    mu_process_each(flush_one, &all);
    /* One that broke since its turn may have spoilt the inputs of the others. */
    if (all.status == MUSTER_OK)
        mu_process_each(is_intact, &all);
    return all.status;
}
