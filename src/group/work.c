/* Work handles. Each keeps its group's memory, so it works after the group has closed. */
#include "base/clock.h"
#include "group/group.h"
#include "op/callback.h"
#include "op/progress.h"

static muster_group *group_of(const muster_work *work) {
    return MU_CONTAINER(work->ledger, muster_group, ledger);
}

static muster_status check_work(const muster_work *work) {
    return work ? mu_group_check(group_of(work)) : mu_error(MUSTER_ERR_INVALID, "the work is NULL");
}

muster_status muster_work_wait(muster_work *work, int64_t wait_ms) {
    MU_TRY(check_work(work));
    if (mu_op_get_state(work) == MU_DONE)
        return MUSTER_OK;
    int64_t deadline = wait_ms > 0 ? mu_deadline_in(wait_ms) : 0;
    return mu_group_return(group_of(work),
                           mu_progress_await(work, MU_DONE, wait_ms < 0 ? MU_NEVER : deadline));
}

muster_status muster_work_wait_stream(muster_work *work, void *stream) {
    MU_TRY(check_work(work));
    if (!mu_op_on_device(work))
        return muster_work_wait(work, MUSTER_FOREVER);
    return mu_group_return(group_of(work), mu_gpu_wait_stream(group_of(work)->gpu, work, stream));
}

muster_status muster_work_wait_queued(muster_work *work, int64_t wait_ms) {
    MU_TRY(check_work(work));
    if (!mu_op_on_device(work))
        return muster_work_wait(work, wait_ms);
    return mu_group_return(group_of(work),
                           mu_gpu_wait_queued(group_of(work)->gpu, work, mu_deadline_in(wait_ms)));
}

muster_status muster_work_set_timeout(muster_work *work, int64_t timeout_ms) {
    MU_TRY(check_work(work));
    if (timeout_ms < 0)
        return mu_error(MUSTER_ERR_INVALID, "timeout_ms is negative");
    mu_ledger *ledger = work->ledger;
    mu_ledger_lock(ledger);
    mu_ledger_set_timeout(work, timeout_ms ? mu_ms_to_ns(timeout_ms) : ledger->timeout_ns);
    mu_ledger_unlock(ledger);
    return MUSTER_OK;
}

int muster_work_is_captured(const muster_work *work) {
    return work && work->device.captured;
}

muster_status muster_work_on_done(muster_work *work, void (*done)(muster_status, void *),
                                  void *arg) {
    MU_TRY(check_work(work));
    if (!done)
        return mu_error(MUSTER_ERR_INVALID, "the callback is NULL");
    muster_status status = mu_callback_set(work, done, arg);
    return status == MUSTER_ERR_SYSTEM ? mu_ledger_fail_here(work->ledger, status) : status;
}

void muster_work_release(muster_work *work) {
    if (work && check_work(work) == MUSTER_OK)
        mu_ledger_release_op(work);
}
