#include "model/model.h"
#include "model/serial.h"
#include "support/job.h"

#include <stdlib.h>

static const model_target host;

#define SEQUENCE_TEST(ranks, steps)     \
    TEST(sequence_on_##ranks##_ranks) { \
        model_run(&host, ranks, steps); \
    }

SEQUENCE_TEST(1, 400)
SEQUENCE_TEST(2, 1000)
SEQUENCE_TEST(3, 400)
SEQUENCE_TEST(4, 300)
SEQUENCE_TEST(5, 150)
SEQUENCE_TEST(6, 120)
SEQUENCE_TEST(7, 100)
SEQUENCE_TEST(8, 100)
SEQUENCE_TEST(9, 100)

TEST(sequence_with_values_that_are_exact_in_any_order) {
    model_run(&(model_target){.any_order = true, .ordered_transfers = true}, 5, 100);
}

static void check_same_bits(int rank) {
    (void)rank;
    muster_group *group = job_open(NULL);
    model_check_same_bits(group, &host);
    CHECK_OK(muster_group_close(group));
}

TEST(every_rank_gets_the_same_bits_whatever_the_length) {
    job_run(3, check_same_bits);
    job_run(7, check_same_bits);
}

static void check_and_clear(void *data, size_t count, muster_dtype dtype, uint64_t expected) {
    for (size_t i = 0; i < count; i++) {
        CHECK_EQ(serial_get(data, i, dtype), expected);
        serial_put(data, i, dtype, 0);
    }
}

/* One rank passes a number whose next neighbour is 8 away, and four others pass 2 each. Rounding
 * after each addition would lose them all; rounding once gives the neighbour. */
static void check_rounding(muster_group *group, muster_dtype dtype, double large, size_t count) {
    int rank = muster_group_rank(group);
    void *in = test_alloc(5 * count * serial_size(dtype)),
         *out = test_alloc(5 * count * serial_size(dtype));
    uint64_t large_bits = serial_encode(large, dtype), small_bits = serial_encode(2, dtype);
    for (size_t i = 0; i < 5 * count; i++)
        serial_put(in, i, dtype, i % 5 == (size_t)rank ? large_bits : small_bits);
    CHECK_OK(muster_all_reduce(group, in, out, 5 * count, dtype, MUSTER_SUM, NULL));
    check_and_clear(out, 5 * count, dtype, large_bits + 1);
    CHECK_OK(muster_reduce_scatter(group, in, out, count, dtype, MUSTER_SUM, NULL));
    check_and_clear(out, count, dtype, large_bits + 1);
    CHECK_OK(muster_reduce(group, in, out, 5 * count, dtype, MUSTER_SUM, 3, NULL));
    check_and_clear(out, rank == 3 ? 5 * count : 0, dtype, large_bits + 1);
    free(in);
    free(out);
}

RANKS_TEST(small_floats_round_once, 5) {
    muster_group *group = job_open(NULL);
    for (size_t count = 1; count < 100000; count *= 40) {
        check_rounding(group, MUSTER_F16, 8192, count);
        check_rounding(group, MUSTER_BF16, 1024, count);
        check_rounding(group, MUSTER_F8E4M3, 64, count);
        check_rounding(group, MUSTER_F8E5M2, 32, count);
    }
    CHECK_OK(muster_group_close(group));
}
