/* muster_call's `factor`, which NCCL applies. */
#include "harness.h"

enum { SIZE = 3 };

static float *floats(float first) {
    return gpu_copy_of((float[]){first, 2 * first, 3 * first}, SIZE * sizeof(float));
}

static float read_float(const float *data) {
    float value = 0;
    gpu_download(&value, data, sizeof value);
    return value;
}

/* Rank r has r + 1 and a factor of 2 to the r, so the first sum is 1 + 4 + 12. */
static void check_sums(muster_group *group, int rank, const muster_call *call) {
    float *in = floats((float)rank + 1);
    float *out = floats(0);
    CHECK_OK(muster_all_reduce(group, in, out, SIZE, MUSTER_F32, MUSTER_SUM, call));
    CHECK(read_float(out + 2) == 3 * 17);
    CHECK_OK(muster_reduce_scatter(group, in, out, 1, MUSTER_F32, MUSTER_SUM, call));
    CHECK(read_float(out) == (float)(rank + 1) * 17);
    CHECK_OK(
        muster_reduce_scatter_v(group, in, out, (size_t[]){0, 2, 1}, MUSTER_F32, MUSTER_SUM, call));
    CHECK(read_float(out) == (rank == 2 ? 3 * 17 : 17));
    CHECK_OK(muster_reduce(group, in, in, SIZE, MUSTER_F32, MUSTER_SUM, 1, call));
    CHECK(read_float(in) == (rank == 1 ? 17 : (float)rank + 1));
}

GPU_TEST(each_rank_has_its_own_factor, SIZE) {
    muster_group *group = gpu_open();
    float factor = (float)(1 << rank);
    check_sums(group, rank, MUSTER_CALL(.factor = &factor));
    check_sums(group, rank,
               MUSTER_CALL(.factor = floats(factor), .flags = MUSTER_FACTOR_ON_DEVICE));
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(a_factor_is_copied_from_the_host_and_read_late_on_the_device, 2) {
    muster_group *group = gpu_open();
    mu_stream *stream = gpu_stream();
    float *data = floats(1);
    float *late = floats(0);
    float *three = floats(3);
    float early = 2;
    muster_work *works[2];
    CHECK_OK(muster_all_reduce(group, data, data, 1, MUSTER_F32, MUSTER_SUM,
                               MUSTER_CALL(.work = &works[0], .factor = &early)));
    early = 100;
    CHECK_OK(gpu_finish(works[0]));
    _Atomic uint32_t *gate = gpu_gate(stream);
    CU(cuMemcpyAsync, late, three, sizeof *late, stream);
    CHECK_OK(muster_all_reduce(group, data, data, 1, MUSTER_F32, MUSTER_SUM,
                               MUSTER_CALL(.work = &works[1], .stream = stream, .factor = late,
                                           .flags = MUSTER_FACTOR_ON_DEVICE)));
    *gate = 1;
    CHECK_OK(gpu_finish(works[1]));
    CHECK(read_float(data) == 4 * 6);
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(a_rank_without_a_factor_is_named, SIZE) {
    muster_group *group = gpu_open();
    float *data = floats(1);
    muster_all_reduce(group, data, data, 1, MUSTER_F32, MUSTER_SUM,
                      MUSTER_CALL(.factor = rank == 1 ? NULL : &(float){2}));
    CHECK_ERROR(muster_group_flush(group), MUSTER_ERR_MISMATCH, "rank 1", "no factor");
    muster_group_close(group);
}

GPU_TEST_ONCE(a_factor_that_does_not_apply_is_refused, 2) {
    muster_group *group = gpu_open();
    float *data = floats(1);
    float factor = 2;
    const muster_call *call = MUSTER_CALL(.factor = &factor);
    muster_collective sum = {MUSTER_ALL_REDUCE, data, data, 1, MUSTER_F32, MUSTER_SUM, 0};
    CHECK_ERROR(muster_all_reduce(group, data, data, 1, MUSTER_I32, MUSTER_SUM, call),
                MUSTER_ERR_INVALID, "sum of floats");
    CHECK_ERROR(muster_all_reduce(group, data, data, 1, MUSTER_F32, MUSTER_MAX, call),
                MUSTER_ERR_INVALID, "sum of floats");
    CHECK_ERROR(muster_broadcast(group, data, 1, MUSTER_F32, 0, call), MUSTER_ERR_INVALID,
                "factor");
    CHECK_ERROR(muster_coalesce(group, &sum, 1, call), MUSTER_ERR_INVALID, "lone");
    CHECK_ERROR(muster_all_reduce(group, data, data, 1, MUSTER_F32, MUSTER_SUM,
                                  MUSTER_CALL(.flags = MUSTER_FACTOR_ON_DEVICE)),
                MUSTER_ERR_INVALID, "needs a factor");
    CHECK_ERROR(muster_all_reduce(group, data, data, 1, MUSTER_F32, MUSTER_SUM,
                                  MUSTER_CALL(.factor = &factor, .flags = MUSTER_FACTOR_ON_DEVICE)),
                MUSTER_ERR_INVALID, "memory");
    CHECK_ERROR(muster_all_reduce(group, &factor, &factor, 1, MUSTER_F32, MUSTER_SUM,
                                  MUSTER_CALL(.factor = &factor, .flags = MUSTER_HOST_BUFFERS)),
                MUSTER_ERR_UNSUPPORTED, "only NCCL");
    gpu_check_sum(group);
    CHECK_OK(muster_group_close(group));
}

/* The group has yet to learn which transport it gets. */
static void check_refusal(void) {
    muster_group *group = NULL;
    float *data = floats(1);
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.device = gpu_device()), &group));
    CHECK_ERROR(muster_all_reduce(group, data, data, 1, MUSTER_F32, MUSTER_SUM,
                                  MUSTER_CALL(.factor = &(float){2})),
                MUSTER_ERR_UNSUPPORTED, "only NCCL");
    CHECK_OK(muster_group_close(group));
}

SHARED_TEST(a_shared_gpu_refuses_a_factor, 2) {
    check_refusal();
}

GPU_TEST_ONCE(a_group_of_one_refuses_a_factor, 1) {
    check_refusal();
}
