#include "op/ledger.h"

#include "base/clock.h"
#include "base/error.h"
#include "op/trace.h"

#include <stdlib.h>

static void destroy_ledger(mu_refcount *references) {
    mu_ledger *ledger = MU_CONTAINER(references, mu_ledger, references);
    ledger->destroy(ledger);
}

muster_status mu_ledger_init(mu_ledger *ledger, void (*destroy)(mu_ledger *ledger)) {
    mu_list_init(&ledger->pending);
    mu_list_init(&ledger->spare);
    mu_callback_init(ledger);
    ledger->traces = ledger->settings.log == MUSTER_LOG_DEBUG;
    ledger->wakeups = &ledger->own_wakeups;
    ledger->failure.machine_flag = &ledger->failure.own_flag;
    ledger->lock.level = MU_LOCK_LEDGER;
    ledger->references = (mu_refcount){1, destroy_ledger};
    ledger->destroy = destroy;
    mu_naming *naming = mu_naming_create(ledger->name, "", NULL, ledger->size);
    if (!naming)
        return mu_out_of_memory();
    mu_ledger_set_naming(ledger, naming);
    ledger->recorder.records = calloc(MU_RECORD_COUNT, sizeof *ledger->recorder.records);
    return ledger->recorder.records ? MUSTER_OK : mu_out_of_memory();
}

void mu_ledger_free(mu_ledger *ledger) {
    MU_LIST_EACH(node, &ledger->spare) {
        free(MU_CONTAINER(node, mu_op, in_ledger));
    }
    free(ledger->recorder.records);
    mu_naming_free(ledger->naming);
}

void mu_ledger_set_naming(mu_ledger *ledger, mu_naming *naming) {
    naming->replaced = ledger->naming;
    ledger->naming = naming;
    ledger->label = naming->label;
}

void mu_ledger_wake(mu_ledger *ledger) {
    mu_event_count_notify(ledger->wakeups);
}

mu_op *mu_ledger_copy_op(mu_ledger *ledger, const mu_op *call) {
    mu_op *op = NULL;
    if (mu_list_empty(&ledger->spare)) {
        op = malloc(sizeof *op);
        if (!op)
            return NULL;
    } else {
        op = MU_CONTAINER(ledger->spare.previous, mu_op, in_ledger);
        mu_list_remove(&op->in_ledger);
    }
    *op = *call;
    op->references = 1;
    return op;
}

void mu_ledger_hold_op(mu_op *op) {
    op->references++;
}

static void recycle(mu_op *op) {
    free(op->in_starts);
    mu_list_append(&op->ledger->spare, &op->in_ledger);
}

void mu_ledger_drop_op(mu_op *op) {
    if (--op->references > 0)
        return;
    for (mu_op *child = op->first_child; child; child = child->next_sibling) {
        child->parent = NULL;
        if (--child->references == 0)
            recycle(child);
    }
    recycle(op);
}

void mu_ledger_release_op(mu_op *op) {
    mu_ledger *ledger = op->ledger;
    mu_ledger_lock(ledger);
    mu_ledger_drop_op(op);
    mu_ledger_unlock(ledger);
    mu_ledger_release(ledger);
}

/* NULL for a parent, which has none, and once the ring has moved on. */
static mu_record *record_of(const mu_op *op) {
    return mu_recorder_find(&op->ledger->recorder, op->record);
}

static bool is_parent(const mu_op *op) {
    return op->signature.kind == MU_BATCH || op->signature.kind == MU_COALESCE;
}

static inline void trace(const mu_op *op, mu_op_state state) {
    if (MU_UNLIKELY(op->ledger->traces))
        mu_trace(op, state);
}

static void count_pending(const mu_op *op, int change) {
    if (mu_op_on_device(op))
        op->ledger->progress.device_pending += change;
    if (mu_op_on_device(op) || op->has_handle)
        op->ledger->progress.unattended += change;
}

void mu_ledger_post(mu_ledger *ledger, mu_op *op, int parts) {
    op->parts = parts;
    op->references += op->references > 0;
    if (is_parent(op))
        return;
    if (mu_kind_is_transfer(op->signature.kind))
        op->sequence = ++ledger->transfers_posted;
    else if (mu_kinds[op->signature.kind].collective)
        op->sequence = ++ledger->collectives_posted;
    ledger->bytes_posted += op->bytes;
    op->record = mu_recorder_add(&ledger->recorder, &op->signature, op->sequence, op->peer);
    mu_list_append(&ledger->pending, &op->in_ledger);
    count_pending(op, 1);
    trace(op, MU_POSTED);
}

void mu_ledger_stamp(mu_op *op) {
    if (op->posted_ns)
        return;
    mu_record *record = record_of(op);
    op->posted_ns = mu_rough_now(&op->ledger->clock);
    if (record)
        record->posted_ns = op->ledger->clock.system_ns;
}

