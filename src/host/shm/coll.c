#include "base/error.h"
#include "host/shm/pieces.h"

#include <stdlib.h>

/* A cell is reused once no peer can still want it. A rank publishes at most these two spans past
 * the last round that it has checked, and a peer has checked at most as far behind that round. */
enum { MOST_ANNOUNCED = 60, MOST_UNCHECKED = 60, CELLS_AHEAD = 2 };
_Static_assert(2 * (MOST_ANNOUNCED + MOST_UNCHECKED + 1) < MU_ROUND_CELLS,
               "cells last long enough");

muster_status mu_shm_coll_init(mu_shm_coll *coll, mu_views *views, mu_health *health) {
    const mu_segment *segment = views->segment;
    coll->views = views;
    coll->segment = segment;
    coll->health = health;
    coll->count = segment->count;
    coll->index = segment->index;
    coll->sources = calloc(segment->count, sizeof *coll->sources);
    coll->starts = calloc(segment->count, sizeof *coll->starts);
    coll->lent = calloc(segment->count, sizeof *coll->lent);
    return coll->sources && coll->starts && coll->lent ? MUSTER_OK : mu_out_of_memory();
}

void mu_shm_coll_free(mu_shm_coll *coll) {
    free((void *)coll->sources);
    free(coll->starts);
    free((void *)coll->lent);
}

static void publish(mu_shm_coll *coll, const mu_op *op) {
    uint64_t round = ++coll->rounds_published;
    mu_round_cell *cell = mu_shm_coll_cell(coll, coll->index, round);
    cell->signature = op->signature;
    atomic_store_explicit(&cell->round, round, memory_order_release);
    coll->owes_notification = true;
}

bool mu_shm_coll_is_signature_only(const mu_op *op) {
    if (op->signature.kind == MU_ALL_TO_ALL && (op->signature.flags & MU_UNEVEN))
        return false;
    return mu_op_on_device(op) || mu_kinds[op->signature.kind].out.shape == MU_NO_BLOCK;
}

bool mu_shm_coll_announce(mu_shm_coll *coll, const mu_op *op) {
    if (coll->rounds_published - coll->rounds_done >= MOST_ANNOUNCED)
        return false;
    publish(coll, op);
    return true;
}

static void swap_slots(mu_shm_coll *coll) {
    bool *swapped = coll->swapped[coll->slot_turn % 2];
    swapped[MU_FOR_INPUTS] ^= !is_sliced(coll) || coll->step + 1 < coll->steps;
    swapped[MU_FOR_RESULTS] ^= is_sliced(coll) && coll->step > 0;
}

static void put_step(mu_shm_coll *coll) {
    if (!mu_shm_coll_puts_in_cell(coll))
        swap_slots(coll);
    if (MU_LIKELY(coll->way != MU_UNDECIDED) || !mu_lending_offer(coll))
        coll->algorithm->put(coll);
    if (MU_LIKELY(!coll->stuck))
        publish(coll, coll->blamed);
}

/* The lines are then in the cache, and streaming would only have to put them out. */
static bool has_just_read_output(const mu_op *op) {
    return op->in == op->out && op->signature.kind == MU_ALL_REDUCE;
}

void mu_shm_coll_start(mu_shm_coll *coll, const mu_op *op, const mu_op *blamed, size_t out_bytes) {
    coll->op = op;
    coll->blamed = blamed;
    coll->step = coll->first_step = 0;
    coll->way = MU_STAGED;
    coll->element_size = mu_op_element_size(op);
    coll->streams_output = out_bytes >= MU_STREAMING_BYTES && !has_just_read_output(op);
    coll->algorithm = mu_algorithm_for(coll, op);
    coll->algorithm->plan(coll);
    mu_shm_coll_consider_lending(coll);
    if (coll->rounds_published == coll->rounds_done)
        put_step(coll);
}

static bool has_published(const mu_shm_coll *coll, int index, uint64_t round) {
    return atomic_load_explicit(&mu_shm_coll_cell(coll, index, round)->round,
                                memory_order_acquire) == round;
}

