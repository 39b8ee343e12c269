#include "host/shm/board.h"

#include "base/error.h"

#include <stdlib.h>

/* A cell is reused once no peer can still want it. A rank publishes at most these two spans past
 * the last round that it has checked, and a peer has checked at most as far behind that round. */
enum { MOST_ANNOUNCED = 60, MOST_UNCHECKED = 60, CELLS_AHEAD = 2 };
_Static_assert(2 * (MOST_ANNOUNCED + MOST_UNCHECKED + 1) < MU_ROUND_CELLS,
               "cells last long enough");

muster_status mu_board_init(mu_board *board, const mu_segment *segment, mu_health *health) {
    board->segment = segment;
    board->health = health;
    board->count = segment->count;
    board->index = segment->index;
    board->sources = calloc(segment->count, sizeof *board->sources);
    return board->sources ? MUSTER_OK : mu_out_of_memory();
}

void mu_board_free(mu_board *board) {
    free((void *)board->sources);
}

static mu_round_cell *cell_of(const mu_board *board, int index, uint64_t round) {
    return &mu_segment_head(board->segment, index)->rounds[round % MU_ROUND_CELLS];
}

static void publish(mu_board *board, const mu_op *op) {
    uint64_t round = ++board->rounds_published;
    mu_round_cell *cell = cell_of(board, board->index, round);
    cell->signature = op->signature;
    atomic_store_explicit(&cell->round, round, memory_order_release);
    board->owes_ring = true;
}

bool mu_board_is_signature_only(const mu_op *op) {
    if (op->signature.kind == MU_ALL_TO_ALL && (op->signature.flags & MU_UNEVEN))
        return false;
    return mu_op_on_device(op) || mu_kinds[op->signature.kind].out.shape == MU_NO_BLOCK;
}

bool mu_board_announce(mu_board *board, const mu_op *op) {
    if (board->rounds_published - board->rounds_done >= MOST_ANNOUNCED)
        return false;
    publish(board, op);
    return true;
}

static void put_step(mu_board *board) {
    board->algorithm->put(board, mu_board_slot(board, board->index, 0));
    publish(board, board->blamed);
}

void mu_board_start(mu_board *board, const mu_op *op, const mu_op *blamed, size_t out_bytes) {
    board->op = op;
    board->blamed = blamed;
    board->step = 0;
    board->element_size = mu_op_element_size(op);
    board->out_bytes = out_bytes;
    board->algorithm = mu_algorithm_for(board, op);
    board->algorithm->plan(board);
    if (board->rounds_published == board->rounds_done)
        put_step(board);
}

static bool has_published(const mu_board *board, int index, uint64_t round) {
    return atomic_load_explicit(&cell_of(board, index, round)->round, memory_order_acquire) ==
           round;
}

/* Whether the peer made the same call in that round, which it has published. */
static bool agrees(mu_board *board, int index, uint64_t round, const mu_signature *signature) {
    if (MU_LIKELY(mu_signatures_equal(&cell_of(board, index, round)->signature, signature)))
        return true;
    /* Each unchecked round was a whole collective. */
    mu_op blamed = *board->blamed;
    blamed.signature = *signature;
    blamed.sequence -= board->rounds_done + 1 - round;
    board->stuck = true;
    mu_health_report_mismatch(board->health, &blamed);
    return false;
}

static bool has_agreed_so_far(mu_board *board, int index) {
    uint64_t round = board->rounds_done + 1;
    for (uint64_t earlier = round - board->rounds_unchecked; earlier < round; earlier++) {
        if (!agrees(board, index, earlier, &cell_of(board, board->index, earlier)->signature))
            return false;
    }
    return agrees(board, index, round, &board->blamed->signature);
}

/* It looks at all the missing ranks, and not just the first, so that the misses overlap. */
static bool all_have_arrived(mu_board *board) {
    uint64_t round = board->rounds_done + 1;
    int first_missing = board->count;
    for (int index = board->count - 1; index >= board->arrived; index--) {
        if (index != board->index && !has_published(board, index, round))
            first_missing = index;
    }
    for (; board->arrived < first_missing; board->arrived++) {
        if (board->step == 0 && board->arrived != board->index &&
            !has_agreed_so_far(board, board->arrived))
            return false;
    }
    return first_missing == board->count;
}

static bool is_broadcast_in_cell(const mu_board *board) {
    const mu_op *op = board->op;
    return op->signature.kind == MU_BROADCAST && board->put_bytes <= MU_ROUND_INLINE &&
           op == board->blamed && op->ledger->size == board->count && !mu_op_on_device(op);
}

/* A root that runs ahead has filled its next cells already, and ours are next to be written. */
static void prefetch_cells(const mu_board *board) {
    uint64_t round = board->rounds_done + CELLS_AHEAD;
    __builtin_prefetch(cell_of(board, board->op->signature.root, round));
    mu_prefetch_for_write(cell_of(board, board->index, round));
}

bool mu_board_advance(mu_board *board) {
    bool in_cell = is_broadcast_in_cell(board);
    bool goes_ahead = in_cell && board->op->signature.root == board->index &&
                      board->rounds_unchecked < MOST_UNCHECKED;
    if (MU_UNLIKELY(board->stuck) || !(goes_ahead || all_have_arrived(board)))
        return false;
    if (board->steps > 1)
        mu_board_ring(board);
    board->algorithm->take(board);
    if (MU_UNLIKELY(board->stuck))
        return false;
    board->rounds_done++;
    board->rounds_unchecked = goes_ahead ? board->rounds_unchecked + 1 : 0;
    board->slot_turn += !in_cell; /* only a round that all have waited for frees a slot */
    board->arrived = 0;
    if (in_cell)
        prefetch_cells(board);
    if (++board->step == board->steps)
        board->op = NULL;
    else
        put_step(board);
    return true;
}

void mu_board_ring(mu_board *board) {
    if (!board->owes_ring)
        return;
    board->owes_ring = false;
    atomic_thread_fence(memory_order_seq_cst);
    for (int index = 0; index < board->count; index++) {
        if (index != board->index)
            mu_bell_ring_fenced(&mu_segment_head(board->segment, index)->bell);
    }
}
