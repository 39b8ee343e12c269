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
#define CARRIED_BY_A_PAIR MU_MIB

static bool is_pairwise(const mu_op *op) {
    return op->signature.kind == MU_ALL_TO_ALL && (op->signature.flags & MU_UNEVEN);
}

static size_t most_carried(const mu_run *run) {
    const mu_placement *placement = run->placement;
    mu_kind kind = run->op->signature.kind;
    if (placement->size == 2 && kind == MU_ALL_REDUCE)
        return CARRIED_BY_A_PAIR;
    if (placement->size == 2 && kind != MU_REDUCE)
        return 0; /* their one stage is as short as the opening, and sends less */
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

bool mu_piggyback_choose(mu_run *run) {
    const mu_op *op = run->op;
    const mu_signature *signature = &op->signature;
    const mu_kind_info *kind = &mu_kinds[signature->kind];
    mu_piggyback *piggyback = &run->piggyback;
    size_t rows = signature->kind == MU_ALL_TO_ALL ? run->placement->size : 1;
    *piggyback = (mu_piggyback){.dtype = MUSTER_U8, .op = MUSTER_BOR};
    if (is_pairwise(op)) {
        *piggyback = (mu_piggyback){.count = 1, .dtype = MUSTER_U64, .op = MUSTER_SUM};
        return mu_op_on_device(op);
    }
    if (mu_op_on_device(op) || kind->out.shape == MU_NO_BLOCK)
        return true;
    size_t size =
        kind->reduces ? mu_partial_size(signature->dtype, signature->op) : mu_op_element_size(op);
    if (mu_kind_scans(signature->kind) || whole_count(run) > most_carried(run) / size / rows)
        return false;
    if (kind->reduces)
        *piggyback = (mu_piggyback){
            .count = whole_count(run), .dtype = signature->dtype, .op = signature->op};
    else
        piggyback->count = whole_count(run) * size * rows;
    return true;
}

void mu_piggyback_lay_out(mu_run *run, mu_arena *arena) {
    mu_piggyback *piggyback = &run->piggyback;
    size_t members = mu_run_count_members(run);
    size_t bytes = piggyback->count * mu_dtypes[piggyback->dtype].size;
    size_t partial_bytes = piggyback->count * mu_partial_size(piggyback->dtype, piggyback->op);
    piggyback->image = mu_arena_take(arena, bytes);
    piggyback->spare = mu_arena_take(arena, bytes);
    piggyback->ours = mu_arena_take(arena, partial_bytes);
    piggyback->theirs = mu_arena_take(arena, partial_bytes);
    piggyback->from_members = mu_arena_take(arena, (members - 1) * bytes);
    piggyback->sources = mu_arena_take(arena, members * sizeof(void *));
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

bool mu_piggyback_counts_agree(const mu_run *run) {
    return !is_pairwise(run->op) || *(const uint64_t *)(void *)run->piggyback.result == 0;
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

void mu_piggyback_load(mu_run *run) {
    const mu_op *op = run->op;
    mu_piggyback *piggyback = &run->piggyback;
    bool reduces = mu_kinds[op->signature.kind].reduces;
    piggyback->in = reduces ? op->in : piggyback->image;
    piggyback->result = op->signature.kind == MU_ALL_REDUCE ? op->out : piggyback->spare;
    if (is_pairwise(op)) {
        *(uint64_t *)(void *)piggyback->image = sum_counts(run);
    } else if (!reduces) {
        memset(piggyback->image, 0, piggyback->count);
        if (op->in)
            memcpy(piggyback->image + input_start(run) * mu_op_element_size(op), op->in,
                   mu_op_in_bytes(op));
    }
}

void mu_piggyback_unload(const mu_run *run) {
    const mu_op *op = run->op;
    const char *result = run->piggyback.result;
    size_t size = mu_op_element_size(op);
    if (run->piggyback.count == 0 || !op->out || result == op->out || is_pairwise(op))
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
