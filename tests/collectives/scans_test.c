/* Scans, and minimum and maximum with location. */
#include "base/compiler.h"
#include "support/job.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static void check_sums(muster_group *group, size_t count, bool exclusive, bool in_place) {
    int rank = muster_group_rank(group);
    uint64_t *in = test_alloc(count * sizeof *in + 1);
    uint64_t *out = in_place ? in : test_alloc(count * sizeof *out + 1);
    for (size_t i = 0; i < count; i++)
        in[i] = (i + 1) << rank;
    CHECK_OK((exclusive ? muster_exclusive_scan : muster_scan)(group, in, out, count, MUSTER_U64,
                                                               MUSTER_SUM, NULL));
    uint64_t untouched = exclusive && rank == 0 && in_place;
    for (size_t i = 0; i < count; i++)
        CHECK_EQ(out[i], (i + 1) * ((UINT64_C(1) << (rank + !exclusive)) - 1 + untouched));
    if (!in_place)
        free(out);
    free(in);
}

static void scan_every_way(int rank) {
    static const size_t counts[] = {0, 1, 4, 5, 1000, 150001};
    muster_group *group = job_open(NULL);
    for (size_t i = 0; i < 4 * MU_LENGTH(counts); i++)
        check_sums(group, counts[i / 4], i & 1, i & 2);
    /* In bf16, 256 + 1 is 256: each partial sum must be kept wide, and rounded only at the end. */
    static const uint16_t sums[] = {0x4380, 0x4380, 0x4381, 0x4382, 0x4382};
    uint16_t value = rank == 0 ? 0x4380 : 0x3f80;
    CHECK_OK(muster_scan(group, &value, &value, 1, MUSTER_BF16, MUSTER_SUM, NULL));
    CHECK_EQ(value, sums[rank]);
    CHECK_OK(muster_group_close(group));
}

TEST(each_rank_gets_the_sum_of_those_before_it) {
    for (int size = 1; size <= 5; size += 2)
        job_run(size, scan_every_way);
}

RANKS_TEST(the_two_scans_are_different_calls, 2) {
    muster_group *group = job_open(NULL);
    int32_t value = 0;
    CHECK_ERROR(muster_scan(group, &value, &value, 1, MUSTER_I32, MUSTER_AVG, NULL),
                MUSTER_ERR_INVALID, "avg does not apply to a scan");
    CHECK_ERROR((rank ? muster_exclusive_scan : muster_scan)(group, &value, &value, 1, MUSTER_I32,
                                                             MUSTER_SUM, NULL),
                MUSTER_ERR_MISMATCH, "rank 1 called exclusive_scan");
    muster_group_close(group);
}

static void check_doubles(muster_group *group, size_t count, muster_op op) {
    int rank = muster_group_rank(group);
    muster_f64_loc *pairs = test_alloc(count * sizeof *pairs);
    for (size_t i = 0; i < count; i++) {
        pairs[i].value = (rank + (int)i) % 3; /* so that of four ranks, two tie */
        pairs[i].location = 10 - rank;
    }
    CHECK_OK(muster_all_reduce(group, pairs, pairs, count, MUSTER_F64_LOC, op, NULL));
    for (size_t i = 0; i < count; i++) {
        int best = op == MUSTER_MAX ? 2 : 0;
        int holder = (best + 3 - (int)(i % 3)) % 3;
        CHECK(pairs[i].value == best);
        CHECK_EQ(pairs[i].location, 10 - (holder == 0 ? 3 : holder));
    }
    free(pairs);
}

RANKS_TEST(the_best_value_comes_with_its_lowest_location, 4) {
    muster_group *group = job_open(NULL);
    for (size_t count = 1; count < 100000; count *= 41) {
        check_doubles(group, count, MUSTER_MIN);
        check_doubles(group, count, MUSTER_MAX);
    }
    muster_i32_loc small = {rank == 2 ? -5 : rank, rank};
    muster_i64_loc large = {INT64_MAX - (rank != 1), rank};
    muster_f32_loc odd = {rank % 2 ? NAN : -INFINITY, rank};
    CHECK_OK(muster_scan(group, &small, &small, 1, MUSTER_I32_LOC, MUSTER_MIN, NULL));
    CHECK_OK(muster_reduce(group, &large, &large, 1, MUSTER_I64_LOC, MUSTER_MAX, 3, NULL));
    CHECK_OK(muster_all_reduce(group, &odd, &odd, 1, MUSTER_F32_LOC, MUSTER_MIN, NULL));
    CHECK_EQ(small.location, rank < 2 ? 0 : 2);
    CHECK(rank != 3 || (large.value == INT64_MAX && large.location == 1));
    CHECK(isnan(odd.value) && odd.location == 1);
    CHECK_ERROR(muster_all_reduce(group, &odd, &odd, 1, MUSTER_F32_LOC, MUSTER_SUM, NULL),
                MUSTER_ERR_INVALID, "op sum does not apply to f32_loc");
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(the_nan_check_sees_a_value_with_a_location, 1) {
    muster_group *group = job_open(MUSTER_OPTIONS(.flags = MUSTER_CHECK_NAN));
    muster_f64_loc pairs[] = {{1, -1}, {NAN, 0}};
    CHECK_ERROR(muster_all_reduce(group, pairs, pairs, 2, MUSTER_F64_LOC, MUSTER_MIN, NULL),
                MUSTER_ERR_INVALID, "element 1");
    CHECK_OK(muster_group_close(group));
}
