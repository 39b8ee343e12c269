/* Scans, by recursive doubling. After the step with distance d, a rank holds the reduction of the
 * 2d ranks that end with itself. A long buffer goes through all the steps one chunk at a time. */
#include "host/network/pieces.h"

#define CHUNK_BYTES (512 * MU_KIB)

void mu_scan_plan(mu_run *run) {
    size_t count = MU_MAX(run->op->signature.count, 1);
    size_t chunk = MU_MIN(count, CHUNK_BYTES / partial_size(run));
    run->stages = (mu_stages){.chunk = chunk, .rounds = divide_up(count, chunk)};
}

void mu_scan_lay_out(mu_run *run, mu_arena *arena) {
    size_t bytes = run->stages.chunk * partial_size(run);
    run->stages.folded = mu_arena_take(arena, bytes);        /* up to and with this rank */
    run->stages.result = mu_arena_take(arena, bytes);        /* without it */
    run->stages.from_machines = mu_arena_take(arena, bytes); /* what this step brings */
}

/* `later` may be NULL. */
static void fold(const mu_run *run, const void *earlier, const void *later, void *out, size_t count,
                 mu_stage stage) {
    const void *sources[] = {earlier, later};
    mu_reduction reduction = {
        .sources = sources, .source_count = later ? 2 : 1, .count = count, .out = out};
    mu_reduce_stage(&reduction, run->op->signature.dtype, run->op->signature.op, stage);
}

static void take_step_in(const mu_run *run, int64_t distance, size_t count) {
    const mu_stages *stages = &run->stages;
    if (distance > run->placement->rank)
        return;
    fold(run, stages->from_machines, stages->folded, stages->folded, count, MU_PARTIALS_TO_PARTIAL);
    if (run->op->signature.kind == MU_EXCLUSIVE_SCAN)
        fold(run, stages->from_machines, distance > 1 ? stages->result : NULL, stages->result,
             count, MU_PARTIALS_TO_PARTIAL);
}

static void post_step(mu_run *run, int64_t distance, size_t count) {
    int rank = run->placement->rank;
    if (rank + distance < run->placement->size)
        mu_run_send(run, (int)(rank + distance), run->stages.folded, count * partial_size(run));
    if (distance <= rank)
        mu_run_recv(run, (int)(rank - distance), run->stages.from_machines,
                    count * partial_size(run));
}

bool mu_scan_step(mu_run *run) {
    const mu_op *op = run->op;
    mu_stages *stages = &run->stages;
    mu_block piece = chunk_of(run, (mu_block){0, op->signature.count});
    size_t count = piece.count / mu_op_element_size(op);
    int64_t distance = INT64_C(1) << stages->stage;
    if (count == 0)
        return false;
    if (stages->stage++ == 0)
        fold(run, op->in + piece.start, NULL, stages->folded, count, MU_ELEMENTS_TO_PARTIAL);
    else
        take_step_in(run, distance / 2, count);
    if (distance < run->placement->size) {
        post_step(run, distance, count);
        return true;
    }
    if (op->signature.kind == MU_SCAN || run->placement->rank > 0)
        fold(run, op->signature.kind == MU_SCAN ? stages->folded : stages->result, NULL,
             op->out + piece.start, count, MU_PARTIALS_TO_ELEMENTS);
    stages->stage = 0;
    return ++stages->round < stages->rounds;
}