/* Whether the peer made the same call in that round, which it has published. */
static bool agrees(mu_shm_coll *coll, int index, uint64_t round, const mu_signature *signature) {
    if (MU_LIKELY(mu_signatures_equal(&mu_shm_coll_cell(coll, index, round)->signature, signature)))
        return true;
    /* Each unchecked round was a whole collective. */
    mu_op blamed = {.signature = *signature,
                    .timeout_ns = coll->blamed->timeout_ns,
                    .ledger = coll->blamed->ledger,
                    .sequence = coll->blamed->sequence - (coll->rounds_done + 1 - round),
                    .record = coll->blamed->record};
    coll->stuck = true;
    mu_health_report_mismatch(coll->health, &blamed);
    return false;
}

static bool has_agreed_so_far(mu_shm_coll *coll, int index) {
    uint64_t round = coll->rounds_done + 1;
    for (uint64_t earlier = round - coll->rounds_unchecked; earlier < round; earlier++) {
        if (!agrees(coll, index, earlier, &mu_shm_coll_cell(coll, coll->index, earlier)->signature))
            return false;
    }
    return agrees(coll, index, round, &coll->blamed->signature);
}

/* It looks at all the missing ranks, and not just the first, so that the misses overlap. */
static bool all_have_arrived(mu_shm_coll *coll) {
    uint64_t round = coll->rounds_done + 1;
    int first_missing = coll->count;
    for (int index = coll->count - 1; index >= coll->arrived; index--) {
        if (index != coll->index && !has_published(coll, index, round))
            first_missing = index;
    }
    for (; coll->arrived < first_missing; coll->arrived++) {
        if (coll->step == 0 && coll->arrived != coll->index &&
            !has_agreed_so_far(coll, coll->arrived))
            return false;
    }
    return first_missing == coll->count;
}

static bool is_broadcast_in_cell(const mu_shm_coll *coll) {
    const mu_op *op = coll->op;
    return op->signature.kind == MU_BROADCAST && mu_shm_coll_puts_in_cell(coll) &&
           op == coll->blamed && op->ledger->size == coll->count && !mu_op_on_device(op);
}

/* A root that runs ahead has filled its next cells already, and ours are next to be written. */
static void prefetch_cells(const mu_shm_coll *coll) {
    uint64_t round = coll->rounds_done + CELLS_AHEAD;
    __builtin_prefetch(mu_shm_coll_cell(coll, coll->op->signature.root, round));
    mu_prefetch_for_write(mu_shm_coll_cell(coll, coll->index, round));
}

bool mu_shm_coll_advance(mu_shm_coll *coll) {
    bool in_cell = is_broadcast_in_cell(coll);
    bool goes_ahead = in_cell && coll->op->signature.root == coll->index &&
                      coll->rounds_unchecked < MOST_UNCHECKED;
    if (MU_UNLIKELY(coll->stuck) || !(goes_ahead || all_have_arrived(coll)))
        return false;
    bool starts_over = MU_UNLIKELY(coll->way == MU_UNDECIDED) && mu_lending_decide(coll);
    if (coll->steps > 1)
        mu_shm_coll_notify(coll);
    if (!starts_over)
        coll->algorithm->take(coll);
    if (MU_UNLIKELY(coll->stuck))
        return false;
    coll->rounds_done++;
    coll->rounds_unchecked = goes_ahead ? coll->rounds_unchecked + 1 : 0;
    coll->slot_turn += !in_cell; /* only a round that all have waited for frees a slot */
    coll->arrived = 0;
    if (in_cell)
        prefetch_cells(coll);
    if (!starts_over && ++coll->step == coll->steps)
        coll->op = NULL;
    else
        put_step(coll);
    return true;
}

void mu_shm_coll_notify(mu_shm_coll *coll) {
    if (!coll->owes_notification)
        return;
    coll->owes_notification = false;
    atomic_thread_fence(memory_order_seq_cst);
    for (int index = 0; index < coll->count; index++) {
        if (index != coll->index)
            mu_event_count_notify_fenced(&mu_segment_head(coll->segment, index)->wakeups);
    }
}
