/* Collectives on device memory: the rule book, mismatches, children and options. */
#include "harness.h"

#include "gpu/nccl/transport.h"

#include <math.h>
#include <stdlib.h>

GPU_TEST_ONCE(integers_average_by_truncation_and_bools_sum_by_or, 3) {
    muster_group *group = gpu_open();
    int32_t values[] = {1 << rank, -(1 << rank)};
    int32_t *numbers = gpu_copy_of(values, sizeof values);
    CHECK_OK(muster_all_reduce(group, numbers, numbers, 2, MUSTER_I32, MUSTER_AVG, NULL));
    CHECK_EQ(gpu_read_number(numbers), 2);
    CHECK_EQ(gpu_read_number(numbers + 1), -2);
    uint8_t bools[] = {1, 0, rank == 1};
    void *flags = gpu_copy_of(bools, sizeof bools);
    CHECK_OK(muster_all_reduce(group, flags, flags, 3, MUSTER_BOOL, MUSTER_SUM, NULL));
    gpu_download(bools, flags, sizeof bools);
    CHECK(bools[0] == 1 && bools[1] == 0 && bools[2] == 1);
    CHECK(muster_all_reduce(group, flags, flags, 3, MUSTER_BOOL, MUSTER_AVG, NULL) != MUSTER_OK);
    CHECK_ERROR(muster_all_reduce(group, numbers, numbers, 1, MUSTER_I16, MUSTER_SUM, NULL),
                MUSTER_ERR_UNSUPPORTED, "sum of i16", "MUSTER_HOST_BUFFERS");
    CHECK_ERROR(muster_all_reduce(group, numbers, numbers, 1, MUSTER_I32, MUSTER_BXOR, NULL),
                MUSTER_ERR_UNSUPPORTED, "bxor of i32");
    gpu_check_sum(group);
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(an_average_in_a_group_of_one_is_its_input, 1) {
    enum { LONGEST = 4100 };
    muster_group *group = gpu_open();
    void *in = gpu_alloc(2 * LONGEST);
    void *out = gpu_alloc(2 * LONGEST);
    for (size_t count = 1; count <= LONGEST; count++) {
        gpu_fill(in, 2 * count, count);
        CHECK_OK(muster_all_reduce(group, in, out, count, MUSTER_BF16, MUSTER_AVG, NULL));
        CHECK(gpu_holds(out, 2 * count, count));
    }
    CHECK_OK(muster_group_close(group));
}

GPU_TEST(empty_collectives_keep_later_calls_paired, 3) {
    muster_group *group = gpu_open();
    CHECK_OK(muster_all_gather(group, NULL, NULL, 0, MUSTER_F32, NULL));
    /* Only rank 1 sends, and only to rank 2. */
    size_t sent[] = {0, 0, rank == 1};
    size_t received[] = {0, rank == 2, 0};
    int32_t *out = gpu_number(0);
    CHECK_OK(
        muster_all_to_all_v(group, gpu_number(40 + rank), sent, out, received, MUSTER_I32, NULL));
    CHECK_EQ(gpu_read_number(out), rank == 2 ? 41 : 0);
    gpu_check_sum(group);
    CHECK_OK(muster_group_close(group));
}

static void reduce_and_blame_rank_2(size_t count, muster_op op, const char *difference) {
    muster_group *group = gpu_open();
    void *data = gpu_filled(4096, 1);
    muster_work *work = NULL;
    gpu_check_sum(group);
    job_sync();
    muster_status status =
        muster_all_reduce(group, data, data, count, MUSTER_I32, op, MUSTER_CALL(.work = &work));
    CHECK_ERROR(work ? gpu_finish(work) : status, MUSTER_ERR_MISMATCH, "rank 2", "#2", difference);
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_MISMATCH);
    CHECK_EQ(driver.cuCtxSynchronize(), MU_CUDA_SUCCESS);
}

GPU_TEST(one_rank_with_another_count_is_named, 4) {
    reduce_and_blame_rank_2(rank == 2 ? 512 : 1024, MUSTER_SUM, "512 x i32");
}

/* NCCL runs this to the end without a word. */
GPU_TEST_ONCE(one_rank_with_another_op_is_named, 4) {
    reduce_and_blame_rank_2(1, rank == 2 ? MUSTER_MAX : MUSTER_SUM, "max");
}

GPU_TEST_ONCE(a_broadcast_into_another_dtype_is_a_mismatch, 2) {
    muster_group *group = gpu_open();
    muster_broadcast(group, gpu_number(1), 1, rank ? MUSTER_F32 : MUSTER_I32, 0, NULL);
    if (rank == 0)
        muster_barrier(group, NULL);
    CHECK_ERROR(muster_group_flush(group), MUSTER_ERR_MISMATCH, "i32", "f32");
    muster_group_close(group);
}

