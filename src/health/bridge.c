/* Carries news between a group's state machines and its ledger.
 *
 * The control thread never waits for the ledger's lock. It may find it free and take a look. All
 * else, and all that calls a backend, is left to the group's job on a worker thread. */
#include "base/error.h"
#include "base/log.h"
#include "health/dump.h"
#include "health/state.h"

#include <stdlib.h>

/* The cause behind a symptom gets this long to surface. */
#define TIME_FOR_CAUSE (200 * MU_MS)
#define TIME_TO_DUMP (2 * MU_SECOND)
/* Without UCX, data can keep coming for as long as it likes, and must not put off a failure. */
enum { MOST_LETTERS = 1024 };

/* ---- Reviewing the pending operations ---- */

/* With both locks. Returns whether the group has to fail. */
static bool review(mu_health *health, mu_verdict *verdict) {
    mu_ledger *ledger = health->ledger;
    mu_calls calls = mu_calls_of(ledger);
    mu_text warning = MU_TEXT(verdict->text);
    mu_stragglers_review(&health->control, &calls);
    if (mu_stragglers_take_warning(&health->control, calls.label, &warning))
        mu_log(MUSTER_LOG_WARN, "%s", warning.data);
    mu_finding finding = mu_watchdog_review(&health->control, &calls, verdict);
    if (finding == MU_FOUND_SLOW)
        mu_log(MUSTER_LOG_WARN, "%s", verdict->text);
    if (finding == MU_FOUND_FAILURE || health->control.failed || !ledger->failure.suspected_ns ||
        mu_now() - ledger->failure.suspected_ns <= TIME_FOR_CAUSE)
        return finding == MU_FOUND_FAILURE;
    *verdict = ledger->failure.suspicion;
    return true;
}

static bool review_on_worker(mu_health *health, mu_verdict *verdict) {
    bool must_fail = mu_health_lock(health) && review(health, verdict);
    mu_health_unlock(health);
    return must_fail;
}

/* A waiter that fetches the verdict itself gets its error one thread's waking sooner. But where
 * messages come over the control links, the worker must deliver those first. */
static void announce_verdict(mu_health *health) {
    for (int topic = 0; topic < MU_TOPIC_COUNT; topic++) {
        if (health->subscriptions[topic].handler)
            return;
    }
    if (!atomic_exchange(&health->ledger->failure.is_announced, true))
        mu_ledger_wake(health->ledger);
}

bool mu_bridge_take_news(mu_health *health) {
    mu_control *control = &health->control;
    unsigned news = control->news;
    bool needs_worker = news & MU_NEWS_FOR_BACKENDS;
    bool looks = (news & MU_NEWS_REVIEW_DUE) && !needs_worker && mu_lock_try(&health->ledger->lock);
    control->news = 0;
    if ((news & MU_NEWS_FOR_CALLERS) || (control->closed && mu_links_are_drained(control)))
        mu_event_count_notify(&health->callers);
    if (needs_worker && control->failed)
        announce_verdict(health);
    if (looks) {
        mu_verdict verdict;
        needs_worker = review(health, &verdict);
        mu_ledger_unlock(health->ledger);
    }
    if (needs_worker || ((news & MU_NEWS_REVIEW_DUE) && !looks))
        mu_job_schedule(&health->worker);
    return looks;
}

void mu_health_report_mismatch(mu_health *health, const mu_op *op) {
    mu_control *control = mu_health_lock(health);
    mu_pending collective = mu_pending_of(op, op->posted_ns);
    if (control)
        mu_watchdog_report_mismatch(control, &collective);
    mu_health_unlock(health);
}

/* ---- Deaths that the sentinel sees ---- */

typedef struct death {
    uint64_t endpoint; /* of the rank that saw it, whose group may close meanwhile */
    int64_t rank;
} death;

/* Without memory the report is dropped, since the links tell of the death too. */
void mu_health_report_death(mu_health *health, int rank) {
    mu_plane_lock();
    mu_plane *plane = health->plane;
    if (plane) {
        death seen = {health->peers[health->control.rank].endpoint, rank};
        mu_buffer_append(&plane->deaths, &seen, sizeof seen);
        plane->deaths.failed = false;
        mu_sockets_wake(&plane->sockets);
    }
    mu_plane_unlock();
}

void mu_bridge_take_deaths(mu_plane *plane, size_t bytes) {
    const death *seen = (const death *)(void *)plane->deaths.data;
    for (size_t i = 0; i < bytes / sizeof *seen; i++) {
        MU_LIST_EACH(item, &plane->node.groups) {
            mu_control *control = mu_control_at(item);
            if (control->peers[control->rank].endpoint == seen[i].endpoint)
                mu_members_declare_lost(control, (int)seen[i].rank, MU_DIED, 0);
        }
    }
    mu_buffer_consume(&plane->deaths, bytes);
}

/* ---- Failures ---- */

