/* What each collective puts and takes in a round. Every step moves the same chunk of
 * every block, and reads an input chunk before it writes that output chunk, so all work in place.
 * Every reduction folds the ranks in order, so the algorithm does not change the bits. */
#include "host/mismatch.h"
#include "host/shm/pieces.h"

/* What a rank puts in one step: large enough to hide the wait, small enough to stay in cache. */
#define STEP_BYTES (256 * MU_KIB)
#define SMALLEST_CHUNK (2 * MU_KIB)
/* Up to this many bytes read by each rank, one wait beats the two of slicing. */
#define UNSLICED_READ_BYTES (16 * MU_KIB)
/* Below this, staging a block costs less than the round that ends a loan. */
#define SMALLEST_LENT (4 * MU_KIB)
enum { BROADCAST_STEPS = 4 };

static void put_piece(mu_shm_coll *coll, char *slot, const char *in, mu_block piece) {
    if (piece.count > 0)
        mu_copy_in(&coll->handover, slot, in + piece.start, piece.count);
}

static void keep_piece(const mu_shm_coll *coll, mu_block in, mu_block out) {
    if (in.count > 0)
        take_piece(coll, out, coll->op->in + in.start);
}

static size_t longest_block(const mu_shm_coll *coll) {
    size_t longest = 0;
    if (!coll->op->in_starts)
        return coll->op->signature.count;
    for (int index = 0; index < coll->count; index++)
        longest = MU_MAX(longest, mu_op_in_block(coll->op, index).count);
    return longest;
}

/* Plans for `regions` blocks of up to `longest` elements to pass through a slot side by side. */
static void plan_chunks(mu_shm_coll *coll, size_t longest, size_t regions, size_t step_bytes) {
    regions = MU_MAX(regions, 1);
    coll->chunk = coll->longest = longest;
    coll->steps = 1;
    if (longest * coll->element_size * regions > step_bytes) {
        size_t chunk_bytes = MU_MAX(step_bytes / regions, SMALLEST_CHUNK);
        chunk_bytes = MU_MIN(chunk_bytes, coll->segment->slot_bytes / regions);
        coll->chunk = chunk_bytes / MU_CACHE_LINE * MU_CACHE_LINE / coll->element_size;
        coll->steps = divide_up(longest, coll->chunk);
    }
    coll->put_bytes = coll->chunk * coll->element_size * regions;
}

/* What `writer` puts for `reader` alone. A slot has a region for each other rank. */
static char *region_of(const mu_shm_coll *coll, int writer, int reader, int back) {
    bool swapped = mu_shm_coll_is_swapped(coll, MU_FOR_INPUTS, back);
    int owner = swapped ? reader : writer;
    int other = swapped ? writer : reader;
    return mu_shm_coll_place(coll, owner, back) +
           (size_t)(other - (other > owner)) * coll->chunk * coll->element_size;
}

static void put_for_others(mu_shm_coll *coll, size_t step) {
    for (int distance = 1; distance < coll->count; distance++) {
        int index = neighbour(coll, distance);
        put_piece(coll, region_of(coll, coll->index, index, 0), coll->op->in,
                  piece_of(coll, mu_op_in_block(coll->op, index), step));
    }
}

static const char *put_for_me(const mu_shm_coll *coll, int writer, int back) {
    return region_of(coll, writer, coll->index, back);
}

/* Makes the sources `own` and what the others put for this rank. */
static void gather_regions(const mu_shm_coll *coll, mu_block own, int back) {
    for (int index = 0; index < coll->count; index++)
        coll->sources[index] =
            index == coll->index ? coll->op->in + own.start : put_for_me(coll, index, back);
}

/* ---- Signatures alone ---- */

static void plan_nothing(mu_shm_coll *coll) {
    plan_chunks(coll, 0, 1, STEP_BYTES);
}

/* ---- One block from each rank that has one: broadcast, the gathers, small reductions ---- */

