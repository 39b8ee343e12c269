#include "base/log.h"
#include "group/process.h"

#include <stdio.h>

#define SHORTEST_NAP (50 * MU_US)
#define LONGEST_NAP (5 * MU_MS)
/* However short the group's deadline, a rank gets this long to answer. */
#define LEAST_TIME_TO_INFORM (2 * MU_SECOND)

void mu_failure_note_told(mu_failure *failure) {
    uint64_t not_yet = 0;
    atomic_compare_exchange_strong(&failure->told_at, &not_yet, mu_gpu_next_order());
}

static void call_hook(muster_group *group, mu_failure_hook *hook, void *arg) {
    char message[MU_ERROR_CAPACITY];
    const mu_ledger *ledger = &group->ledger;
    mu_ledger_await_buffers(&group->ledger);
    muster_status status = mu_ledger_report_unfinished(ledger);
    snprintf(message, sizeof message, "%s", muster_last_error());
    hook(&(muster_failure){.status = status,
                           .message = message,
                           .left_unfinished = ledger->failure.unfinished[0] != '\0',
                           .spoils_streams = group->gpu && mu_gpu_first_spoilt(group->gpu)},
         arg);
}

static void tell_program(muster_group *group) {
    mu_failure *failure = &group->failure;
    mu_ledger_lock(&group->ledger);
    mu_failure_hook *hook = failure->hook;
    void *arg = failure->hook_arg;
    failure->is_hook_taken = true;
    mu_ledger_unlock(&group->ledger);
    if (hook)
        call_hook(group, hook, arg);
    mu_failure_note_told(failure);
}

static bool is_guarded(const muster_group *group) {
    return group->gpu && group->traits.gpu.guards_streams;
}

static bool break_if_downstream(muster_group *other, void *arg) {
    muster_group *source = arg;
    if (other == source || !is_guarded(other) ||
        !mu_gpu_reads_between(other->gpu, mu_gpu_first_spoilt(source->gpu),
                              source->failure.told_at))
        return true;
    mu_ledger_report(&source->ledger, NULL);
    mu_ledger_fail(&other->ledger, mu_ledger_failure(&source->ledger),
                   "rank %d's data for it may come from failed work of %s",
                   mu_ledger_own_job_rank(&other->ledger), muster_last_error());
    return true;
}

/* A rank's level tells how far the news has got from it. At level 1 its own program knows. At level
 * n + 1, so does every rank at level n in its other failed groups, where its streams also lead.
 * Those groups wait for this one in turn, so the levels rise together, up to a top that is beyond
 * any real chain of groups. A rank that has no other failed group starts at the top. */
typedef struct reach {
    const muster_group *group;
    int level;
} reach;

static bool lower_to_fit(muster_group *other, void *arg) {
    reach *own = arg;
    if (other != own->group && is_guarded(other) && mu_ledger_failure(&other->ledger) &&
        !mu_gpu_is_released(other->gpu))
        own->level = MU_MIN(own->level, mu_health_least_informed(other->health) + 1);
    return true;
}

/* A rank that stays silent for the liveness limit, or for the deadline, cannot be reached. */
static void await_informed(muster_group *group) {
    const mu_ledger *ledger = &group->ledger;
    int64_t started = mu_now();
    int64_t limit = MU_MIN(mu_ms_to_ns(ledger->settings.liveness_ms),
                           MU_MAX(ledger->timeout_ns, LEAST_TIME_TO_INFORM));
    for (int64_t waited = 0; waited < limit; waited = mu_now() - started) {
        reach own = {group, MU_FULLY_INFORMED};
        if (is_guarded(group))
            mu_process_each(lower_to_fit, &own);
        mu_health_set_informed(group->health, own.level);
        if (mu_health_least_informed(group->health) == MU_FULLY_INFORMED)
            return;
        mu_sleep_until(mu_now() + MU_MIN(MU_MAX(waited / 16, SHORTEST_NAP), LONGEST_NAP));
    }
    mu_health_set_informed(group->health, MU_FULLY_INFORMED);
}

static void release_kernels(muster_group *group) {
    if (!group->gpu || mu_gpu_is_released(group->gpu))
        return;
    if (is_guarded(group) && mu_gpu_first_spoilt(group->gpu))
        mu_process_each(break_if_downstream, group);
    await_informed(group);
    mu_gpu_release(group->gpu);
}

static void *run(void *arg) {
    muster_group *group = arg;
    tell_program(group);
    release_kernels(group);
    mu_ledger_release(&group->ledger);
    return NULL;
}

static void on_failure(void *self) {
    muster_group *group = self;
    mu_failure *failure = &group->failure;
    group->family.failed_ns = mu_now();
    if (failure->is_finished || !(group->gpu || failure->hook)) {
        failure->is_hook_taken = true;
        return;
    }
    failure->has_thread =
        mu_thread_start(&failure->thread, "muster-failure", run, group) == MUSTER_OK;
    if (failure->has_thread)
        mu_ledger_retain(&group->ledger);
    else
        mu_log(MUSTER_LOG_WARN,
               "rank %d: group %s has failed, and holds its streams until it is "
               "closed: %s",
               mu_ledger_own_job_rank(&group->ledger), group->ledger.label, muster_last_error());
}

void mu_failure_init(muster_group *group) {
    group->ledger.group = (mu_engine){.self = group, .fail = on_failure};
}

void mu_failure_finish(muster_group *group, int64_t deadline) {
    mu_failure *failure = &group->failure;
    mu_ledger_lock(&group->ledger);
    failure->is_finished = true;
    bool has_failed = mu_ledger_failure(&group->ledger);
    mu_ledger_unlock(&group->ledger);
    if (failure->has_thread && !pthread_equal(failure->thread.id, pthread_self())) {
        mu_thread_join_until(&failure->thread, deadline);
    } else if (has_failed) {
        /* There is no thread, or it is this one, which closes the group from the hook. */
        mu_thread_detach(&failure->thread);
        if (!failure->is_hook_taken)
            tell_program(group);
        mu_failure_note_told(failure);
        release_kernels(group);
    } else if (group->gpu) {
        mu_gpu_release(group->gpu); /* nothing is pending that a later failure could spoil */
    }
}

muster_status muster_group_on_failure(muster_group *group, mu_failure_hook *hook, void *arg) {
    MU_GROUP_GUARD(group);
    mu_ledger_lock(&group->ledger);
    bool is_late = group->failure.is_hook_taken;
    group->failure.hook = hook;
    group->failure.hook_arg = arg;
    mu_ledger_unlock(&group->ledger);
    if (hook && is_late)
        call_hook(group, hook, arg);
    return MUSTER_OK;
}
