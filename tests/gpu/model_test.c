/* The property suite, on device memory. */
#include "harness.h"

#include "model/model.h"

static bool may_refuse(muster_dtype dtype, muster_op op) {
    return dtype == MUSTER_I16 || dtype == MUSTER_F8E4M3 || dtype == MUSTER_F8E5M2 ||
           op == MUSTER_BXOR || (dtype != MUSTER_BOOL && (op == MUSTER_BAND || op == MUSTER_BOR));
}

static void take_steps(int steps) {
    model_target target = {.allocate = gpu_alloc,
                           .release = gpu_free,
                           .upload = gpu_upload,
                           .download = gpu_download,
                           .may_refuse = may_refuse,
                           .any_order = true,
                           .ordered_transfers = true,
                           .largest_bytes = gpu_is_real() ? 0 : 256 * MU_KIB};
    muster_group *group = gpu_open();
    model_run_on(group, &target, steps);
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(sequence_on_1_rank, 1) {
    take_steps(200);
}

GPU_TEST(sequence_on_2_ranks, 2) {
    take_steps(gpu_is_real() ? 400 : 100);
}

GPU_TEST_ONCE(sequence_on_4_ranks, 4) {
    take_steps(150);
}

GPU_TEST_WITH(gpu_run_in_one_queue, sequence_in_one_hardware_queue, 4) {
    take_steps(gpu_is_real() ? 60 : 500);
}
