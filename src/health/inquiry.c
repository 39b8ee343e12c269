#include "base/clock.h"
#include "health/state.h"

#include <stdlib.h>

typedef struct question {
    int64_t asker;
    uint64_t serial;
    uint64_t sequence;
} question;

typedef struct answer {
    int64_t asker;
    mu_position position;
} answer;

mu_call mu_call_of(const mu_op *op, int64_t now) {
    bool awaited = op->awaited || (op->parent && op->parent->awaited);
    return (mu_call){.signature = op->signature,
                     .sequence = op->sequence,
                     .age_ns = now - op->posted_ns,
                     .peer = op->peer,
                     .exists = true,
                     .checked = op->host.finished,
                     .blocks = !op->has_handle || mu_op_on_device(op) ||
                               (awaited && op->ledger->progress.drivers > 0)};
}

static mu_call call_of_record(const mu_record *record, int64_t now) {
    return (mu_call){.signature = record->signature,
                     .sequence = record->sequence,
                     .age_ns = now - record->ended_ns,
                     .peer = record->peer,
                     .exists = true};
}

static bool is_collective(const mu_signature *signature) {
    return mu_kinds[signature->kind].collective;
}

static void read_pending(mu_ledger *ledger, uint64_t sequence, int64_t now, mu_position *position) {
    MU_LIST_EACH(node, &ledger->pending) {
        mu_call call = mu_call_of(MU_CONTAINER(node, mu_op, in_ledger), now);
        if (!position->current.exists || (call.blocks && !position->current.blocks))
            position->current = call;
        if (is_collective(&call.signature) && call.sequence == sequence)
            position->asked = call;
    }
}

static void read_records(const mu_ledger *ledger, uint64_t sequence, int64_t now,
                         mu_position *position) {
    uint64_t kept = MU_MIN(ledger->recorder.written, MU_RECORD_COUNT);
    for (uint64_t back = 0; back < kept; back++) {
        const mu_record *record =
            &ledger->recorder.records[(ledger->recorder.written - back) % MU_RECORD_COUNT];
        if (!position->last.exists && record->state >= MU_DONE)
            position->last = call_of_record(record, now);
        if (!position->asked.exists && is_collective(&record->signature) &&
            record->sequence == sequence)
            position->asked = call_of_record(record, now);
    }
}

static mu_position own_position(mu_health *health, uint64_t sequence) {
    mu_ledger *ledger = health->ledger;
    mu_position position = {.rank = ledger->rank,
                            .awaited = mu_mailbox_awaited(&health->mailbox, NULL, NULL)};
    mu_ledger_lock(ledger);
    position.heard_ns = mu_now();
    position.collectives_posted = ledger->collectives_posted;
    read_pending(ledger, sequence, position.heard_ns, &position);
    read_records(ledger, sequence, position.heard_ns, &position);
    mu_ledger_unlock(ledger);
    return position;
}

void mu_inquiry_ask(mu_health *health, uint64_t sequence) {
    mu_inquiry *inquiry = &health->inquiry;
    int rank = health->ledger->rank;
    if (!inquiry->positions)
        inquiry->positions = calloc(health->ledger->size, sizeof *inquiry->positions);
    if (!inquiry->positions)
        return;
    question asked = {rank, ++inquiry->askers[rank].serial, sequence};
    inquiry->sequence = sequence;
    inquiry->positions[rank] = own_position(health, sequence);
    mu_links_flood(&health->links, MU_NOTE(MU_NOTE_QUESTION, &asked));
}

const mu_position *mu_inquiry_position(const mu_health *health, int rank, int64_t since) {
    const mu_position *positions = health->inquiry.positions;
    return positions && positions[rank].heard_ns >= since ? &positions[rank] : NULL;
}

bool mu_inquiry_all_answered(const mu_health *health, int64_t since) {
    for (int rank = 0; rank < health->ledger->size; rank++) {
        if (!mu_health_is_gone(health, rank) && !mu_inquiry_position(health, rank, since))
            return false;
    }
    return true;
}

static bool is_rank(const mu_health *health, int64_t rank) {
    return rank >= 0 && rank < health->ledger->size;
}

bool mu_inquiry_receive_question(mu_health *health, int peer, mu_note *note) {
    question asked;
    if (!mu_note_take(note, &asked, sizeof asked) || !is_rank(health, asked.asker))
        return false;
    mu_asker *asker = &health->inquiry.askers[asked.asker];
    if (asked.serial <= asker->serial)
        return true;
    *asker = (mu_asker){asked.serial, peer};
    health->inquiry.others_asked_ns = mu_now();
    answer own = {asked.asker, own_position(health, asked.sequence)};
    mu_links_flood(&health->links, MU_NOTE(MU_NOTE_QUESTION, &asked));
    mu_links_send(&health->links, peer, MU_NOTE(MU_NOTE_ANSWER, &own));
    return true;
}

static bool is_valid_call(const mu_health *health, const mu_call *call) {
    return mu_signature_is_valid(&call->signature) &&
           (call->peer == MUSTER_ANY_RANK || is_rank(health, call->peer));
}

bool mu_inquiry_receive_answer(mu_health *health, mu_note *note) {
    mu_inquiry *inquiry = &health->inquiry;
    answer given;
    mu_position *position = &given.position;
    if (!mu_note_take(note, &given, sizeof given) || !is_rank(health, given.asker) ||
        !is_rank(health, position->rank) || !is_valid_call(health, &position->current) ||
        !is_valid_call(health, &position->last) || !is_valid_call(health, &position->asked))
        return false;
    position->heard_ns = mu_now();
    int via = inquiry->askers[given.asker].via;
    if (given.asker == health->ledger->rank && inquiry->positions)
        inquiry->positions[position->rank] = *position;
    else if (given.asker != health->ledger->rank && !mu_health_is_gone(health, via))
        mu_links_send(&health->links, via, MU_NOTE(MU_NOTE_ANSWER, &given));
    return true;
}