/* NCCL connects an algorithm when it is first used, and waits for all ranks to do so. */
GPU_TEST(a_first_collective_is_posted_without_the_peer, 2) {
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(1);
    muster_work *work = NULL;
    if (rank == 1)
        job_sync();
    CHECK_OK(muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_SUM,
                               MUSTER_CALL(.work = &work)));
    if (rank == 0)
        job_sync();
    CHECK_OK(gpu_finish(work));
    CHECK_EQ(gpu_read_number(number), 2);
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(coalesced_collectives_are_one_launch, 2) {
    muster_group *group = gpu_open();
    int32_t *sum = gpu_number(1 + rank);
    int32_t *shared = gpu_number(10 + rank);
    int32_t *swapped = gpu_copy_of((int32_t[]){20 + rank, 30 + rank}, 2 * sizeof *swapped);
    muster_collective list[] = {
        {MUSTER_ALL_REDUCE, sum, sum, 1, MUSTER_I32, MUSTER_SUM, 0},
        {MUSTER_BROADCAST, NULL, shared, 1, MUSTER_I32, MUSTER_SUM, 1},
        {MUSTER_ALL_TO_ALL, swapped, swapped, 1, MUSTER_I32, MUSTER_SUM, 0},
    };
    int before = controls ? controls->kernels : 0;
    CHECK_OK(muster_coalesce(group, list, MU_LENGTH(list), NULL));
    CHECK_EQ(gpu_read_number(sum), 3);
    CHECK_EQ(gpu_read_number(shared), 11);
    CHECK_EQ(gpu_read_number(swapped), 20 + 10 * rank);
    CHECK_EQ(gpu_read_number(swapped + 1), 21 + 10 * rank);
    CHECK(!controls || controls->kernels == before + 1);
    CHECK_OK(muster_group_close(group));
}

GPU_TEST(a_list_may_mix_gathers_and_scatters_with_reductions, 4) {
    enum { ROOT = 2, SIZE = 4 };
    muster_group *group = gpu_open();
    int32_t *own = gpu_copy_of((int32_t[]){10 + rank, 20 + rank}, 2 * sizeof *own);
    int32_t *dealt = gpu_copy_of((int32_t[]){30, 31, 32, 33}, SIZE * sizeof *dealt);
    int32_t *gathered = gpu_filled(2 * SIZE * sizeof *gathered, 1);
    int32_t *hand = gpu_number(0);
    int32_t *sum = gpu_number(rank);
    muster_collective list[] = {
        {MUSTER_GATHER, own, gathered, 1, MUSTER_I32, MUSTER_SUM, ROOT},
        {MUSTER_ALL_REDUCE, sum, sum, 1, MUSTER_I32, MUSTER_SUM, 0},
        {MUSTER_GATHER, own + 1, gathered + SIZE, 1, MUSTER_I32, MUSTER_SUM, ROOT},
        {MUSTER_SCATTER, dealt, hand, 1, MUSTER_I32, MUSTER_SUM, ROOT},
    };
    CHECK_OK(muster_coalesce(group, list, MU_LENGTH(list), NULL));
    CHECK_OK(muster_group_flush(group));
    CHECK_EQ(gpu_read_number(sum), 6);
    CHECK_EQ(gpu_read_number(hand), 30 + rank);
    for (int at = 0; at < 2 * SIZE && rank == ROOT; at++)
        CHECK_EQ(gpu_read_number(gathered + at), 10 * (1 + at / SIZE) + at % SIZE);
    CHECK_OK(muster_group_close(group));
}

/* Each of these has made NCCL 2.32 pick PAT: a list like this one, and the simple protocol. */
static void scatter_averages(int rank) {
    enum { COUNT = 764 };
    muster_group *group = gpu_open();
    int32_t values[2 * COUNT];
    for (int at = 0; at < 2 * COUNT; at++)
        values[at] = at + 2 * rank;
    void *other = gpu_filled(4096, 1);
    muster_collective list[] = {
        {MUSTER_REDUCE_SCATTER, gpu_copy_of(values, sizeof values), NULL, COUNT, MUSTER_I32,
         MUSTER_AVG, 0},
        {MUSTER_ALL_REDUCE, other, other, 2238, MUSTER_U8, MUSTER_MIN, 0},
        {MUSTER_REDUCE_SCATTER, gpu_filled(512, 1), gpu_alloc(256), 63, MUSTER_F32, MUSTER_SUM, 0}};
    for (size_t length = 1; length <= MU_LENGTH(list); length += 2) {
        list[0].out = gpu_filled(COUNT * sizeof *values, 1);
        CHECK_OK(muster_coalesce(group, list, length, NULL));
        gpu_download(values, list[0].out, COUNT * sizeof *values);
        for (int at = 0; at < COUNT; at++)
            CHECK_EQ(values[at], rank * COUNT + at + 1);
    }
    CHECK_OK(muster_group_close(group));
}

