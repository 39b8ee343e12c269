#include "base/clock.h"
#include "base/fork.h"
#include "base/hash.h"
#include "health/diagnosis.h"
#include "health/state.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define TIME_TO_ANSWER MU_SECOND

void mu_inspection_open(mu_inspection *inspection) {
    char name[80];
    uint64_t unique = 0;
    *inspection = (mu_inspection){.listener = -1, .caller = -1};
    if (mu_random_bytes(&unique, sizeof unique) != MUSTER_OK)
        return;
    snprintf(name, sizeof name, MU_INSPECT_PREFIX "%d/%" PRIx64, getpid(), unique);
    inspection->listener = mu_unix_listen(name);
}

void mu_inspection_close(mu_inspection *inspection) {
    mu_fd_close(&inspection->listener);
    mu_fd_close(&inspection->caller);
}

int mu_inspection_fd(const mu_inspection *inspection) {
    return inspection->caller < 0 ? inspection->listener : -1;
}

static const char *state_of(const mu_health *health, int rank, const mu_position *position) {
    mu_standing standing = mu_members_standing(health, rank);
    if (standing != MU_PRESENT)
        return standing == MU_CLOSED ? "closed" : "lost";
    if (!position)
        return "silent";
    if (mu_ledger_failure(health->ledger))
        return "failed";
    if (!position->current.exists)
        return "idle";
    return position->current.signature.kind == MU_OPEN ? "forming" : "waiting";
}

static void describe_rank(mu_inspected_rank *report, mu_health *health, int rank) {
    int64_t since = health->inspection.asked_ns;
    const mu_position *position = mu_inquiry_position(health, rank, since);
    mu_card card = mu_links_card(&health->links, rank);
    mu_text operation = MU_TEXT(report->operation);
    mu_text waits_for = MU_TEXT(report->waits_for);
    report->pid = card.pid;
    memcpy(report->host, card.host, sizeof report->host);
    snprintf(report->state, sizeof report->state, "%s", state_of(health, rank, position));
    if (!position || !(position->current.exists || position->last.exists))
        return;
    const mu_call *call = position->current.exists ? &position->current : &position->last;
    mu_text_add_call(&operation, &call->signature, call->sequence, call->peer);
    report->elapsed_ms = call->age_ns / MU_MS;
    if (position->current.exists)
        mu_diagnose_awaited(&waits_for, health, rank, call, since);
}

static bool write_reports(mu_health *health, int file) {
    const mu_ledger *ledger = health->ledger;
    const mu_verdict *verdict = &ledger->failure.verdict;
    mu_inspected_group group = {.size = ledger->size};
    mu_text error = MU_TEXT(group.error);
    /* Ranks that are still looking for each other go by the name, so that they show as one. */
    group.id =
        health->met ? ledger->id : mu_hash_bytes(ledger->size, ledger->name, MU_NAME_CAPACITY);
    memcpy(group.name, ledger->name, sizeof group.name);
    if (mu_ledger_failure(ledger))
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

static void admit(mu_health *health) {
    mu_inspection *inspection = &health->inspection;
    inspection->caller = mu_socket_accept(inspection->listener);
    if (inspection->caller < 0) {
        mu_sleep_until(mu_now() + MU_MS); /* out of descriptors, the listener stays readable */
    } else if (!mu_unix_peer_is_this_user(inspection->caller)) {
        mu_fd_close(&inspection->caller);
    } else {
        inspection->asked_ns = mu_now();
        mu_inquiry_ask(health, health->inquiry.sequence);
    }
}

void mu_inspection_step(mu_health *health, bool has_caller) {
    mu_inspection *inspection = &health->inspection;
    if (has_caller)
        admit(health);
    if (inspection->caller < 0 || (!mu_inquiry_all_answered(health, inspection->asked_ns) &&
                                   mu_now() < inspection->asked_ns + TIME_TO_ANSWER))
        return;
    int file = mu_fd_track(memfd_create("reports", MFD_CLOEXEC));
    if (file >= 0 && write_reports(health, file))
        mu_unix_send_fd(inspection->caller, file);
    mu_fd_close(&file);
    mu_fd_close(&inspection->caller);
}
