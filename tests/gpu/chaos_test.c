/* The chaos suite, on device memory. */
#include "harness.h"

#include "chaos/chaos.h"

static void run_chaos(int runs) {
    chaos_target target = {.device = "cuda",
                           .start = gpu_start,
                           .allocate = gpu_alloc,
                           .upload = gpu_upload,
                           .download = gpu_download,
                           .most_ranks = 4,
                           .liveness_ms = gpu_is_real() ? 5000 : 0,
                           .longest_stage_us = gpu_is_real() ? 1000000 : 20000};
    chaos_run(&target, runs);
}

TEST(a_random_fault_at_a_random_moment) {
    run_chaos(gpu_is_real() ? 30 : 10);
}