static void plan_one_block(mu_shm_coll *coll) {
    plan_chunks(coll, longest_block(coll), 1, STEP_BYTES);
}

/* Only steps let the root's copy overlap the others'. */
static void plan_broadcast(mu_shm_coll *coll) {
    size_t count = coll->op->signature.count;
    size_t step_bytes = MU_MAX(count * coll->element_size / BROADCAST_STEPS, 16 * MU_KIB);
    plan_chunks(coll, count, 1, MU_MIN(step_bytes, STEP_BYTES));
}

static mu_block own_piece(const mu_shm_coll *coll) {
    return lone_piece_of(coll, mu_op_in_block(coll->op, coll->index), coll->step);
}

static void put_own_block(mu_shm_coll *coll) {
    const mu_kind_info *kind = &mu_kinds[coll->op->signature.kind];
    bool only_reader = kind->out.root_only && is_root(coll);
    if (coll->count > 1 && !only_reader && (!kind->in.root_only || is_root(coll)))
        put_piece(coll, mu_shm_coll_slot(coll, coll->index), coll->op->in, own_piece(coll));
}

static void take_broadcast(mu_shm_coll *coll) {
    if (!is_root(coll))
        take_piece(coll, own_piece(coll), mu_shm_coll_slot(coll, coll->op->signature.root));
}

static void take_gathered(mu_shm_coll *coll) {
    for (int distance = 0; distance < coll->count && has_output(coll); distance++) {
        int index = neighbour(coll, distance);
        mu_block piece = piece_of(coll, mu_op_out_block(coll->op, index), coll->step);
        if (distance == 0)
            keep_piece(coll, own_piece(coll), piece);
        else
            take_piece(coll, piece, mu_shm_coll_slot(coll, index));
    }
}

static void take_reduced_whole(mu_shm_coll *coll) {
    mu_block piece = own_piece(coll);
    if (piece.count == 0 || !has_output(coll))
        return;
    for (int index = 0; index < coll->count; index++)
        coll->sources[index] =
            index == coll->index ? coll->op->in + piece.start : mu_shm_coll_slot(coll, index);
    reduce_sources(coll, coll->count, piece.count, coll->op->out + piece.start, NULL,
                   coll->streams_output);
}

static void take_scanned(mu_shm_coll *coll) {
    mu_block piece = own_piece(coll);
    int count = coll->index + (coll->op->signature.kind == MU_SCAN);
    if (piece.count == 0 || count == 0)
        return;
    for (int index = 0; index < count; index++)
        coll->sources[index] = mu_shm_coll_slot(coll, index);
    coll->sources[coll->index] = coll->op->in + piece.start;
    reduce_sources(coll, count, piece.count, coll->op->out + piece.start, NULL,
                   coll->streams_output);
}

/* ---- A block for each rank: the scatters and all_to_all ---- */

static void plan_block_per_rank(mu_shm_coll *coll) {
    plan_chunks(coll, longest_block(coll), coll->count - 1, STEP_BYTES);
}

static void put_block_per_rank(mu_shm_coll *coll) {
    if (coll->op->signature.kind != MU_SCATTER || is_root(coll))
        put_for_others(coll, coll->step);
}

static void take_scattered(mu_shm_coll *coll) {
    mu_block block = mu_op_in_block(coll->op, coll->index);
    mu_block out = lone_piece_of(coll, block, coll->step);
    if (is_root(coll))
        keep_piece(coll, piece_of(coll, block, coll->step), out);
    else
        take_piece(coll, out, put_for_me(coll, coll->op->signature.root, 0));
}

static void take_reduced_block(mu_shm_coll *coll) {
    mu_block block = mu_op_in_block(coll->op, coll->index);
    mu_block own = piece_of(coll, block, coll->step);
    if (own.count == 0)
        return;
    gather_regions(coll, own, 0);
    reduce_sources(coll, coll->count, own.count,
                   coll->op->out + lone_piece_of(coll, block, coll->step).start, NULL,
                   coll->streams_output);
}

