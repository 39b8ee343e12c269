/* Small collectives as one reduction, which the opening carries in its O(log n) steps. One that
 * only moves data is the bitwise OR of images in which each rank has filled in its own blocks. */
#include "base/hash.h"
#include "host/network/run.h"
#include "host/reduce/reduce.h"

/* Each step carries everything, which pays while latency is the larger cost. That lasts longer with
 * more ranks, since the stages send a message to each. */
#define CARRIED_BYTES (32 * MU_KIB)
#define CARRIED_FOR_EACH_RANK ((size_t)512)
#define MOST_AT_A_LEADER (8 * MU_MIB)
/* Two ranks send as much in one exchange as they would in the stages. */
#define CARRIED_BY_A_PAIR (256 * MU_KIB)

static bool is_pairwise(const mu_op *op) {
    return op->signature.kind == MU_ALL_TO_ALL && (op->signature.flags & MU_UNEVEN);
}

static size_t most_carried(const mu_run *run) {
    const mu_placement *placement = run->placement;
    if (placement->size == 2 && run->op->signature.kind == MU_ALL_REDUCE)
        return CARRIED_BY_A_PAIR;
    return MU_MIN(MU_MAX(CARRIED_BYTES, CARRIED_FOR_EACH_RANK * placement->size),
                  MOST_AT_A_LEADER / (placement->crowd + 4));
}

/* Elements in all the blocks of a rank's larger side. */
static size_t whole_count(const mu_run *run) {
    const mu_signature *signature = &run->op->signature;
    const mu_kind_info *kind = &mu_kinds[signature->kind];
    bool per_rank = kind->in.shape == MU_BLOCK_PER_RANK || kind->out.shape == MU_BLOCK_PER_RANK;
    return signature->count * (per_rank && !run->op->in_starts ? run->placement->size : 1);
}

bool mu_cargo_choose(mu_run *run) {
    const mu_op *op = run->op;
    const mu_signature *signature = &op->signature;
    const mu_kind_info *kind = &mu_kinds[signature->kind];
    mu_cargo *cargo = &run->cargo;
    size_t rows = signature->kind == MU_ALL_TO_ALL ? run->placement->size : 1;
    *cargo = (mu_cargo){.dtype = MUSTER_U8, .op = MUSTER_BOR};
    if (is_pairwise(op)) {
        *cargo = (mu_cargo){.count = 1, .dtype = MUSTER_U64, .op = MUSTER_SUM};
        return mu_op_on_device(op);
    }
    if (mu_op_on_device(op) || kind->out.shape == MU_NO_BLOCK)
        return true;
    size_t size =
        kind->reduces ? mu_partial_size(signature->dtype, signature->op) : mu_op_element_size(op);
    if (whole_count(run) > most_carried(run) / size / rows)
        return false;
    if (kind->reduces)
        *cargo =
            (mu_cargo){.count = whole_count(run), .dtype = signature->dtype, .op = signature->op};
    else
        cargo->count = whole_count(run) * size * rows;
    return true;
}

void mu_cargo_lay_out(mu_run *run, mu_carver *carver) {
    mu_cargo *cargo = &run->cargo;
    size_t members = mu_run_count_members(run);
    size_t bytes = cargo->count * mu_dtypes[cargo->dtype].size;
    size_t partial_bytes = cargo->count * mu_partial_size(cargo->dtype, cargo->op);
    cargo->image = mu_carve(carver, bytes);
    cargo->spare = mu_carve(carver, bytes);
    cargo->ours = mu_carve(carver, partial_bytes);
    cargo->theirs = mu_carve(carver, partial_bytes);
    cargo->from_members = mu_carve(carver, (members - 1) * bytes);
    cargo->sources = mu_carve(carver, members * sizeof(void *));
}

static uint64_t hash_pair(int sender, int receiver, size_t count) {
    return mu_hash_word(mu_hash_word(mu_hash_word(1, (uint64_t)sender << 32 | receiver), count), 1);
}

/* Each pair's count is added by its sender and taken away by its receiver. */
static uint64_t sum_counts(const mu_run *run) {
    int rank = run->placement->rank;
    uint64_t sum = 0;
    for (int peer = 0; peer < run->placement->size; peer++)
        sum += hash_pair(rank, peer, mu_op_in_block(run->op, peer).count) -
               hash_pair(peer, rank, mu_op_out_block(run->op, peer).count);
    return sum;
}

bool mu_cargo_counts_agree(const mu_run *run) {
    return !is_pairwise(run->op) || *(const uint64_t *)(void *)run->cargo.result == 0;
}

/* Where this rank's input lies in the image, in elements. */
static size_t input_start(const mu_run *run) {
    mu_kind kind = run->op->signature.kind;
    if (kind == MU_ALL_TO_ALL)
        return run->placement->rank * whole_count(run);
    if (mu_kinds[kind].out.shape == MU_BLOCK_PER_RANK)
        return mu_op_out_block(run->op, run->placement->rank).start;
    return 0;
}

void mu_cargo_load(mu_run *run) {
    const mu_op *op = run->op;
    mu_cargo *cargo = &run->cargo;
    bool reduces = mu_kinds[op->signature.kind].reduces;
    cargo->in = reduces ? op->in : cargo->image;
    cargo->result = op->signature.kind == MU_ALL_REDUCE ? op->out : cargo->spare;
    if (is_pairwise(op)) {
        *(uint64_t *)(void *)cargo->image = sum_counts(run);
    } else if (!reduces) {
        memset(cargo->image, 0, cargo->count);
        if (op->in)
            memcpy(cargo->image + input_start(run) * mu_op_element_size(op), op->in,
                   mu_op_in_bytes(op));
    }
}

void mu_cargo_unload(const mu_run *run) {
    const mu_op *op = run->op;
    const char *result = run->cargo.result;
    size_t size = mu_op_element_size(op);
    if (run->cargo.count == 0 || !op->out || result == op->out || is_pairwise(op))
        return;
    if (mu_kinds[op->signature.kind].in.shape == MU_BLOCK_PER_RANK)
        result += mu_op_in_block(op, run->placement->rank).start * size;
    if (op->signature.kind != MU_ALL_TO_ALL) {
        memcpy(op->out, result, mu_op_out_bytes(op));
        return;
    }
    size_t block = op->signature.count * size;
    for (int peer = 0; peer < run->placement->size; peer++)
        memcpy(op->out + peer * block, result + peer * whole_count(run) * size, block);
}