TEST(a_scattered_average_is_not_the_sum) {
    if (!gpu_is_real())
        gpu_set_flavour("23207", "auto");
    gpu_run(2, scatter_averages);
}

TEST(a_scattered_average_is_right_when_the_environment_steers_nccl) {
    if (!gpu_is_real())
        gpu_set_flavour("23207", "auto");
    setenv("NCCL_PROTO", "Simple", 1);
    gpu_run(2, scatter_averages);
    setenv("NCCL_PAT_ENABLE", "0", 1);
    gpu_run(2, scatter_averages);
}

GPU_TEST(a_split_child_outlives_its_parent, 4) {
    muster_group *group = gpu_open();
    muster_group *child = NULL;
    CHECK_OK(muster_group_split(group, rank == 1 ? MUSTER_NO_COLOR : 5, -rank, &child));
    CHECK_OK(muster_group_close(group));
    if (child) {
        int32_t *number = gpu_number(rank);
        CHECK_OK(muster_broadcast(child, number, 1, MUSTER_I32, 0, NULL));
        CHECK_EQ(gpu_read_number(number), 3);
        CHECK_OK(muster_group_close(child));
    }
    CHECK(!controls || controls->splits == 1);
}

GPU_TEST(a_child_forms_though_its_parent_breaks_during_the_split, 3) {
    muster_group *group = gpu_open();
    muster_group *child = NULL;
    muster_work *work = NULL;
    /* The split queues behind this, which has yet to connect. */
    CHECK_OK(muster_barrier(group, MUSTER_CALL(.work = &work)));
    CHECK_OK(muster_group_split(group, 0, 0, &child));
    job_sync();
    muster_group_abort(group, "enough");
    gpu_check_sum(child);
    muster_work_release(work);
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_ABORTED);
    CHECK_OK(muster_group_close(child));
}

GPU_TEST(registered_buffers_work_and_close_deregisters_them, 2) {
    muster_group *group = gpu_open();
    int32_t *first = gpu_number(1);
    int32_t *second = gpu_number(1);
    CHECK_OK(muster_buffer_register(group, first, sizeof *first));
    CHECK_OK(muster_buffer_register(group, second, sizeof *second));
    CHECK_ERROR(muster_buffer_register(group, first, sizeof *first), MUSTER_ERR_INVALID, "already");
    CHECK(!controls ||
          controls->registrations == (test_knob("STAND_IN_NCCL_VERSION", 0) < 21900 ? 0 : 2));
    CHECK_OK(muster_all_reduce(group, first, second, 1, MUSTER_I32, MUSTER_SUM, NULL));
    CHECK_EQ(gpu_read_number(second), 2);
    CHECK_OK(muster_buffer_deregister(group, first));
    CHECK_ERROR(muster_buffer_deregister(group, first), MUSTER_ERR_INVALID, "not registered");
    CHECK_OK(muster_group_close(group));
    CHECK(!controls || controls->registrations == 0);
}

GPU_TEST_ONCE(options_reach_nccl_and_the_streams, 2) {
    muster_group *group =
        job_open(MUSTER_OPTIONS(.device = "cuda", .min_ctas = 2, .flags = MUSTER_HIGH_PRIORITY));
    gpu_check_sum(group);
    CHECK(!controls || (controls->min_ctas == 2 && controls->max_ctas >= 2));
    CHECK(!controls || controls->stream_priority < 0);
    CHECK_OK(muster_group_close(group));
}

GPU_TEST(a_large_group_has_several_roots, 5) {
    mu_ranks_per_root = 2;
    muster_group *group = gpu_open();
    gpu_check_sum(group);
    CHECK(!controls ||
          controls->id_count == (test_knob("STAND_IN_NCCL_VERSION", 0) < 22300 ? 1 : 3));
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(the_nan_check_reads_device_memory, 1) {
    muster_group *group = job_open(MUSTER_OPTIONS(.device = "cuda", .flags = MUSTER_CHECK_NAN));
    float *data = gpu_copy_of((float[]){1, 2, NAN}, 3 * sizeof *data);
    CHECK_OK(muster_all_reduce(group, data, data, 2, MUSTER_F32, MUSTER_SUM, NULL));
    CHECK(muster_all_reduce(group, data, data, 3, MUSTER_F32, MUSTER_SUM, NULL) != MUSTER_OK);
    CHECK_TEXT(muster_last_error(), "NaN");
    muster_group_close(group);
}
