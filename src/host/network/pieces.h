/* What the stages share: how the data is cut, and who handles which piece. */
#ifndef MU_HOST_NETWORK_PIECES_H
#define MU_HOST_NETWORK_PIECES_H

#include "host/network/run.h"
#include "host/reduce/reduce.h"

/* collect.c */
void mu_collect_lay_out(mu_run *run, mu_arena *arena);
void mu_collect_at_relays(mu_run *run);
void mu_collect_at_owners(mu_run *run);
void mu_collect_fold(mu_run *run);

/* scan.c, in place of the functions of stages.c */
void mu_scan_plan(mu_run *run);
void mu_scan_lay_out(mu_run *run, mu_arena *arena);
bool mu_scan_step(mu_run *run);

/* ---- Pieces ---- */

static inline bool is_sliced(const mu_op *op) {
    const mu_kind_info *kind = &mu_kinds[op->signature.kind];
    return kind->in.shape == MU_ONE_BLOCK && kind->out.shape == MU_ONE_BLOCK;
}

static inline size_t divide_up(size_t dividend, size_t divisor) {
    return (dividend + divisor - 1) / divisor;
}

/* In bytes: the round's chunk of `block`. */
static inline mu_block chunk_of(const mu_run *run, mu_block block) {
    size_t size = mu_op_element_size(run->op);
    size_t before = MU_MIN(run->stages.round * run->stages.chunk, block.count);
    return (mu_block){(block.start + before) * size,
                      MU_MIN(run->stages.chunk, block.count - before) * size};
}

static inline mu_block block_of(const mu_run *run, int owner) {
    size_t count = run->op->signature.count;
    if (!is_sliced(run->op))
        return mu_op_in_block(run->op, owner);
    size_t slice = mu_round_up(divide_up(count, run->placement->size), MU_CACHE_LINE);
    size_t start = MU_MIN(owner * slice, count);
    return (mu_block){start, MU_MIN(slice, count - start)};
}

static inline mu_block piece_of(const mu_run *run, int owner) {
    return chunk_of(run, block_of(run, owner));
}

/* The same, for a buffer that holds this rank's block alone. */
static inline mu_block lone_piece(const mu_run *run) {
    return chunk_of(run, (mu_block){0, block_of(run, run->placement->rank).count});
}

static inline void send_piece(mu_run *run, int peer, const char *buffer, mu_block piece) {
    if (piece.count > 0)
        mu_run_send(run, peer, buffer + piece.start, piece.count);
}

static inline void recv_piece(mu_run *run, int peer, char *buffer, mu_block piece) {
    if (piece.count > 0)
        mu_run_recv(run, peer, buffer + piece.start, piece.count);
}

static inline void keep_piece(const mu_run *run, mu_block in, mu_block out) {
    if (in.count > 0 && run->op->in + in.start != run->op->out + out.start)
        memcpy(run->op->out + out.start, run->op->in + in.start, in.count);
}

/* ---- Ranks ---- */

static inline int relay_of(const mu_run *run, int owner) {
    return mu_placement_relay(run->placement, run->placement->machine, owner);
}

static inline bool relays(const mu_run *run, int owner) {
    return relay_of(run, owner) == run->placement->rank;
}

/* Each rank starts with its own neighbour, so that they do not all send to the same one first. */
static inline int rank_on(const mu_run *run, int distance) {
    return (int)(((int64_t)run->placement->rank + distance) % run->placement->size);
}

static inline int machine_on(const mu_run *run, int distance) {
    return (int)(((int64_t)run->placement->machine + distance) % run->placement->machines);
}

static inline bool is_root(const mu_run *run, int rank) {
    return run->op->signature.root == rank;
}

static inline size_t partial_size(const mu_run *run) {
    return mu_partial_size(run->op->signature.dtype, run->op->signature.op);
}

#endif
