#include "model/step.h"

static buffer *all_reduce_pattern(sequence *run, const pattern *input, size_t count,
                                  muster_dtype dtype, muster_op op) {
    run->current = test_alloc(sizeof *run->current);
    step_describe(run->current, "all_reduce(%zu x %s, %s)", count, muster_dtype_name(dtype),
                  muster_op_name(op));
    buffer *b = step_add_buffer(run, count, dtype);
    pattern_copy(b->before + b->offset, input, 0, count, dtype);
    step_upload(run);
    muster_call how = step_call(run, false);
    step_posted(
        run, muster_all_reduce(run->group, buffer_data(b), buffer_data(b), count, dtype, op, &how));
    return b;
}

/* The result for one period, as rank 0 has it. */
static void take_reference(sequence *run, const pattern *input, pattern *result, muster_dtype dtype,
                           muster_op op) {
    buffer *b = all_reduce_pattern(run, input, PERIOD, dtype, op);
    muster_call how = step_call(run, false);
    step_posted(run, muster_broadcast(run->group, buffer_data(b), PERIOD, dtype, 0, &how));
    run->target->download(result, buffer_data(b), PERIOD * serial_size(dtype));
    step_free(run->target, run->current);
}

static void check_lengths(sequence *run, muster_dtype dtype, muster_op op) {
    pattern input, reference;
    values_fill_any(&input, PERIOD, dtype, test_random(&run->own));
    take_reference(run, &input, &reference, dtype, op);
    for (size_t count = 1; count * serial_size(dtype) <= run->target->largest_bytes;
         count = count * 4 + 1) {
        buffer *b = all_reduce_pattern(run, &input, count, dtype, op);
        pattern_copy(b->after + b->offset, &reference, 0, count, dtype);
        step_finish(run, run->current);
        step_free(run->target, run->current);
    }
}

void model_check_same_bits(muster_group *group, const model_target *target) {
    model_target complete = target_completed(target);
    sequence run = {.target = &complete,
                    .group = group,
                    .own = test_knob("TEST_SEED", 1) * 1000 + muster_group_rank(group)};
    check_lengths(&run, MUSTER_F32, MUSTER_SUM);
    check_lengths(&run, MUSTER_F64, MUSTER_AVG);
    check_lengths(&run, MUSTER_BF16, MUSTER_SUM);
    check_lengths(&run, MUSTER_F16, MUSTER_PROD);
}
