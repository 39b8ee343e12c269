/* What the algorithms share: how a step cuts the blocks, and how a piece reaches the output. */
#ifndef MU_HOST_SHM_PIECES_H
#define MU_HOST_SHM_PIECES_H

#include "host/shm/coll.h"

extern const mu_algorithm mu_sliced_reduction;

static inline bool is_sliced(const mu_shm_coll *coll) {
    return coll->algorithm == &mu_sliced_reduction;
}

static inline size_t divide_up(size_t dividend, size_t divisor) {
    return (dividend + divisor - 1) / divisor;
}

static inline bool is_root(const mu_shm_coll *coll) {
    return coll->op->signature.root == coll->index;
}

static inline bool has_output(const mu_shm_coll *coll) {
    return !mu_kinds[coll->op->signature.kind].out.root_only || is_root(coll);
}

/* In bytes: the part of `block` that belongs to the step. */
static inline mu_block piece_of(const mu_shm_coll *coll, mu_block block, size_t step) {
    size_t before = MU_MIN(step * coll->chunk, block.count);
    return (mu_block){(block.start + before) * coll->element_size,
                      MU_MIN(coll->chunk, block.count - before) * coll->element_size};
}

/* The same, for a buffer that holds this block alone. */
static inline mu_block lone_piece_of(const mu_shm_coll *coll, mu_block block, size_t step) {
    return piece_of(coll, (mu_block){0, block.count}, step);
}

static inline void take_piece(const mu_shm_coll *coll, mu_block piece, const char *from) {
    if (piece.count > 0 && coll->op->out + piece.start != from)
        mu_copy_out(coll->op->out + piece.start, from, piece.count, coll->streams_output);
}

/* The rank `distance` places on, so that the ranks do not all read the same one at once. */
static inline int neighbour(const mu_shm_coll *coll, int distance) {
    int index = coll->index + distance;
    return index < coll->count ? index : index - coll->count;
}

static inline void reduce_sources(const mu_shm_coll *coll, int count, size_t bytes, void *out,
                                  void *copy, bool streaming) {
    mu_reduction reduction = {.sources = coll->sources,
                              .source_count = count,
                              .count = bytes / coll->element_size,
                              .out = out,
                              .copy = copy,
                              .streaming = streaming};
    mu_reducer_for(coll->op->signature.dtype, coll->op->signature.op)(&reduction);
}

static inline void do_nothing(mu_shm_coll *coll) {
    (void)coll;
}

#endif
