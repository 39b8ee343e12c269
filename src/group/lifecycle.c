/* A group from open to close. */
#include "base/clock.h"
#include "base/log.h"
#include "group/flush.h"
#include "group/options.h"
#include "group/process.h"
#include "op/callback.h"
#include "op/progress.h"

#include <stdlib.h>

/* What is left of the deadline may be nothing, and tearing down still takes a moment. */
#define TIME_TO_TEAR_DOWN (2 * MU_SECOND)

static void destroy(mu_ledger *ledger) {
    muster_group *group = MU_CONTAINER(ledger, muster_group, ledger);
    if (group->gpu)
        mu_gpu_destroy(group->gpu);
    mu_host_destroy(group->host);
    mu_health_destroy(group->health);
    if (group->opening)
        mu_ledger_drop_op(group->opening);
    mu_ledger_free(ledger);
    mu_buffer_free(&group->subgroups);
    mu_buffer_free(&group->family.ancestors);
    free(group->parent_ranks);
    free(group);
}

/* Forming is an operation like any other, so it has a deadline, a record and a diagnosis. */
static muster_status post_opening(muster_group *group) {
    mu_ledger *ledger = &group->ledger;
    mu_op call = {.signature.kind = MU_OPEN, .ledger = ledger, .timeout_ns = ledger->timeout_ns};
    group->opening = mu_ledger_copy_op(ledger, &call);
    if (!group->opening)
        return mu_out_of_memory();
    mu_ledger_post(ledger, group->opening, 1);
    mu_ledger_stamp(group->opening);
    return MUSTER_OK;
}

static muster_status create_layers(muster_group *group) {
    mu_ledger *ledger = &group->ledger;
    MU_TRY(mu_ledger_init(ledger, destroy));
    mu_failure_init(group);
    MU_TRY(post_opening(group));
    MU_TRY(mu_health_create(ledger, &group->health));
    mu_family_init(group);
    MU_TRY(mu_host_create(ledger, group->health, &group->host));
    if (group->traits.has_gpu)
        MU_TRY(mu_gpu_create(ledger, group->health, &group->traits.gpu, &group->gpu));
    MU_TRY(mu_health_start(group->health));
    mu_process_add(group);
    return MUSTER_OK;
}

muster_status mu_group_create(const mu_traits *traits, mu_rendezvous *rendezvous, int rank,
                              int size, muster_group **group) {
    muster_group *self = *group = calloc(1, sizeof *self);
    if (!self)
        return mu_out_of_memory();
    self->calls = 1;
    mu_list_init(&self->in_process);
    mu_pool_enter();
    self->traits = *traits;
    self->rendezvous = mu_rendezvous_retain(rendezvous);
    self->ledger.rank = rank;
    self->ledger.size = size;
    self->ledger.peers = traits->peers;
    self->ledger.timeout_ns = traits->timeout_ns;
    self->ledger.settings = traits->settings;
    memcpy(self->ledger.name, traits->name, sizeof self->ledger.name);
    self->fork_generation = mu_fork_generation();
    muster_status status = create_layers(self);
    if (status != MUSTER_OK) {
        mu_group_discard(self);
        *group = NULL;
    }
    return status;
}

muster_status muster_group_open(const muster_options *options, muster_group **group) {
    mu_origin origin;
    MU_TRY(mu_options_read(options, false, group, &origin));
    muster_status status = mu_group_create(&origin.traits, origin.rendezvous, origin.place.rank,
                                           origin.place.size, group);
    mu_rendezvous_release(origin.rendezvous);
    return status == MUSTER_OK ? mu_group_start(group) : status;
}

muster_status muster_group_ready(muster_group *group, int64_t wait_ms) {
    MU_GROUP_GUARD(group);
    muster_status status = mu_progress_await(group->opening, MU_DONE, mu_deadline_in(wait_ms));
    if (mu_ledger_failure(&group->ledger))
        status = mu_group_return(group, mu_ledger_report(&group->ledger, NULL));
    return status;
}