void mu_bridge_apply_verdict(mu_health *health) {
    mu_plane_lock();
    bool has_verdict = health->control.failed; /* which then never changes */
    mu_plane_unlock();
    if (!has_verdict || mu_ledger_failure(health->ledger))
        return;
    mu_ledger_lock(health->ledger);
    mu_ledger_drain(health->ledger); /* what needs nobody any more still finishes */
    mu_ledger_fail_locked(health->ledger, &health->control.verdict);
    mu_ledger_unlock(health->ledger);
}

static bool fetch_verdict(void *self) {
    mu_bridge_apply_verdict(self);
    return true;
}

muster_status mu_bridge_report(mu_health *health) {
    mu_bridge_apply_verdict(health);
    if (mu_ledger_failure(health->ledger))
        return mu_ledger_report(health->ledger, NULL);
    return mu_error(MUSTER_ERR_ABORTED, "another thread has closed it");
}

/* The verdict leaves now, since the program may exit the moment it sees the error. */
static void on_failure(void *self) {
    mu_health *health = self;
    mu_control *control = mu_health_lock(health);
    if (health->failure_fd >= 0)
        mu_event_signal(health->failure_fd);
    if (control) {
        mu_control_fail(control, &health->ledger->failure.verdict);
        control->news |= MU_NEWS_FOR_BACKENDS;
    }
    mu_health_unlock(health);
}

static void mark_dumped(mu_health *health) {
    health->dumped = true;
    mu_futex_wake(&health->dumped);
}

/* A file system can stall, so the dump is a job of its own. */
static void dump(void *arg) {
    mu_health *health = arg;
    mu_ledger *ledger = health->ledger;
    mu_peer_info own = mu_health_own_info(health);
    if (mu_dump_write(ledger, own.host, ledger->settings.trace_dir) != MUSTER_OK)
        mu_log(MUSTER_LOG_WARN, "rank %d: %s", mu_ledger_own_job_rank(ledger), muster_last_error());
    mark_dumped(health);
}

void mu_health_await_dump(mu_health *health) {
    int64_t deadline = mu_now() + TIME_TO_DUMP;
    while (mu_ledger_failure(health->ledger) && !health->dumped && mu_now() < deadline)
        mu_futex_wait(&health->dumped, false, deadline);
    mark_dumped(health); /* only the first error waits */
    mu_log_flush();
}

static void before_error(void *self) {
    mu_health_await_dump(self);
}

static void record_failure(mu_health *health) {
    mu_ledger *ledger = health->ledger;
    health->has_recorded_failure = true;
    mu_ledger_report(ledger, NULL);
    mu_log(MUSTER_LOG_INFO, "rank %d: %s", mu_ledger_own_job_rank(ledger), muster_last_error());
    if (ledger->settings.trace_dir[0])
        mu_job_schedule(&health->dumper);
}

/* ---- The worker ---- */

static mu_letter *take_letter(mu_health *health, mu_subscription *subscription) {
    mu_letter *letter = NULL;
    mu_plane_lock();
    for (int topic = 0; topic < MU_TOPIC_COUNT && health->plane && !letter; topic++) {
        *subscription = health->subscriptions[topic];
        letter = subscription->handler ? mu_mailbox_take(&health->control.mailbox, topic) : NULL;
    }
    mu_plane_unlock();
    return letter;
}

static void abort_tree_if_told(mu_health *health) {
    mu_plane_lock();
    bool is_told = health->control.tree_cause.status && health->abort_tree;
    mu_plane_unlock();
    if (is_told && !health->has_aborted_tree)
        health->abort_tree(health->abort_tree_arg, &health->control.tree_cause);
    health->has_aborted_tree = is_told;
}

static void work(void *arg) {
    mu_health *health = arg;
    mu_ledger *ledger = health->ledger;
    mu_subscription subscription;
    mu_verdict verdict;
    int taken = 0;
    for (mu_letter *letter; taken < MOST_LETTERS && (letter = take_letter(health, &subscription));
         taken++) {
        subscription.handler(subscription.arg, letter->sender, letter->data, letter->length);
        free(letter);
    }
    if (taken == MOST_LETTERS)
        mu_job_schedule(&health->worker);
    mu_bridge_apply_verdict(health);
    abort_tree_if_told(health);
    mu_ledger_lock(ledger);
    if (review_on_worker(health, &verdict)) {
        mu_ledger_drain(ledger); /* data that has arrived may yet finish the operation */
        if (review_on_worker(health, &verdict))
            mu_ledger_fail_locked(ledger, &verdict);
    }
    mu_ledger_unlock(ledger);
    if (mu_ledger_failure(ledger) && !health->has_recorded_failure)
        record_failure(health);
}

void mu_bridge_init(mu_health *health) {
    mu_ledger *ledger = health->ledger;
    health->dumped = !ledger->settings.trace_dir[0];
    health->worker = mu_ledger_job(ledger, MU_THREAD_WORKER, work, health);
    health->dumper = mu_ledger_job(ledger, MU_THREAD_WORKER, dump, health);
    ledger->health = (mu_engine){
        .self = health, .poll = fetch_verdict, .fail = on_failure, .before_error = before_error};
}
