/* The property and chaos suites on machines of different sizes, whose ranks are not in a row. */
#include "base/compiler.h"
#include "chaos/chaos.h"
#include "collectives/sums.h"
#include "model/model.h"
#include "network/machines.h"

#include <malloc.h>
#include <string.h>

static void follow_model(int rank) {
    (void)rank;
    const model_target target = {.any_order = true};
    muster_group *group = job_open(NULL);
    model_run_on(group, &target, 120);
    model_check_same_bits(group, &target);
    CHECK_OK(muster_group_close(group));
}

#define PLACEMENT_TEST(placement)               \
    TEST(sequence_on_##placement) {             \
        machines_need_ucx();                    \
        machines_run(#placement, follow_model); \
    }

PLACEMENT_TEST(ab)
PLACEMENT_TEST(abb)
PLACEMENT_TEST(abacba)
PLACEMENT_TEST(abcdebf)

TEST(chaos_with_a_machine_for_each_rank) {
    machines_need_ucx();
    setenv("TEST_RANKS_PER_HOST", "1", 1);
    chaos_run(&(chaos_target){0}, 12);
}

TEST(chaos_with_two_ranks_on_a_machine) {
    machines_need_ucx();
    setenv("TEST_RANKS_PER_HOST", "2", 1);
    chaos_run(&(chaos_target){0}, 12);
}

MACHINES_TEST(each_peer_has_its_transport, "aba") {
    static const char *const expected[3][3] = {
        {"self", "ucx", "shm"}, {"ucx", "self", "ucx"}, {"shm", "ucx", "self"}};
    muster_group *group = job_open(NULL);
    for (int peer = 0; peer < 3; peer++)
        CHECK_TEXT(muster_group_transport(group, peer), expected[rank][peer]);
    CHECK_OK(muster_group_close(group));
}

static void check_blocks(const char *data, size_t bytes, uint64_t first_seed) {
    for (int peer = 0; peer < job_size(); peer++)
        CHECK(test_holds(data + peer * bytes, bytes, first_seed + peer));
}

static void reduce_onto_first_block(muster_group *group, uint8_t *data, size_t bytes) {
    size_t rank = muster_group_rank(group), size = muster_group_size(group);
    for (size_t i = 0; i < size * bytes; i++)
        data[i] = i % 251 + rank;
    CHECK_OK(muster_reduce_scatter(group, data, data, bytes, MUSTER_U8, MUSTER_SUM, NULL));
    for (size_t i = 0; i < bytes; i++)
        CHECK_EQ(data[i], (uint8_t)((rank * bytes + i) % 251 * size + size * (size - 1) / 2));
}

static void use_first_block_as_lone_one(int rank) {
    int root = job_size() / 2;
    muster_group *group = job_open(NULL);
    for (size_t bytes = 11; bytes < 2 * MU_MIB; bytes *= 330) {
        char *data = test_alloc(4 * bytes);
        test_fill(data, bytes, 10 + rank);
        CHECK_OK(muster_all_gather(group, data, data, bytes, MUSTER_U8, NULL));
        check_blocks(data, bytes, 10);
        CHECK_OK(muster_scatter(group, data, data, bytes, MUSTER_U8, root, NULL));
        CHECK(test_holds(data, bytes, 10 + rank));
        test_fill(data, bytes, 20 + rank);
        CHECK_OK(muster_gather(group, data, data, bytes, MUSTER_U8, root, NULL));
        if (rank == root)
            check_blocks(data, bytes, 20);
        reduce_onto_first_block(group, (uint8_t *)data, bytes);
        free(data);
    }
    CHECK_OK(muster_group_close(group));
}

TEST(a_lone_block_may_be_the_first_of_the_whole) {
    machines_need_ucx();
    machines_run("abab", use_first_block_as_lone_one);
    machines_run("ab", use_first_block_as_lone_one);
}

static size_t allocated_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

MACHINES_TEST(scratch_memory_does_not_grow_with_the_buffer, "aab") {
    muster_group *group = job_open(NULL);
    check_sum(group, 4 * MU_MIB);
    size_t before = allocated_bytes();
    check_sum(group, 12 * MU_MIB + 1);
    CHECK(allocated_bytes() < before + 4 * MU_MIB);
    CHECK_OK(muster_group_close(group));
}

MACHINES_TEST(a_burst_of_barriers_keeps_its_place_among_sums, "abcab") {
    enum { CALLS = 500, SUM_EVERY = 150 };
    int32_t values[CALLS];
    muster_group *group = job_open(NULL);
    for (int call = 0; call < CALLS; call++) {
        muster_work *work = NULL;
        values[call] = call;
        if (call % SUM_EVERY == 0)
            CHECK_OK(muster_all_reduce(group, &values[call], &values[call], 1, MUSTER_I32,
                                       MUSTER_SUM, MUSTER_CALL(.work = &work)));
        else
            CHECK_OK(muster_barrier(group, MUSTER_CALL(.work = &work)));
        muster_work_release(work);
    }
    CHECK_OK(muster_group_close(group));
    for (int call = 0; call < CALLS; call += SUM_EVERY)
        CHECK_EQ(values[call], 5 * call);
}

/* One rank's call would go in stages, and the others' would be over with the opening. */
static void take_different_ways(int rank) {
    size_t count = rank == 3 ? MU_MIB : 1;
    float *data = test_alloc(count * sizeof *data);
    muster_group *group = job_open(NULL);
    CHECK_ERROR(muster_all_reduce(group, data, data, count, MUSTER_F32, MUSTER_SUM, NULL),
                MUSTER_ERR_MISMATCH, "rank 3 passed 1048576 x f32");
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_MISMATCH);
    free(data);
}

