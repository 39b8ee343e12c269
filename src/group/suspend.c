/* Giving GPU memory back. A suspend or a resume is a collective with two parts: the host backend
 * compares the calls, and the GPU backend does the work. */
#include "group/describe.h"
#include "group/mixed.h"
#include "group/post.h"
#include "group/process.h"

#include <stdio.h>

static muster_status post_transition(muster_group *group, mu_kind kind, const muster_call *given) {
    muster_call call;
    MU_TRY(mu_call_read(given, &call));
    if (call.work)
        *call.work = NULL;
    MU_GROUP_GUARD(group);
    MU_TRY(mu_mixed_refuse(group, mu_kinds[kind].name));
    if (call.flags || call.stream)
        return mu_error(MUSTER_ERR_INVALID, "%s takes neither flags nor a stream",
                        mu_kinds[kind].name);
    call.flags = MUSTER_HOST_BUFFERS;
    return mu_post_transition(group, kind, &call);
}

muster_status muster_group_suspend(muster_group *group, const muster_call *call) {
    return post_transition(group, MU_SUSPEND, call);
}

muster_status muster_group_resume(muster_group *group, const muster_call *call) {
    return post_transition(group, MU_RESUME, call);
}

int muster_group_is_suspended(muster_group *group) {
    if (mu_group_check(group) != MUSTER_OK)
        return 0;
    MU_GROUP_KEEP(group);
    return group->gpu && mu_gpu_is_suspended(group->gpu);
}

muster_status muster_group_reclaim(muster_group *group, int64_t wait_ms) {
    MU_GROUP_GUARD(group);
    muster_status status = MUSTER_OK;
    if (group->gpu && !mu_ledger_failure(&group->ledger))
        status = mu_gpu_reclaim(group->gpu, mu_deadline_in(wait_ms));
    if (mu_ledger_failure(&group->ledger))
        status = mu_ledger_report(&group->ledger, NULL);
    return mu_group_return(group, status);
}

/* ---- All of the process's groups ---- */

typedef struct sweep {
    mu_kind kind;
    mu_buffer works;
    muster_status status;
    char error[MU_ERROR_CAPACITY];
} sweep;

static void keep_first_error(sweep *all, muster_status status) {
    if (status == MUSTER_OK || all->status != MUSTER_OK)
        return;
    all->status = status;
    snprintf(all->error, sizeof all->error, "%s", muster_last_error());
}

static bool post_to(muster_group *group, void *arg) {
    sweep *all = arg;
    muster_work *work = NULL;
    if (!group->gpu || group->ledger.peers || group->closed)
        return true;
    keep_first_error(all, post_transition(group, all->kind, MUSTER_CALL(.work = &work)));
    if (!work)
        return true;
    mu_buffer_append(&all->works, (const void *)&work, sizeof(muster_work *));
    if (all->works.failed) {
        keep_first_error(all, mu_ledger_fail_here(&group->ledger, mu_out_of_memory()));
        muster_work_release(work);
    }
    return true;
}

/* Processes may have opened their groups in different orders, so none is waited for until all are
 * posted. */
static muster_status post_to_all(mu_kind kind) {
    sweep all = {.kind = kind};
    mu_process_each(post_to, &all);
    muster_work **works = (muster_work **)(void *)all.works.data;
    for (size_t i = 0; i < all.works.length / sizeof(muster_work *); i++) {
        keep_first_error(&all, muster_work_wait(works[i], MUSTER_FOREVER));
        muster_work_release(works[i]);
    }
    mu_buffer_free(&all.works);
    return all.status == MUSTER_OK ? MUSTER_OK : mu_error(all.status, "%s", all.error);
}

muster_status muster_suspend_all(void) {
    return post_to_all(MU_SUSPEND);
}

muster_status muster_resume_all(void) {
    return post_to_all(MU_RESUME);
}
