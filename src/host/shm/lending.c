/* Collectives that read the ranks' inputs in place, in their heaps.
 *
 * The first round of a large collective says in each cell where the rank's input lies. A rank that
 * lends its input stages nothing. If all whose input is needed lend it, the data is read in place,
 * and a last round tells the owners that it is theirs again. If only some do, all start over and
 * stage. So plain buffers pay nothing, and a mix pays one round. */
#include "host/shm/pieces.h"

/* What a rank reads between two rounds. That bounds how long it holds the ledger's lock. */
#define READ_PER_STEP MU_MIB
#define SMALLEST_OVERWRITTEN (4 * MU_MIB)
#define NOT_NEEDED (MU_NOT_IN_HEAP - 1)

/* ---- Choosing the way ---- */

/* Whether writing the output leaves alone all that the others read. */
static bool is_safe_to_lend(const mu_shm_coll *coll) {
    const mu_op *op = coll->op;
    const mu_kind_info *kind = &mu_kinds[op->signature.kind];
    if (op->in != op->out || op->signature.kind == MU_BROADCAST || is_sliced(coll))
        return true;
    return kind->in.shape != kind->out.shape && coll->index == 0; /* its own block is the first */
}

/* It would write the lines that the peers have just read, and have to fetch each one back. */
static bool is_quicker_staged(const mu_shm_coll *coll) {
    const mu_op *op = coll->op;
    return is_sliced(coll) && op->in == op->out && mu_op_in_bytes(op) < SMALLEST_OVERWRITTEN &&
           coll->views->ledger->settings.read_in_place == MU_READ_IN_PLACE_AUTO;
}

static uint64_t own_offer(mu_shm_coll *coll) {
    const mu_op *op = coll->op;
    if (!op->in || (op->signature.kind == MU_GATHER && is_root(coll)))
        return NOT_NEEDED;
    if (is_quicker_staged(coll))
        return MU_NOT_IN_HEAP;
    uint64_t offset = mu_views_offer(coll->views, op->in, mu_op_in_bytes(op));
    bool lends =
        offset != MU_NOT_IN_HEAP && mu_views_all_have_ours(coll->views) && is_safe_to_lend(coll);
    return lends ? offset : MU_NOT_IN_HEAP;
}

bool mu_lending_offer(mu_shm_coll *coll) {
    uint64_t offer = own_offer(coll);
    mu_views_look(coll->views);
    memcpy(mu_shm_coll_cell(coll, coll->index, coll->rounds_done + 1)->payload, &offer,
           sizeof offer);
    return offer < NOT_NEEDED;
}

static uint64_t offer_of(const mu_shm_coll *coll, int index) {
    uint64_t offer = 0;
    memcpy(&offer, mu_shm_coll_cell(coll, index, coll->rounds_done + 1)->payload, sizeof offer);
    return offer;
}

/* In elements: the part of that rank's input which this one reads. */
static mu_block wanted_from(const mu_shm_coll *coll, int index) {
    const mu_op *op = coll->op;
    if (op->signature.kind == MU_ALL_TO_ALL && op->in_starts)
        return (mu_block){coll->starts[index], mu_op_out_block(op, index).count};
    if (mu_kinds[op->signature.kind].in.shape == MU_BLOCK_PER_RANK)
        return mu_op_in_block(op, coll->index);
    return (mu_block){0, mu_op_in_block(op, index).count};
}

static void find_inputs(mu_shm_coll *coll) {
    for (int index = 0; index < coll->count; index++) {
        mu_block block = wanted_from(coll, index);
        size_t start = block.start * coll->element_size;
        uint64_t offer = offer_of(coll, index);
        if (index == coll->index)
            coll->lent[index] = coll->op->in ? coll->op->in + start : NULL;
        else if (offer != NOT_NEEDED)
            coll->lent[index] =
                mu_views_find(coll->views, index, offer + start, block.count * coll->element_size);
    }
}

/* ---- Reading ---- */

static const char *lent_piece(const mu_shm_coll *coll, int index) {
    return coll->lent[index] + (coll->step - coll->first_step) * coll->chunk * coll->element_size;
}

static void reduce_lent(mu_shm_coll *coll) {
    mu_kind kind = coll->op->signature.kind;
    mu_block piece = lone_piece_of(coll, mu_op_in_block(coll->op, coll->index), coll->step);
    int count = mu_kind_scans(kind) ? coll->index + (kind == MU_SCAN) : coll->count;
    if (piece.count == 0 || count == 0)
        return;
    for (int index = 0; index < count; index++)
        coll->sources[index] = lent_piece(coll, index);
    reduce_sources(coll, count, piece.count, coll->op->out + piece.start, NULL,
                   coll->streams_output);
}

static void copy_lent(mu_shm_coll *coll) {
    const mu_op *op = coll->op;
    size_t step = coll->step - coll->first_step;
    if (mu_kinds[op->signature.kind].out.shape == MU_ONE_BLOCK) {
        mu_block piece = lone_piece_of(coll, mu_op_in_block(op, coll->index), step);
        if (piece.count > 0)
            take_piece(coll, piece, lent_piece(coll, op->signature.root));
        return;
    }
    for (int distance = 0; distance < coll->count && has_output(coll); distance++) {
        int index = neighbour(coll, distance);
        mu_block piece = piece_of(coll, mu_op_out_block(op, index), step);
        if (piece.count > 0)
            take_piece(coll, piece, lent_piece(coll, index));
    }
}

static void take_lent(mu_shm_coll *coll) {
    if (coll->step + 1 == coll->steps)
        return;
    if (mu_kinds[coll->op->signature.kind].reduces)
        reduce_lent(coll);
    else
        copy_lent(coll);
    coll->stuck |= !mu_views_read_is_good(coll->views);
}

static void plan_lent(mu_shm_coll *coll) {
    const mu_kind_info *kind = &mu_kinds[coll->op->signature.kind];
    size_t sources = kind->in.root_only ? 1 : coll->count;
    size_t chunk_bytes = MU_MAX(READ_PER_STEP / sources / MU_SEGMENT_PAGE, 1) * MU_SEGMENT_PAGE;
    coll->chunk = chunk_bytes / coll->element_size;
    coll->steps = coll->first_step + divide_up(coll->longest, coll->chunk) + 1;
}

static const mu_algorithm in_place = {plan_lent, do_nothing, take_lent, 0};

bool mu_lending_decide(mu_shm_coll *coll) {
    bool any_lends = false;
    bool any_stages = false;
    for (int index = 0; index < coll->count; index++) {
        any_lends |= offer_of(coll, index) < NOT_NEEDED;
        any_stages |= offer_of(coll, index) == MU_NOT_IN_HEAP;
    }
    coll->way = any_lends && !any_stages ? MU_IN_PLACE : MU_STAGED;
    if (coll->way == MU_STAGED)
        return any_lends;
    find_inputs(coll);
    coll->views->reads++;
    coll->algorithm = is_sliced(coll) ? coll->algorithm : &in_place;
    coll->algorithm->plan(coll);
    return false;
}
