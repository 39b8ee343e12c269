#include "base/clock.h"
#include "base/fork.h"
#include "base/hash.h"
#include "control/diagnosis.h"
#include "health/state.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define TIME_TO_ANSWER MU_SECOND

void mu_inspection_open(mu_plane *plane) {
    char name[80];
    uint64_t unique = 0;
    int *listener = &plane->inspection.listener;
    if (mu_random_bytes(&unique, sizeof unique) != MUSTER_OK)
        return;
    snprintf(name, sizeof name, MU_INSPECT_PREFIX "%d/%" PRIx64, getpid(), unique);
    *listener = mu_unix_listen(name);
    if (*listener >= 0 && !mu_sockets_watch(&plane->sockets, *listener))
        mu_fd_close(listener);
}

void mu_inspection_close(mu_inspection *inspection) {
    mu_fd_close(&inspection->listener);
    mu_fd_close(&inspection->caller);
}

static const char *state_of(const mu_health *health, int rank, const mu_position *position) {
    mu_standing standing = mu_members_standing(&health->control, rank);
    if (standing != MU_PRESENT)
        return standing == MU_CLOSED ? "closed" : "lost";
    if (!position)
        return "silent";
    if (health->control.failed)
        return "failed";
    if (position->is_stuck)
        return "stuck";
    if (!position->current.exists)
        return "idle";
    return position->current.signature.kind == MU_OPEN ? "forming" : "waiting";
}

static void describe_rank(mu_inspected_rank *report, mu_health *health, int rank) {
    int64_t since = health->plane->inspection.asked_ns;
    const mu_position *position = mu_inquiry_position(&health->control, rank, since);
    const mu_peer_info *info = &health->peers[rank];
    mu_text operation = MU_TEXT(report->operation);
    mu_text waits_for = MU_TEXT(report->waits_for);
    report->pid = info->pid;
    report->job_rank = mu_members_job_rank(&health->control, rank);
    memcpy(report->host, info->host, sizeof report->host);
    snprintf(report->state, sizeof report->state, "%s", state_of(health, rank, position));
    report->lateness = mu_lateness_of(&health->control, rank);
    report->collectives = position ? position->collectives_posted : 0;
    report->counts = position ? position->counts : (mu_counts){0};
    if (!position || !(position->current.exists || position->last.exists))
        return;
    const mu_call *call = position->current.exists ? &position->current : &position->last;
    mu_text_add_members_call(&operation, &health->control, call);
    report->elapsed_ms = call->age_ns / MU_MS;
    if (position->current.exists)
        mu_diagnose_awaited(&waits_for, &health->control, rank, call, since);
}

static bool write_reports(mu_health *health, int file) {
    const mu_ledger *ledger = health->ledger;
    const mu_naming *naming = ledger->naming;
    const mu_verdict *verdict =
        mu_ledger_failure(ledger) ? &ledger->failure.verdict : &health->control.verdict;
    mu_inspected_group group = {.size = ledger->size};
    mu_text error = MU_TEXT(group.error);
    /* Ranks that are still looking for each other go by the name, so that they show as one. */
    group.id = health->met ? health->peers[0].endpoint
                           : mu_hash_bytes(ledger->size, ledger->name, MU_NAME_CAPACITY);
    memcpy(group.name, ledger->name, sizeof group.name);
    memcpy(group.description, naming->description, sizeof group.description);
    if (health->control.failed)
        mu_text_add(&error, "%s%s%s", verdict->subject, *verdict->subject ? ": " : "",
                    verdict->text);
    bool written = write(file, &group, sizeof group) == sizeof group;
    for (int rank = 0; rank < ledger->size && written; rank++) {
        mu_inspected_rank report = {0};
        describe_rank(&report, health, rank);
        written = write(file, &report, sizeof report) == sizeof report;
    }
    return written;
}

void mu_inspection_admit(mu_plane *plane, const struct epoll_event *events, int count,
                         bool has_ticked) {
    mu_inspection *inspection = &plane->inspection;
    bool is_called = false;
    for (int i = 0; i < count; i++)
        is_called |= events[i].data.fd == inspection->listener;
    inspection->has_backlog |= is_called;
    if (inspection->caller >= 0 || !inspection->has_backlog || !(is_called || has_ticked))
        return;
    inspection->caller = mu_socket_accept(inspection->listener);
    inspection->has_backlog = inspection->caller >= 0 || errno != EAGAIN;
    if (inspection->caller < 0 || !mu_unix_peer_is_this_user(inspection->caller)) {
        mu_fd_close(&inspection->caller);
        return;
    }
    inspection->asked_ns = plane->node.clock.now;
    MU_LIST_EACH(item, &plane->node.groups) {
        mu_inquiry_ask(mu_control_at(item), mu_control_at(item)->inquiry.sequence);
    }
}

static bool has_all_answers(mu_plane *plane) {
    MU_LIST_EACH(item, &plane->node.groups) {
        if (!mu_inquiry_all_answered(mu_control_at(item), plane->inspection.asked_ns))
            return false;
    }
    return true;
}

void mu_inspection_reply(mu_plane *plane) {
    mu_inspection *inspection = &plane->inspection;
    if (inspection->caller < 0 ||
        (plane->node.clock.now < inspection->asked_ns + TIME_TO_ANSWER && !has_all_answers(plane)))
        return;
    int file = mu_fd_track(memfd_create("reports", MFD_CLOEXEC));
    bool written = file >= 0;
    MU_LIST_EACH(item, &plane->node.groups) {
        mu_health *health = mu_health_at(item);
        /* A group that is newer than the question has not been asked. */
        if (health->control.inquiry.asked_ns >= inspection->asked_ns)
            written = written && write_reports(health, file);
    }
    if (written)
        mu_unix_send_fd(inspection->caller, file);
    mu_fd_close(&file);
    mu_fd_close(&inspection->caller);
}