static void restart_time(mu_op *op, int64_t timeout_ns) {
    if (mu_op_is_over(op))
        return;
    mu_ledger_stamp(op);
    op->posted_ns = mu_now();
    op->timeout_ns = timeout_ns;
}

void mu_ledger_set_timeout(mu_op *op, int64_t timeout_ns) {
    restart_time(op, timeout_ns);
    for (mu_op *child = op->first_child; child; child = child->next_sibling)
        restart_time(child, timeout_ns);
}

void mu_ledger_amend(const mu_op *op) {
    mu_record *record = record_of(op);
    if (record)
        record->signature = op->signature;
}

static void set_state(mu_op *op, mu_op_state state) {
    atomic_store_explicit(&op->state, state, memory_order_release);
}

void mu_ledger_mark_submitted(mu_op *op) {
    mu_record *record = record_of(op);
    if (mu_op_is_over(op))
        return;
    if (record)
        record->state = MU_SUBMITTED;
    trace(op, MU_SUBMITTED);
    set_state(op, MU_SUBMITTED);
    mu_event_count_notify_fenced(op->ledger->wakeups);
}

static void record_end(mu_op *op, mu_op_state state) {
    mu_record *record = record_of(op);
    int64_t now = mu_rough_now(&op->ledger->clock);
    if (!op->posted_ns)
        op->posted_ns = now;
    if (record) {
        record->ended_ns = op->ledger->clock.system_ns;
        record->posted_ns = record->posted_ns ? record->posted_ns : record->ended_ns;
        record->peer = op->peer;
        record->state = state;
    }
}

static inline void publish_end(mu_op *op, mu_op_state state) {
    bool pooled = op->references > 0;
    if (MU_UNLIKELY(op->callback))
        mu_callback_queue(op);
    /* A blocked caller may return, and its operation vanish, as soon as this is stored. */
    set_state(op, state);
    if (pooled)
        mu_ledger_drop_op(op);
}

static mu_op *oldest_pending(const mu_ledger *ledger) {
    return mu_list_empty(&ledger->pending) ? NULL
                                           : MU_CONTAINER(ledger->pending.next, mu_op, in_ledger);
}

static void end(mu_op *op, mu_op_state state) {
    mu_ledger *ledger = op->ledger;
    mu_op *parent = op->parent;
    mu_lock_assert_held(&ledger->lock);
    if (!is_parent(op)) {
        mu_list_remove(&op->in_ledger);
        count_pending(op, -1);
        record_end(op, state);
        trace(op, state);
    }
    publish_end(op, state);
    /* Children fail all at once, so the last one's state is the parent's. */
    if (parent && --parent->parts == 0)
        publish_end(parent, state);
    const mu_op *oldest = oldest_pending(ledger);
    atomic_store_explicit(&ledger->recorder.over,
                          oldest ? oldest->record - 1 : ledger->recorder.written,
                          memory_order_release);
    mu_event_count_notify_fenced(ledger->wakeups);
}

void mu_ledger_finish_part(mu_op *op) {
    if (!mu_op_is_over(op) && --op->parts == 0)
        end(op, MU_DONE);
}

void mu_ledger_drain(mu_ledger *ledger) {
    enum { MOST_PASSES = 256 };
    mu_lock_assert_held(&ledger->lock);
    for (int pass = 0; pass < MOST_PASSES && ledger->host.poll; pass++) {
        if (!ledger->host.poll(ledger->host.self))
            return;
    }
}

static void note_unfinished(mu_ledger *ledger) {
    mu_text text = MU_TEXT(ledger->failure.unfinished);
    const mu_op *oldest = oldest_pending(ledger);
    int others = -1;
    MU_LIST_EACH(node, &ledger->pending) {
        others++;
    }
    if (oldest)
        mu_text_add_op(&text, oldest);
    if (others > 0)
        mu_text_add(&text, " and %d more", others);
}

void mu_ledger_fail_locked(mu_ledger *ledger, const mu_verdict *verdict) {
    const mu_engine *engines[] = {&ledger->health, &ledger->host, &ledger->device, &ledger->group};
    mu_lock_assert_held(&ledger->lock);
    if (mu_ledger_failure(ledger))
        return;
    ledger->failure.verdict = *verdict;
    note_unfinished(ledger);
    *ledger->failure.machine_flag = 1;
    atomic_store_explicit(&ledger->failure.status, (muster_status)verdict->status,
                          memory_order_release);
    for (size_t i = 0; i < MU_LENGTH(engines); i++) {
        if (engines[i]->fail)
            engines[i]->fail(engines[i]->self);
    }
    MU_LIST_EACH(node, &ledger->pending) {
        ledger->failures++;
        end(MU_CONTAINER(node, mu_op, in_ledger), MU_FAILED);
    }
    mu_ledger_wake(ledger);
}
