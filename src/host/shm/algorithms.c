/* What each collective puts and takes in a round of the board. Every step moves the same chunk of
 * every block, and reads an input chunk before it writes that output chunk, so all work in place.
 * Every reduction folds the ranks in order, so the algorithm does not change the bits. */
#include "host/mismatch.h"
#include "host/shm/board.h"

/* What a rank puts in one step: large enough to hide the wait, small enough to stay in cache. */
#define STEP_BYTES (256 * MU_KIB)
#define SMALLEST_CHUNK (2 * MU_KIB)
/* Up to this many bytes read by each rank, one wait beats the two of slicing. */
#define UNSLICED_READ_BYTES (16 * MU_KIB)
enum { BROADCAST_STEPS = 4 };

static size_t divide_up(size_t dividend, size_t divisor) {
    return (dividend + divisor - 1) / divisor;
}

static bool is_root(const mu_board *board) {
    return board->op->signature.root == board->index;
}

static bool has_output(const mu_board *board) {
    return !mu_kinds[board->op->signature.kind].out.root_only || is_root(board);
}

/* In bytes: the part of `block` that belongs to the step. */
static mu_block piece_of(const mu_board *board, mu_block block, size_t step) {
    size_t before = MU_MIN(step * board->chunk, block.count);
    return (mu_block){(block.start + before) * board->element_size,
                      MU_MIN(board->chunk, block.count - before) * board->element_size};
}

/* The same, for a buffer that holds this block alone. */
static mu_block lone_piece_of(const mu_board *board, mu_block block, size_t step) {
    return piece_of(board, (mu_block){0, block.count}, step);
}

static void put_piece(mu_board *board, char *slot, const char *in, mu_block piece) {
    if (piece.count > 0)
        mu_copy_in(&board->handover, slot, in + piece.start, piece.count);
}

static void take_piece(const mu_board *board, mu_block piece, const char *from) {
    if (piece.count > 0 && board->op->out + piece.start != from)
        mu_copy_out(board->op->out + piece.start, from, piece.count, board->out_bytes);
}

static void keep_piece(const mu_board *board, mu_block in, mu_block out) {
    if (in.count > 0)
        take_piece(board, out, board->op->in + in.start);
}

static size_t longest_block(const mu_board *board) {
    size_t longest = 0;
    if (!board->op->in_starts)
        return board->op->signature.count;
    for (int index = 0; index < board->count; index++)
        longest = MU_MAX(longest, mu_op_in_block(board->op, index).count);
    return longest;
}

/* Plans for `regions` blocks of up to `longest` elements to pass through a slot side by side. */
static void plan_chunks(mu_board *board, size_t longest, size_t regions, size_t step_bytes) {
    regions = MU_MAX(regions, 1);
    board->chunk = longest;
    board->steps = 1;
    if (longest * board->element_size * regions > step_bytes) {
        size_t chunk_bytes = MU_MAX(step_bytes / regions, SMALLEST_CHUNK);
        chunk_bytes = MU_MIN(chunk_bytes, board->segment->slot_bytes / regions);
        board->chunk = chunk_bytes / MU_CACHE_LINE * MU_CACHE_LINE / board->element_size;
        board->steps = divide_up(longest, board->chunk);
    }
    board->put_bytes = board->chunk * board->element_size * regions;
}

/* In a slot with a region for each other rank: where `writer` puts what is for `reader`. */
static size_t region_of(const mu_board *board, int writer, int reader) {
    return (size_t)(reader - (reader > writer)) * board->chunk * board->element_size;
}

static void put_for_others(mu_board *board, char *slot, size_t step) {
    for (int index = 0; index < board->count; index++) {
        if (index != board->index)
            put_piece(board, slot + region_of(board, board->index, index), board->op->in,
                      piece_of(board, mu_op_in_block(board->op, index), step));
    }
}

static const char *put_for_me(const mu_board *board, int writer, int back) {
    return mu_board_slot(board, writer, back) + region_of(board, writer, board->index);
}

/* The rank `distance` places on, so that the ranks do not all read the same one at once. */
static int neighbour(const mu_board *board, int distance) {
    int index = board->index + distance;
    return index < board->count ? index : index - board->count;
}

static bool streams_output(const mu_board *board) {
    return board->out_bytes >= MU_STREAMING_BYTES;
}

static void reduce_sources(const mu_board *board, size_t bytes, void *out, void *copy,
                           bool streaming) {
    mu_reduction reduction = {.sources = board->sources,
                              .source_count = board->count,
                              .count = bytes / board->element_size,
                              .out = out,
                              .copy = copy,
                              .streaming = streaming};
    mu_reducer_for(board->op->signature.dtype, board->op->signature.op)(&reduction);
}

