/* The rule book's corners, with the answers written out. */
#include "collectives/sums.h"
#include "model/values.h"

#include <math.h>
#include <string.h>

RANKS_TEST(empty_collectives_keep_later_calls_paired, 4) {
    muster_group *group = job_open(NULL);
    size_t none[4] = {0};
    CHECK_OK(muster_all_gather(group, NULL, NULL, 0, MUSTER_F32, NULL));
    check_sum(group, 5);
    CHECK_OK(muster_all_gather_v(group, NULL, NULL, none, MUSTER_F32, NULL));
    CHECK_OK(muster_broadcast(group, NULL, 0, MUSTER_F32, 2, NULL));
    CHECK_OK(muster_all_reduce(group, NULL, NULL, 0, MUSTER_F32, MUSTER_AVG, NULL));
    CHECK_OK(muster_all_to_all_v(group, NULL, none, NULL, none, MUSTER_F32, NULL));
    CHECK_OK(muster_coalesce(group, NULL, 0, NULL));
    check_sum(group, 5);
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(all_to_all_where_only_odd_ranks_send, 4) {
    muster_group *group = job_open(NULL);
    size_t each = rank % 2, sent[4] = {each, each, each, each}, expected[4] = {0, 1, 0, 1};
    int32_t in[4] = {10 * rank, 10 * rank + 1, 10 * rank + 2, 10 * rank + 3}, out[2] = {0};
    CHECK_OK(muster_all_to_all_v(group, each ? in : NULL, sent, out, expected, MUSTER_I32, NULL));
    CHECK_EQ(out[0], 10 + rank);
    CHECK_EQ(out[1], 30 + rank);
    check_sum(group, 5);
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(the_average_of_integers_truncates, 3) {
    muster_group *group = job_open(NULL);
    for (int dtype = MUSTER_I8; dtype <= MUSTER_U64; dtype++) {
        uint64_t value = 1u << rank;
        CHECK_OK(muster_all_reduce(group, &value, &value, 1, dtype, MUSTER_AVG, NULL));
        CHECK_EQ(value, 2);
    }
    int32_t values[] = {-(1 << rank), INT32_MAX - rank};
    CHECK_OK(muster_all_reduce(group, values, values, 2, MUSTER_I32, MUSTER_AVG, NULL));
    CHECK_EQ(values[0], -2);
    CHECK_EQ(values[1], INT32_MAX - 1);
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(a_group_of_one_gives_its_input_back, 1) {
    enum { LONGEST = 4100 };
    static uint16_t in[LONGEST], out[LONGEST + 1];
    muster_group *group = job_open(NULL);
    values_fill_any(in, LONGEST, MUSTER_BF16, 1);
    for (size_t count = 1; count <= LONGEST; count++) {
        memset(out, 0xee, sizeof out);
        CHECK_OK(muster_all_reduce(group, in, out, count, MUSTER_BF16, MUSTER_AVG, NULL));
        CHECK(memcmp(in, out, count * sizeof *in) == 0);
        CHECK_EQ(out[count], 0xeeee);
    }
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(bools_sum_to_one_and_have_no_average, 3) {
    muster_group *group = job_open(NULL);
    uint8_t flags[] = {1, rank == 1, 0, rank == 2 ? 0x80 : 0};
    CHECK_ERROR(muster_all_reduce(group, flags, flags, 4, MUSTER_BOOL, MUSTER_AVG, NULL),
                MUSTER_ERR_INVALID, "avg", "bool");
    CHECK_OK(muster_all_reduce(group, flags, flags, 4, MUSTER_BOOL, MUSTER_SUM, NULL));
    CHECK(memcmp(flags, (uint8_t[]){1, 1, 0, 1}, 4) == 0);
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(nan_wins_min_and_max_from_any_rank, 3) {
    muster_group *group = job_open(NULL);
    for (muster_op op = MUSTER_MIN; op <= MUSTER_MAX; op++) {
        float values[] = {-INFINITY, 1, INFINITY, (float)rank};
        values[rank] = NAN;
        CHECK_OK(muster_all_reduce(group, values, values, 4, MUSTER_F32, op, NULL));
        CHECK(isnan(values[0]) && isnan(values[1]) && isnan(values[2]));
        CHECK(values[3] == (op == MUSTER_MIN ? 0 : 2));
    }
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(arrays_of_counts_are_copied_by_the_call, 2) {
    muster_group *group = job_open(NULL);
    size_t counts[] = {1, 2};
    int32_t in[] = {rank + 1, 7}, out[3] = {0};
    muster_work *work = NULL;
    if (rank == 1)
        job_sync();
    CHECK_OK(muster_all_gather_v(group, in, out, counts, MUSTER_I32, MUSTER_CALL(.work = &work)));
    memset(counts, 0xff, sizeof counts);
    if (rank == 0)
        job_sync();
    CHECK_OK(muster_work_wait(work, MUSTER_FOREVER));
    CHECK(out[0] == 1 && out[1] == 2 && out[2] == 7);
    muster_work_release(work);
    CHECK_OK(muster_group_close(group));
}

/* Rank 0 makes no call while rank 1 completes a reduction that takes many chunks from it. */
RANKS_TEST(a_posted_collective_progresses_while_its_caller_computes, 2) {
    enum { COUNT = 4 << 20 };
    muster_group *group = job_open(NULL);
    int32_t *data = test_alloc(COUNT * sizeof *data);
    data[COUNT - 1] = rank + 1;
    muster_work *work = NULL;
    CHECK_OK(muster_all_reduce(group, data, data, COUNT, MUSTER_I32, MUSTER_SUM,
                               MUSTER_CALL(.work = rank == 0 ? &work : NULL)));
    job_sync();
    if (rank == 0)
        CHECK_OK(muster_work_wait(work, MUSTER_FOREVER));
    CHECK_EQ(data[COUNT - 1], 3);
    muster_work_release(work);
    free(data);
    CHECK_OK(muster_group_close(group));
}
