/* The health thread, and its life. */
#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "base/log.h"
#include "health/dump.h"
#include "health/informed.h"
#include "health/state.h"

#include <errno.h>
#include <stdlib.h>

/* New operations are noticed this often; posting one tells this thread nothing. */
#define TICK (50 * MU_MS)
#define TIME_TO_DUMP (2 * MU_SECOND)

static bool receive(void *arg, int peer, mu_note *note) {
    mu_health *health = arg;
    switch (note->type) {
    case MU_NOTE_GONE:
        return mu_members_receive_gone(health, note);
    case MU_NOTE_VERDICT:
        return mu_members_receive_verdict(health, note);
    case MU_NOTE_INFORMED:
        return mu_informed_receive(health, note);
    case MU_NOTE_MAIL:
    case MU_NOTE_TOPIC:
        return mu_mailbox_receive(health, peer, note);
    case MU_NOTE_QUESTION:
        return mu_inquiry_receive_question(health, peer, note);
    case MU_NOTE_ANSWER:
        return mu_inquiry_receive_answer(health, note);
    case MU_NOTE_JOIN:
    case MU_NOTE_PROPOSE:
    case MU_NOTE_ACCEPT:
    case MU_NOTE_COMMIT:
        return mu_agreement_receive(health, peer, note);
    default:
        return false;
    }
}

static void link_ended(void *arg, int peer, mu_link_end end) {
    mu_members_link_ended(arg, peer, end);
}

static void on_failure(void *self) {
    mu_health *health = self;
    mu_members_announce_verdict(health);
    mu_event_signal(health->failure_fd);
    mu_bell_ring(&health->mailbox.bell);
    mu_links_wake(&health->links);
}

static void mark_dumped(mu_health *health) {
    health->dumped = true;
    mu_futex_wake(&health->dumped);
}

static void *dump(void *arg) {
    mu_health *health = arg;
    mu_ledger *ledger = health->ledger;
    mu_card own = mu_links_card(&health->links, ledger->rank);
    if (mu_dump_write(ledger, own.host, ledger->settings.trace_dir) != MUSTER_OK)
        mu_log(MUSTER_LOG_WARN, "rank %d: %s", ledger->rank, muster_last_error());
    mark_dumped(health);
    mu_ledger_release(ledger);
    return NULL;
}

/* A file system can stall, so the dump gets a thread of its own. */
static void record_failure(mu_health *health) {
    mu_ledger *ledger = health->ledger;
    mu_ledger_report(ledger, NULL);
    mu_log(MUSTER_LOG_INFO, "rank %d: %s", ledger->rank, muster_last_error());
    if (!ledger->settings.trace_dir[0])
        return;
    mu_ledger_retain(ledger);
    if (mu_thread_start(&health->dumper, "muster-dump", dump, health) != MUSTER_OK)
        dump(health);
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

static void report_trouble(mu_health *health) {
    errno = atomic_exchange(&health->links.trouble, 0);
    if (errno != 0)
        mu_ledger_fail_here(health->ledger,
                            mu_error_errno(MUSTER_ERR_SYSTEM, "cannot keep up a control link"));
}

static int64_t take_turn(mu_health *health, int64_t until) {
    /* What a rank said before it died comes first, so deaths wait until the links are read. */
    bool has_deaths = atomic_exchange(&health->members.has_unread_deaths, false);
    bool has_caller = mu_links_serve(&health->links, has_deaths ? 0 : until,
                                     mu_inspection_fd(&health->inspection));
    if (has_deaths)
        mu_members_read_deaths(health);
    report_trouble(health);
    mu_mailbox_deliver_topics(&health->mailbox);
    mu_members_mend_ring(health);
    mu_informed_step(health);
    mu_agreement_step(health);
    mu_inspection_step(health, has_caller);
    int64_t next = mu_watchdog_look(health);
    mu_links_flush(&health->links);
    return MU_MIN(next, mu_now() + TICK);
}

static void *run(void *arg) {
    mu_health *health = arg;
    bool recorded = false;
    for (int64_t until = 0, last = false; !last;) {
        last = health->stopping;
        until = take_turn(health, last ? 0 : until);
        if (!recorded && mu_ledger_failure(health->ledger)) {
            recorded = true;
            record_failure(health);
        }
        until = health->stopping ? 0 : until;
    }
    mu_inspection_close(&health->inspection);
    mu_members_say_goodbye(health);
    mu_agreement_step(health); /* ends a shrink that another thread is in */
    mu_links_close(&health->links);
    return NULL;
}

muster_status mu_health_create(mu_ledger *ledger, mu_health **health) {
    mu_health *self = *health = calloc(1, sizeof *self);
    if (!self)
        return mu_out_of_memory();
    self->ledger = ledger;
    self->failure_fd = -1;
    self->dumped = !ledger->settings.trace_dir[0];
    mu_mailbox_init(&self->mailbox);
    mu_agreement_init(&self->agreement);
    mu_inspection_open(&self->inspection);
    MU_TRY(mu_links_init(&self->links, ledger->rank, ledger->size,
                         mu_ms_to_ns(ledger->settings.liveness_ms),
                         (mu_link_events){self, receive, link_ended}));
    self->members.successor = (ledger->rank + 1) % ledger->size;
    self->members.ranks = calloc(ledger->size, sizeof *self->members.ranks);
    self->inquiry.askers = calloc(ledger->size, sizeof *self->inquiry.askers);
    self->members.levels = malloc(ledger->size);
    if (!self->members.ranks || !self->members.levels || !self->inquiry.askers)
        return mu_out_of_memory();
    self->failure_fd = mu_event_open();
    if (self->failure_fd < 0)
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot create an eventfd");
    ledger->health = (mu_engine){.self = self, .fail = on_failure, .before_error = before_error};
    return MUSTER_OK;
}

muster_status mu_health_start(mu_health *health) {
    return mu_thread_start(&health->thread, "muster-health", run, health);
}

int mu_health_failure_fd(const mu_health *health) {
    return health->failure_fd;
}

void mu_health_stop(mu_health *health) {
    if (!health || !health->thread.started)
        return;
    health->stopping = true;
    mu_links_wake(&health->links);
    mu_thread_join(&health->thread);
    mu_thread_join_until(&health->dumper, mu_now() + TIME_TO_DUMP);
}

void mu_health_destroy(mu_health *health) {
    if (!health)
        return;
    mu_inspection_close(&health->inspection);
    mu_agreement_free(&health->agreement);
    mu_mailbox_free(&health->mailbox);
    mu_links_free(&health->links);
    mu_fd_close(&health->failure_fd);
    free(health->inquiry.askers);
    free(health->inquiry.positions);
    free(health->members.ranks);
    free(health->members.levels);
    free(health);
}
