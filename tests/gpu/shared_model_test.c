/* The property and chaos suites, for ranks that share a GPU. */
#include "harness.h"

#include "chaos/chaos.h"
#include "gpu/ipc/ipc.h"
#include "model/model.h"

#include <stdlib.h>

/* So that small buffers take every path: buffered, direct, staged, and staged in many rounds. */
static void shrink_limits(void) {
    mu_ipc_buffered_bytes = 256;
    mu_ipc_direct_bytes = 2 * MU_KIB;
    mu_ipc_staging_bytes = (gpu_is_real() ? 1024 : 32) * MU_KIB;
    setenv("STAND_IN_SMALL_BYTES", "2048", 1);
}

/* One buffer in three comes from a pool, and cannot be exported. */
static void *allocate_either(size_t bytes) {
    static uint64_t state;
    state += test_knob("RANK", 0);
    /* A real driver packs small allocations together, and muster as shipped exports none of them.
     */
    bool pads = gpu_is_real() && mu_ipc_direct_bytes < MU_MIB;
    return test_random(&state) % 3 ? gpu_alloc(bytes + pads * MU_MIB) : gpu_alloc_pooled(bytes);
}

static model_target whole_rule_book(void) {
    return (model_target){.allocate = allocate_either,
                          .release = gpu_free,
                          .upload = gpu_upload,
                          .download = gpu_download,
                          .named_senders = true,
                          .no_children = true};
}

static void run_sequence(const model_target *target, int steps) {
    muster_group *group = gpu_open();
    model_run_on(group, target, steps);
    if (target->no_children)
        model_check_same_bits(group, target);
    CHECK_OK(muster_group_close(group));
}

static void take_steps(model_target target, int steps) {
    run_sequence(&target, steps);
    shrink_limits();
    target.largest_bytes = (gpu_is_real() ? 2048 : 128) * MU_KIB;
    run_sequence(&target, steps);
}

SERIAL_TEST(sequence_on_2_ranks, 2) {
    take_steps(whole_rule_book(), 300);
}

SERIAL_TEST(sequence_on_4_ranks, 4) {
    take_steps(whole_rule_book(), 200);
}

static bool nccl_lacks(muster_dtype dtype, muster_op op) {
    return dtype == MUSTER_I16 || op >= MUSTER_BAND;
}

/* A child of one rank has no transport, and keeps NCCL's rules. */
SERIAL_TEST(sequence_with_children, 3) {
    model_target target = whole_rule_book();
    target.no_children = false;
    target.may_refuse = nccl_lacks;
    target.any_order = target.ordered_transfers = true;
    take_steps(target, 100);
}

static void start_small(int rank) {
    gpu_start_sharing(rank);
    shrink_limits();
}

TEST(a_random_fault_at_a_random_moment) {
    chaos_target target = {.device = "cuda:0",
                           .start = start_small,
                           .allocate = gpu_alloc,
                           .upload = gpu_upload,
                           .download = gpu_download,
                           .most_ranks = 4,
                           .liveness_ms = gpu_is_real() ? 3000 : 0,
                           .longest_stage_us = gpu_is_real() ? 100000 : 20000};
    chaos_run(&target, gpu_is_real() ? 30 : 8);
}