/* It also ends endpoints that are still connecting, which UCX 1.13 survives only some of the time
 * if it has begun a handshake of its own. */
TEST(ranks_that_would_take_different_ways_see_the_mismatch) {
    machines_need_ucx();
    for (int run = 0; run < test_knob("TEST_RUNS", 10); run++)
        machines_run("abcab", take_different_ways);
}

/* Two ranks skip the opening, and in most of these a rank only sends or only receives. */
enum {
    BARRIER,
    BROADCAST_0,
    BROADCAST_1,
    GATHER_0,
    GATHER_1,
    SCATTER_0,
    REDUCE_0,
    ALL_GATHER,
    PAIR_CALLS
};
static int calls_of_pair[2];
static size_t pair_bytes;

static muster_status make_call(muster_group *group, int call, char *in, char *out) {
    switch (call) {
    case BROADCAST_0:
    case BROADCAST_1:
        return muster_broadcast(group, out, pair_bytes, MUSTER_U8, call - BROADCAST_0, NULL);
    case GATHER_0:
    case GATHER_1:
        return muster_gather(group, in, out, pair_bytes, MUSTER_U8, call - GATHER_0, NULL);
    case SCATTER_0:
        return muster_scatter(group, in, out, pair_bytes, MUSTER_U8, 0, NULL);
    case REDUCE_0:
        return muster_reduce(group, in, out, pair_bytes, MUSTER_U8, MUSTER_SUM, 0, NULL);
    case ALL_GATHER:
        return muster_all_gather(group, in, out, pair_bytes, MUSTER_U8, NULL);
    default:
        return muster_barrier(group, NULL);
    }
}

static void differ_in_pair(int rank) {
    char *in = test_alloc(2 * pair_bytes), *out = test_alloc(2 * pair_bytes);
    muster_group *group = job_open(NULL);
    CHECK_STATUS(make_call(group, calls_of_pair[rank], in, out), MUSTER_ERR_MISMATCH);
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_MISMATCH);
    free(in);
    free(out);
}

TEST(neither_of_two_ranks_finishes_a_call_that_the_other_did_not_make) {
    machines_need_ucx();
    for (int run = 0; run < 2 * PAIR_CALLS; run++) {
        calls_of_pair[run % 2] = run / 2;
        calls_of_pair[1 - run % 2] = (run / 2 + 1) % PAIR_CALLS;
        pair_bytes = run % 3 ? 8 : 100 * MU_KIB;
        machines_run("ab", differ_in_pair);
    }
}