/* Makes the sources `own` and what the others put for this rank. */
static void gather_regions(const mu_board *board, mu_block own, int back) {
    for (int index = 0; index < board->count; index++)
        board->sources[index] =
            index == board->index ? board->op->in + own.start : put_for_me(board, index, back);
}

/* ---- Signatures alone ---- */

static void plan_nothing(mu_board *board) {
    plan_chunks(board, 0, 1, STEP_BYTES);
}

static void put_nothing(mu_board *board, char *slot) {
    (void)board, (void)slot;
}

static void take_nothing(mu_board *board) {
    (void)board;
}

/* ---- One block from each rank that has one: broadcast, the gathers, small reductions ---- */

static void plan_one_block(mu_board *board) {
    plan_chunks(board, longest_block(board), 1, STEP_BYTES);
}

/* Only steps let the root's copy overlap the others'. */
static void plan_broadcast(mu_board *board) {
    size_t count = board->op->signature.count;
    size_t step_bytes = MU_MAX(count * board->element_size / BROADCAST_STEPS, 16 * MU_KIB);
    plan_chunks(board, count, 1, MU_MIN(step_bytes, STEP_BYTES));
}

static mu_block own_piece(const mu_board *board) {
    return lone_piece_of(board, mu_op_in_block(board->op, board->index), board->step);
}

static void put_own_block(mu_board *board, char *slot) {
    const mu_kind_info *kind = &mu_kinds[board->op->signature.kind];
    bool only_reader = kind->out.root_only && is_root(board);
    if (board->count > 1 && !only_reader && (!kind->in.root_only || is_root(board)))
        put_piece(board, slot, board->op->in, own_piece(board));
}

static void take_broadcast(mu_board *board) {
    if (!is_root(board))
        take_piece(board, own_piece(board), mu_board_slot(board, board->op->signature.root, 0));
}

static void take_gathered(mu_board *board) {
    for (int distance = 0; distance < board->count && has_output(board); distance++) {
        int index = neighbour(board, distance);
        mu_block piece = piece_of(board, mu_op_out_block(board->op, index), board->step);
        if (distance == 0)
            keep_piece(board, own_piece(board), piece);
        else
            take_piece(board, piece, mu_board_slot(board, index, 0));
    }
}

static void take_reduced_whole(mu_board *board) {
    mu_block piece = own_piece(board);
    if (piece.count == 0 || !has_output(board))
        return;
    for (int index = 0; index < board->count; index++)
        board->sources[index] =
            index == board->index ? board->op->in + piece.start : mu_board_slot(board, index, 0);
    reduce_sources(board, piece.count, board->op->out + piece.start, NULL, streams_output(board));
}

/* ---- A block for each rank: the scatters and all_to_all ---- */

static void plan_block_per_rank(mu_board *board) {
    plan_chunks(board, longest_block(board), board->count - 1, STEP_BYTES);
}

static void put_block_per_rank(mu_board *board, char *slot) {
    if (board->op->signature.kind != MU_SCATTER || is_root(board))
        put_for_others(board, slot, board->step);
}

static void take_scattered(mu_board *board) {
    mu_block block = mu_op_in_block(board->op, board->index);
    mu_block out = lone_piece_of(board, block, board->step);
    if (is_root(board))
        keep_piece(board, piece_of(board, block, board->step), out);
    else
        take_piece(board, out, put_for_me(board, board->op->signature.root, 0));
}

static void take_reduced_block(mu_board *board) {
    mu_block block = mu_op_in_block(board->op, board->index);
    mu_block own = piece_of(board, block, board->step);
    if (own.count == 0)
        return;
    gather_regions(board, own, 0);
    reduce_sources(board, own.count,
                   board->op->out + lone_piece_of(board, block, board->step).start, NULL,
                   streams_output(board));
}

static void take_from_each(const mu_board *board, size_t step) {
    for (int distance = 0; distance < board->count; distance++) {
        int index = neighbour(board, distance);
        mu_block piece = piece_of(board, mu_op_out_block(board->op, index), step);
        if (distance == 0)
            keep_piece(board, piece_of(board, mu_op_in_block(board->op, index), step), piece);
        else
            take_piece(board, piece, put_for_me(board, index, 0));
    }
}

static void take_exchanged(mu_board *board) {
    take_from_each(board, board->step);
}

/* ---- all_to_all_v: a first step compares the counts and finds the longest block ---- */

static void plan_counts(mu_board *board) {
    board->steps = 1;
    board->put_bytes = (board->count + 1) * sizeof(size_t);
}

static void put_counts_or_blocks(mu_board *board, char *slot) {
    size_t *counts = (size_t *)(void *)slot;
    if (board->step > 0) {
        put_for_others(board, slot, board->step - 1);
        return;
    }
    for (int index = 0; index < board->count; index++)
        counts[index] = mu_op_in_block(board->op, index).count;
    counts[board->count] = longest_block(board);
}