void mu_write_abort(mu_verdict *verdict, const muster_group *group, const char *reason) {
    *verdict = (mu_verdict){.status = MUSTER_ERR_ABORTED};
    mu_text text = MU_TEXT(verdict->text);
    mu_text_add_culprit(&text, &group->ledger, group->ledger.rank);
    mu_text_add(&text, " aborted the group");
    if (reason) {
        mu_text_add(&text, ": ");
        mu_text_add_quoted(&text, reason);
    }
}

muster_status muster_group_abort(muster_group *group, const char *reason) {
    mu_verdict verdict;
    MU_GROUP_GUARD(group);
    mu_write_abort(&verdict, group, reason);
    mu_ledger_lock(&group->ledger);
    mu_ledger_fail_locked(&group->ledger, &verdict);
    mu_ledger_unlock(&group->ledger);
    mu_group_return(group, MUSTER_ERR_ABORTED);
    return MUSTER_OK;
}

/* The errors of several steps: the first one's status, and all their sentences. */
typedef struct errors {
    muster_status status;
    char sentences[MU_ERROR_CAPACITY];
} errors;

static void collect(errors *all, muster_status status) {
    mu_text text = {all->sentences, sizeof all->sentences, strlen(all->sentences)};
    if (status == MUSTER_OK)
        return;
    mu_text_add(&text, "%s%s", all->status == MUSTER_OK ? "" : "; ", muster_last_error());
    all->status = all->status == MUSTER_OK ? status : all->status;
}

void mu_group_retire(muster_group *group) {
    mu_rendezvous_release(group->rendezvous);
    mu_ledger_release(&group->ledger);
}

static muster_status tear_down(muster_group *group, muster_status status, int64_t deadline) {
    mu_ledger *ledger = &group->ledger;
    errors all = {MUSTER_OK, ""};
    collect(&all, status);
    deadline = MU_MAX(deadline, mu_now() + TIME_TO_TEAR_DOWN);
    mu_thread_join_until(&group->former, mu_now() + TIME_TO_TEAR_DOWN);
    mu_joiner_watch_stop(&group->joiner_watch, mu_now() + TIME_TO_TEAR_DOWN);
    if (group->gpu)
        mu_gpu_stop(group->gpu, deadline);
    mu_failure_finish(group, deadline);
    mu_process_remove(group);
    if (group->host)
        collect(&all, mu_host_close(group->host, deadline));
    /* The peers hear of the close before NCCL's connections end, or they would see an error. */
    mu_health_stop(group->health);
    if (group->gpu)
        collect(&all, mu_gpu_close(group->gpu, group->is_recovering, deadline));
    mu_background_stop(ledger, mu_now() + TIME_TO_TEAR_DOWN);
    mu_callback_stop(ledger, MU_MAX(deadline, mu_now() + TIME_TO_TEAR_DOWN));
    if (group->opening)
        mu_log(MUSTER_LOG_DEBUG, "rank %d: group %s has closed", mu_ledger_own_job_rank(ledger),
               ledger->label);
    mu_group_leave(&group);
    mu_log_flush();
    mu_pool_leave();
    return all.status == MUSTER_OK ? MUSTER_OK : mu_error(all.status, "%s", all.sentences);
}

void mu_group_discard(muster_group *group) {
    errors cause = {MUSTER_OK, ""};
    collect(&cause, MUSTER_ERR_SYSTEM);
    if (group->opening)
        mu_ledger_fail_here(&group->ledger, cause.status);
    tear_down(group, MUSTER_OK, 0);
    mu_error_set("%s", cause.sentences);
}

muster_status muster_group_close(muster_group *group) {
    if (!group)
        return MUSTER_OK;
    MU_TRY(mu_group_check(group));
    int64_t deadline = mu_now() + group->ledger.timeout_ns;
    /* Callbacks may post during the first flush. The second is for what they did post. */
    mu_group_flush(group, MU_NEVER);
    mu_ledger_lock(&group->ledger);
    group->closed = true;
    mu_ledger_unlock(&group->ledger);
    mu_ledger_wake(&group->ledger); /* for a peek, which is no pending operation */
    return tear_down(group, mu_group_flush(group, MU_NEVER), deadline);
}