static void take_from_each(const mu_shm_coll *coll, size_t step) {
    for (int distance = 0; distance < coll->count; distance++) {
        int index = neighbour(coll, distance);
        mu_block piece = piece_of(coll, mu_op_out_block(coll->op, index), step);
        if (distance == 0)
            keep_piece(coll, piece_of(coll, mu_op_in_block(coll->op, index), step), piece);
        else
            take_piece(coll, piece, put_for_me(coll, index, 0));
    }
}

static void take_exchanged(mu_shm_coll *coll) {
    take_from_each(coll, coll->step);
}

/* ---- all_to_all_v: a first step compares the counts and finds the longest block ---- */

static void plan_counts(mu_shm_coll *coll) {
    coll->longest = 0;
    coll->steps = 1;
    coll->put_bytes = (coll->count + 1) * sizeof(size_t);
}

static void put_counts_or_blocks(mu_shm_coll *coll) {
    size_t *counts = (size_t *)(void *)mu_shm_coll_slot(coll, coll->index);
    if (coll->step > 0) {
        put_for_others(coll, coll->step - 1);
        return;
    }
    for (int index = 0; index < coll->count; index++)
        counts[index] = mu_op_in_block(coll->op, index).count;
    counts[coll->count] = longest_block(coll);
}

static void take_counts_or_blocks(mu_shm_coll *coll) {
    size_t longest = 0;
    if (coll->step > 0) {
        take_from_each(coll, coll->step - 1);
        return;
    }
    for (int index = 0; index < coll->count; index++) {
        const size_t *counts = (const size_t *)(void *)mu_shm_coll_slot(coll, index);
        mu_signature sent = coll->op->signature;
        mu_signature expected = sent;
        sent.count = counts[coll->index];
        expected.count = mu_op_out_block(coll->op, index).count;
        if (sent.count != expected.count) {
            coll->stuck = true;
            mu_fail_pair_mismatch(coll->blamed, coll->segment->ranks[index], &sent, &expected);
            return;
        }
        longest = MU_MAX(longest, counts[coll->count]);
        coll->starts[index] = 0;
        for (int before = 0; before < coll->index; before++)
            coll->starts[index] += counts[before];
    }
    if (!mu_op_on_device(coll->op)) {
        plan_chunks(coll, longest, coll->count - 1, STEP_BYTES);
        coll->steps++;
        coll->first_step = 1;
        mu_shm_coll_consider_lending(coll);
    }
}

/* ---- Large reductions: each rank reduces one slice, and the results are gathered ----
 * A step puts the next chunks for the others and, in the region after them, the reduction of the
 * last step's. So a chunk costs one wait, not two. Inputs that are lent need not be put. */

static mu_block slice_piece(const mu_shm_coll *coll, int index, size_t step) {
    size_t count = coll->op->signature.count;
    size_t start = MU_MIN((step * coll->count + index) * coll->chunk, count);
    return (mu_block){start * coll->element_size,
                      MU_MIN(coll->chunk, count - start) * coll->element_size};
}

static char *result_of(const mu_shm_coll *coll, int index) {
    size_t regions_before = coll->way == MU_IN_PLACE ? 0 : coll->count - 1;
    return mu_shm_coll_slot_for(coll, MU_FOR_RESULTS, index) +
           regions_before * coll->chunk * coll->element_size;
}

static void plan_sliced(mu_shm_coll *coll) {
    size_t slice = divide_up(coll->op->signature.count, coll->count);
    plan_chunks(coll, mu_round_up(slice, MU_CACHE_LINE), coll->way == MU_IN_PLACE ? 1 : coll->count,
                coll->way == MU_IN_PLACE ? STEP_BYTES / coll->count : STEP_BYTES);
    coll->steps++;
}