static void take_counts_or_blocks(mu_board *board) {
    size_t longest = 0;
    if (board->step > 0) {
        take_from_each(board, board->step - 1);
        return;
    }
    for (int index = 0; index < board->count; index++) {
        const size_t *counts = (const size_t *)(void *)mu_board_slot(board, index, 0);
        mu_signature sent = board->op->signature;
        mu_signature expected = sent;
        sent.count = counts[board->index];
        expected.count = mu_op_out_block(board->op, index).count;
        if (sent.count != expected.count) {
            board->stuck = true;
            mu_fail_pair_mismatch(board->blamed, board->segment->ranks[index], &sent, &expected);
            return;
        }
        longest = MU_MAX(longest, counts[board->count]);
    }
    if (!mu_op_on_device(board->op)) {
        plan_chunks(board, longest, board->count - 1, STEP_BYTES);
        board->steps++;
    }
}

/* ---- Large reductions: each rank reduces one slice, and the results are gathered ----
 * A step puts the next chunks for the others and, in the region after them, the reduction of the
 * last step's. So a chunk costs one wait, not two. */

static mu_block slice_piece(const mu_board *board, int index, size_t step) {
    size_t count = board->op->signature.count;
    size_t start = MU_MIN((step * board->count + index) * board->chunk, count);
    return (mu_block){start * board->element_size,
                      MU_MIN(board->chunk, count - start) * board->element_size};
}

static size_t result_region(const mu_board *board) {
    return (board->count - 1) * board->chunk * board->element_size;
}

static void plan_sliced(mu_board *board) {
    size_t slice = divide_up(board->op->signature.count, board->count);
    plan_chunks(board, mu_round_up(slice, MU_CACHE_LINE), board->count, STEP_BYTES);
    board->steps++;
}

static void reduce_own_slice(mu_board *board, mu_block own, char *result) {
    char *out = has_output(board) ? board->op->out + own.start : NULL;
    bool streams = mu_handover_streams(&board->handover) && own.count >= MU_SMALLEST_STREAMED;
    gather_regions(board, own, 1);
    if (streams || !out)
        reduce_sources(board, own.count, result, out, streams);
    else
        reduce_sources(board, own.count, out, result, streams_output(board));
}

static void put_sliced(mu_board *board, char *slot) {
    mu_block own =
        board->step > 0 ? slice_piece(board, board->index, board->step - 1) : (mu_block){0, 0};
    if (own.count > 0)
        reduce_own_slice(board, own, slot + result_region(board));
    for (int index = 0; index < board->count; index++) {
        if (index != board->index)
            put_piece(board, slot + region_of(board, board->index, index), board->op->in,
                      slice_piece(board, index, board->step));
    }
}

static void take_sliced(mu_board *board) {
    if (board->step == 0 || !has_output(board))
        return;
    for (int distance = 1; distance < board->count; distance++) {
        int index = neighbour(board, distance);
        take_piece(board, slice_piece(board, index, board->step - 1),
                   mu_board_slot(board, index, 0) + result_region(board));
    }
}

static const mu_algorithm signatures = {plan_nothing, put_nothing, take_nothing};
static const mu_algorithm sliced = {plan_sliced, put_sliced, take_sliced};
static const mu_algorithm counted = {plan_counts, put_counts_or_blocks, take_counts_or_blocks};
static const mu_algorithm by_kind[MU_KIND_COUNT] = {
    [MU_BROADCAST] = {plan_broadcast, put_own_block, take_broadcast},
    [MU_ALL_REDUCE] = {plan_one_block, put_own_block, take_reduced_whole},
    [MU_REDUCE] = {plan_one_block, put_own_block, take_reduced_whole},
    [MU_ALL_GATHER] = {plan_one_block, put_own_block, take_gathered},
    [MU_GATHER] = {plan_one_block, put_own_block, take_gathered},
    [MU_REDUCE_SCATTER] = {plan_block_per_rank, put_block_per_rank, take_reduced_block},
    [MU_SCATTER] = {plan_block_per_rank, put_block_per_rank, take_scattered},
    [MU_ALL_TO_ALL] = {plan_block_per_rank, put_block_per_rank, take_exchanged},
};

const mu_algorithm *mu_algorithm_for(const mu_board *board, const mu_op *op) {
    const mu_signature *signature = &op->signature;
    if (mu_board_is_signature_only(op))
        return &signatures;
    if (signature->kind == MU_ALL_TO_ALL && (signature->flags & MU_UNEVEN))
        return &counted;
    if ((signature->kind == MU_ALL_REDUCE || signature->kind == MU_REDUCE) &&
        signature->count * board->element_size * (board->count - 1) > UNSLICED_READ_BYTES)
        return &sliced;
    return &by_kind[signature->kind];
}
