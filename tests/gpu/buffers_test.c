/* Memory and settings with which NCCL would give wrong data and no error. */
#include "harness.h"

#include <stdio.h>
#include <stdlib.h>

GPU_TEST_ONCE(a_buffer_on_another_gpu_is_refused, 1) {
    muster_group *group = gpu_open();
    mu_context *other = NULL;
    int devices = 0;
    int device = 0;
    CU(cuDeviceGetCount, &devices);
    if (devices > 1) {
        CU(cuDeviceGet, &device, 1);
        CU(cuDevicePrimaryCtxRetain, &other, device);
        CU(cuCtxPushCurrent_v2, other);
        int32_t *number = gpu_number(1);
        CU(cuCtxPopCurrent_v2, &other);
        CHECK_ERROR(muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_SUM, NULL),
                    MUSTER_ERR_INVALID, "is on cuda:1, but the group is on cuda:0");
        CHECK_STATUS(muster_buffer_register(group, number, sizeof *number), MUSTER_ERR_INVALID);
    } else {
        puts("skipping the buffer on another GPU: this machine has only one");
    }
    gpu_check_sum(group);
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(calls_that_only_the_host_has_are_refused_by_name, 1) {
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(1);
    int32_t sum = 3;
    CHECK_ERROR(muster_scan(group, number, number, 1, MUSTER_I32, MUSTER_SUM, NULL),
                MUSTER_ERR_UNSUPPORTED, "a GPU has no scan");
    CHECK_ERROR(muster_all_reduce(group, number, number, 0, MUSTER_F32_LOC, MUSTER_MIN, NULL),
                MUSTER_ERR_UNSUPPORTED, "a GPU has no f32_loc");
    CHECK_ERROR(muster_recv(group, number, 1, MUSTER_I32, 0, MUSTER_CALL(.tag = MUSTER_ANY_TAG)),
                MUSTER_ERR_UNSUPPORTED, "any tag");
    CHECK_OK(muster_scan(group, &sum, &sum, 1, MUSTER_I32, MUSTER_SUM,
                         MUSTER_CALL(.flags = MUSTER_HOST_BUFFERS)));
    CHECK_OK(muster_group_close(group));
}

enum { COUNT = 1024 };

static muster_status sum_and_close(muster_group *group, int32_t *data) {
    muster_all_reduce(group, data, data, COUNT, MUSTER_I32, MUSTER_SUM, NULL);
    return muster_group_close(group);
}

GPU_TEST_ONCE(memory_that_only_some_ranks_register_is_a_mismatch, 3) {
    muster_group *group = gpu_open();
    int32_t *data = gpu_filled(COUNT * sizeof *data, rank);
    if (rank != 2)
        CHECK_OK(muster_buffer_register(group, data, COUNT * sizeof *data));
    job_sync();
    CHECK_ERROR(sum_and_close(group, data), MUSTER_ERR_MISMATCH,
                "rank 2 passed no registered memory, ranks 0-1 passed registered memory");
}

GPU_TEST_ONCE(registered_memory_at_different_offsets_is_a_mismatch, 2) {
    muster_group *group = gpu_open();
    int32_t *data = gpu_filled(2 * sizeof *data * COUNT, rank);
    int32_t *own = data + (size_t)rank * COUNT;
    CHECK_OK(muster_buffer_register(group, data, 2 * sizeof *data * COUNT));
    /* In place, each rank's own block lies elsewhere, and that is as it should be. */
    CHECK_OK(muster_all_gather(group, own, data, COUNT, MUSTER_I32, NULL));
    CHECK_OK(muster_reduce_scatter(group, data, own, COUNT, MUSTER_I32, MUSTER_SUM, NULL));
    CHECK_OK(muster_group_flush(group));
    job_sync();
    CHECK_ERROR(sum_and_close(group, own), MUSTER_ERR_MISMATCH, "registered memory at offsets");
}

/* With the variable, a communicator that is split from another shares its abort flag. */
static void abort_the_parent(int rank) {
    muster_group *parent = gpu_open();
    muster_group *child = NULL;
    CHECK_OK(muster_group_split(parent, 0, 0, &child));
    gpu_check_sum(child);
    CHECK(!controls || controls->splits == 0);
    job_sync();
    muster_group_abort(parent, NULL);
    muster_group_close(parent);
    test_sleep_ms(rank * 100);
    gpu_check_sum(child);
    CHECK_OK(muster_group_close(child));
}

TEST(a_child_does_not_share_its_parents_abort) {
    setenv("NCCL_COMM_SPLIT_SHARE_RESOURCES", "1", 1);
    gpu_run(2, abort_the_parent);
}
