/* Shows the ledger's operations to the control plane. */
#include "health/state.h"

mu_pending mu_pending_of(const mu_op *op, int64_t now) {
    bool awaited = op->awaited || (op->parent && op->parent->awaited);
    bool blocks =
        !op->has_handle || mu_op_on_device(op) || (awaited && op->ledger->progress.drivers > 0);
    return (mu_pending){.call = {.signature = op->signature,
                                 .sequence = op->sequence,
                                 .age_ns = now - op->posted_ns,
                                 .peer = op->peer,
                                 .exists = true,
                                 .checked = op->host.finished,
                                 .blocks = blocks},
                        .record = op->record,
                        .posted_ns = op->posted_ns,
                        .timeout_ns = op->timeout_ns};
}

static bool next_pending(void *self, void **cursor, mu_pending *pending) {
    mu_ledger *ledger = self;
    mu_list *item = *cursor ? ((mu_list *)*cursor)->next : ledger->pending.next;
    if (item == &ledger->pending)
        return false;
    mu_op *op = MU_CONTAINER(item, mu_op, in_ledger);
    *cursor = item;
    mu_ledger_stamp(op);
    *pending = mu_pending_of(op, mu_rough_now(&ledger->clock));
    return true;
}

static mu_call call_of_record(const mu_record *record, int64_t now) {
    return (mu_call){.signature = record->signature,
                     .sequence = record->sequence,
                     .age_ns = now - record->ended_ns,
                     .peer = record->peer,
                     .exists = true};
}

static void recall(void *self, uint64_t sequence, mu_call *last, mu_call *asked) {
    const mu_ledger *ledger = self;
    int64_t now = mu_read_clock(CLOCK_MONOTONIC); /* as the recorder's times are */
    uint64_t kept = MU_MIN(ledger->recorder.written, MU_RECORD_COUNT);
    for (uint64_t back = 0; back < kept; back++) {
        const mu_record *record =
            &ledger->recorder.records[(ledger->recorder.written - back) % MU_RECORD_COUNT];
        if (!last->exists && record->state >= MU_DONE)
            *last = call_of_record(record, now);
        if (!asked->exists && mu_kinds[record->signature.kind].collective &&
            record->sequence == sequence)
            *asked = call_of_record(record, now);
    }
}

/* A rooted collective can end on some ranks before the others have called. */
static bool needs_every_rank(const mu_signature *call) {
    return mu_kinds[call->kind].collective && !mu_kind_is_rooted(call->kind) &&
           !mu_kind_scans(call->kind) && call->kind != MU_SPLIT && !mu_kind_grows(call->kind) &&
           !mu_kind_is_transition(call->kind);
}

/* It goes back through the records, so each is timed when the one before it is found. */
static void time_collectives(void *self, uint64_t first, size_t count, mu_timing *timings) {
    const mu_recorder *recorder = &((const mu_ledger *)self)->recorder;
    const mu_record *later = NULL;
    for (size_t i = 0; i < count; i++)
        timings[i] = (mu_timing){.duration_ns = -1};
    for (uint64_t id = recorder->written; !later || later->sequence >= first; id--) {
        const mu_record *record = mu_recorder_find(recorder, id);
        if (!record)
            return;
        if (!needs_every_rank(&record->signature) || record->state != MU_DONE)
            continue;
        if (later && later->sequence - first < count)
            timings[later->sequence - first] =
                (mu_timing){later->ended_ns - MU_MAX(later->posted_ns, record->ended_ns),
                            MU_MAX(later->ended_ns - record->ended_ns, 0)};
        later = record;
    }
}

mu_calls mu_calls_of(mu_ledger *ledger) {
    return (mu_calls){.self = ledger,
                      .next = next_pending,
                      .recall = recall,
                      .time = time_collectives,
                      .collectives_posted = ledger->collectives_posted,
                      .counts = {ledger->transfers_posted, ledger->bytes_posted, ledger->failures},
                      .last_record = ledger->recorder.written,
                      .timeout_ns = ledger->timeout_ns,
                      .label = ledger->label,
                      .peers = ledger->peers,
                      .set_up = ledger->set_up,
                      .formed = ledger->formed};
}
