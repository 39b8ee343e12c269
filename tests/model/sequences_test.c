#include "model/model.h"
#include "model/serial.h"
#include "support/job.h"

#include <stdlib.h>
#include <string.h>

static const model_target host;

#define SEQUENCE_TEST(ranks, steps)     \
    TEST(sequence_on_##ranks##_ranks) { \
        model_run(&host, ranks, steps); \
    }

SEQUENCE_TEST(1, 400)
SEQUENCE_TEST(2, 700)
SEQUENCE_TEST(3, 300)
SEQUENCE_TEST(4, 200)
SEQUENCE_TEST(5, 100)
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

static void check_small_floats(int rank) {
    (void)rank;
    muster_group *group = job_open(NULL);
    for (size_t count = 1; count < 100000; count *= 40) {
        check_rounding(group, MUSTER_F16, 8192, count);
        check_rounding(group, MUSTER_BF16, 1024, count);
        check_rounding(group, MUSTER_F8E4M3, 64, count);
        check_rounding(group, MUSTER_F8E5M2, 32, count);
    }
    CHECK_OK(muster_group_close(group));
}

TEST(small_floats_round_once) {
    job_run(5, check_small_floats);
}

/* ---- Across pretended machines ---- */

static const char *placement;
static void (*placed_body)(int rank);

static void probe_ucx(int rank) {
    (void)rank;
    char found[512];
    *(bool *)job_shared() = muster_probe("ucx", found, sizeof found) == MUSTER_OK;
}

static void take_place(int rank) {
    setenv("MUSTER_HOST_ID", (char[]){placement[rank], '\0'}, 1);
    placed_body(rank);
}

/* `machines` has a letter for each rank. */
static void run_placed(const char *machines, void (*body)(int rank)) {
    job_run(1, probe_ucx);
    if (!*(bool *)job_shared())
        test_skip("UCX is not installed");
    placement = machines;
    placed_body = body;
    job_run((int)strlen(machines), take_place);
}

static void take_steps(int rank) {
    muster_group *group = job_open(MUSTER_OPTIONS(.timeout_ms = 60000));
    for (int peer = 0; peer < job_size(); peer++)
        CHECK(placement[peer] == placement[rank] ||
              !strcmp(muster_group_transport(group, peer), "ucx"));
    model_run_on(group, &(model_target){.any_order = true}, 70);
    CHECK_OK(muster_group_close(group));
}

TEST(sequence_with_a_machine_for_each_rank) {
    run_placed("abc", take_steps);
}

TEST(sequence_on_two_equal_machines) {
    run_placed("aabb", take_steps);
}

TEST(sequence_on_uneven_interleaved_machines) {
    run_placed("abacaba", take_steps);
}

TEST(the_same_bits_across_machines) {
    run_placed("abcab", check_same_bits);
}

TEST(small_floats_round_once_across_machines) {
    run_placed("aabcb", check_small_floats);
}