static void reduce_own_slice(mu_shm_coll *coll, mu_block own, char *result) {
    char *out = has_output(coll) ? coll->op->out + own.start : NULL;
    bool streams = mu_handover_streams(&coll->handover) && own.count >= MU_SMALLEST_STREAMED;
    for (int index = 0; index < coll->count && coll->way == MU_IN_PLACE; index++)
        coll->sources[index] = coll->lent[index] + own.start;
    if (coll->way != MU_IN_PLACE)
        gather_regions(coll, own, 1);
    if (streams || !out)
        reduce_sources(coll, coll->count, own.count, result, out, streams);
    else
        reduce_sources(coll, coll->count, own.count, out, result, coll->streams_output);
}

static void put_sliced(mu_shm_coll *coll) {
    mu_block own =
        coll->step > 0 ? slice_piece(coll, coll->index, coll->step - 1) : (mu_block){0, 0};
    if (own.count > 0)
        reduce_own_slice(coll, own, result_of(coll, coll->index));
    if (coll->way == MU_IN_PLACE) {
        coll->stuck |= !mu_views_read_is_good(coll->views);
        return;
    }
    for (int distance = 1; distance < coll->count; distance++) {
        int index = neighbour(coll, distance);
        put_piece(coll, region_of(coll, coll->index, index, 0), coll->op->in,
                  slice_piece(coll, index, coll->step));
    }
}

static void take_sliced(mu_shm_coll *coll) {
    if (coll->step == 0 || !has_output(coll))
        return;
    for (int distance = 1; distance < coll->count; distance++) {
        int index = neighbour(coll, distance);
        take_piece(coll, slice_piece(coll, index, coll->step - 1), result_of(coll, index));
    }
}

static const mu_algorithm signatures = {plan_nothing, do_nothing, do_nothing, SIZE_MAX};
const mu_algorithm mu_sliced_reduction = {plan_sliced, put_sliced, take_sliced, 0};
static const mu_algorithm counted = {plan_counts, put_counts_or_blocks, take_counts_or_blocks,
                                     SMALLEST_LENT};
static const mu_algorithm by_kind[MU_KIND_COUNT] = {
    [MU_BROADCAST] = {plan_broadcast, put_own_block, take_broadcast, SMALLEST_LENT},
    [MU_ALL_REDUCE] = {plan_one_block, put_own_block, take_reduced_whole, SIZE_MAX},
    [MU_REDUCE] = {plan_one_block, put_own_block, take_reduced_whole, SIZE_MAX},
    [MU_SCAN] = {plan_one_block, put_own_block, take_scanned, SMALLEST_LENT},
    [MU_EXCLUSIVE_SCAN] = {plan_one_block, put_own_block, take_scanned, SMALLEST_LENT},
    [MU_ALL_GATHER] = {plan_one_block, put_own_block, take_gathered, SMALLEST_LENT},
    [MU_GATHER] = {plan_one_block, put_own_block, take_gathered, SMALLEST_LENT},
    [MU_REDUCE_SCATTER] = {plan_block_per_rank, put_block_per_rank, take_reduced_block,
                           SMALLEST_LENT},
    [MU_SCATTER] = {plan_block_per_rank, put_block_per_rank, take_scattered, SMALLEST_LENT},
    [MU_ALL_TO_ALL] = {plan_block_per_rank, put_block_per_rank, take_exchanged, SMALLEST_LENT},
};

const mu_algorithm *mu_algorithm_for(const mu_shm_coll *coll, const mu_op *op) {
    const mu_signature *signature = &op->signature;
    if (mu_shm_coll_is_signature_only(op))
        return &signatures;
    if (signature->kind == MU_ALL_TO_ALL && (signature->flags & MU_UNEVEN))
        return &counted;
    if ((signature->kind == MU_ALL_REDUCE || signature->kind == MU_REDUCE) &&
        signature->count * coll->element_size * (coll->count - 1) > UNSLICED_READ_BYTES)
        return &mu_sliced_reduction;
    return &by_kind[signature->kind];
}
