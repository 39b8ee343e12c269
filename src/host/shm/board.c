#include "host/shm/board.h"

#include "base/error.h"

#include <stdlib.h>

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
    /* A peer is at most this far behind our `rounds_done`, and we are at most as far ahead. */
    if (board->rounds_published - board->rounds_done >= MU_ROUND_CELLS / 2)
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
            !mu_signatures_equal(&cell_of(board, board->arrived, round)->signature,
                                 &board->blamed->signature)) {
            board->stuck = true;
            mu_health_report_mismatch(board->health, board->blamed);
            return false;
        }
    }
    return first_missing == board->count;
}

bool mu_board_advance(mu_board *board) {
    if (MU_UNLIKELY(board->stuck) || !all_have_arrived(board))
        return false;
    if (board->steps > 1)
        mu_board_ring(board);
    board->algorithm->take(board);
    if (MU_UNLIKELY(board->stuck))
        return false;
    board->rounds_done++;
    board->arrived = 0;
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
