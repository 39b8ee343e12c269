/* Ranks that disagree on a call: every rank hears who differs, in what, and in which call. */
#include "collectives/sums.h"

enum { RANKS = 4, GUARD = 256 };

typedef struct disagreement {
    muster_collective usual;
    muster_collective odd;
    const char *odd_says;
    const char *others_say;
} disagreement;

static disagreement posed;
static int odd_rank;

/* A rank whose part was over before the others looked hears at its next call. */
static void expect_mismatch(muster_group *group, muster_status status) {
    if (status == MUSTER_OK)
        status = muster_barrier(group, NULL);
    CHECK_STATUS(status, MUSTER_ERR_MISMATCH);
}

static void leave(muster_group *group) {
    CHECK_STATUS(muster_barrier(group, NULL), MUSTER_ERR_MISMATCH);
    job_sync();
    muster_group_close(group);
}

static muster_status call(muster_group *group, const muster_collective *c, void *in, void *out) {
    if (c->kind == MUSTER_BROADCAST)
        return muster_broadcast(group, out, c->count, c->dtype, c->root, NULL);
    if (c->kind == MUSTER_REDUCE)
        return muster_reduce(group, in, out, c->count, c->dtype, c->op, c->root, NULL);
    if (c->kind == MUSTER_ALL_GATHER)
        return muster_all_gather(group, in, out, c->count, c->dtype, NULL);
    if (c->kind == MUSTER_ALL_TO_ALL)
        return muster_all_to_all(group, in, out, c->count, c->dtype, NULL);
    return muster_all_reduce(group, in, out, c->count, c->dtype, c->op, NULL);
}

static void disagree(int rank) {
    muster_group *group = job_open(MUSTER_OPTIONS(.name = "dp"));
    check_sum(group, 3);
    check_sum(group, 3);
    const muster_collective *mine = rank == odd_rank ? &posed.odd : &posed.usual;
    bool has_blocks = mine->kind == MUSTER_ALL_GATHER || mine->kind == MUSTER_ALL_TO_ALL;
    size_t bytes = mine->count * muster_dtype_size(mine->dtype) * (has_blocks ? RANKS : 1);
    char *in = test_alloc(bytes), *out = test_alloc(bytes + GUARD);
    test_fill(out + bytes, GUARD, 1);

    muster_status status = call(group, mine, in, out);
    bool needs_everyone =
        mine->kind != MUSTER_BROADCAST && (mine->kind != MUSTER_REDUCE || mine->root == rank);
    CHECK(status != MUSTER_OK || !needs_everyone || mine->count == 0);
    expect_mismatch(group, status);
    CHECK_TEXT(muster_last_error(), "#3", "\"dp\"", posed.odd_says, posed.others_say);
    CHECK(test_holds(out + bytes, GUARD, 1));
    leave(group);
    free(in);
    free(out);
}

static void run(int odd, disagreement d) {
    odd_rank = odd;
    posed = d;
    job_run(RANKS, disagree);
}

#define CALL(what, elements, ...) \
    ((muster_collective){.kind = MUSTER_##what, .count = (elements), .dtype = __VA_ARGS__})

TEST(another_count) {
    run(2, (disagreement){CALL(ALL_REDUCE, 1024, MUSTER_F32), CALL(ALL_REDUCE, 512, MUSTER_F32),
                          "all_reduce #3 on group \"dp\": rank 2 passed 512 x f32",
                          "ranks 0-1,3 passed 1024 x f32"});
}

TEST(a_count_that_picks_another_algorithm) {
    run(0, (disagreement){CALL(ALL_REDUCE, 2, MUSTER_F32), CALL(ALL_REDUCE, 3000000, MUSTER_F32),
                          "rank 0 passed 3000000 x f32", "ranks 1-3 passed 2 x f32"});
    run(3, (disagreement){CALL(ALL_REDUCE, 3000000, MUSTER_F32), CALL(ALL_REDUCE, 2, MUSTER_F32),
                          "rank 3 passed 2 x f32", "ranks 0-2 passed 3000000 x f32"});
}

TEST(an_empty_buffer_on_one_rank) {
    run(1, (disagreement){CALL(ALL_GATHER, 5, MUSTER_I64), CALL(ALL_GATHER, 0, MUSTER_I64),
                          "rank 1 passed 0 x i64", "passed 5 x i64"});
}

TEST(another_type_of_the_same_size) {
    run(1, (disagreement){CALL(BROADCAST, 8, MUSTER_I32), CALL(BROADCAST, 8, MUSTER_F32),
                          "rank 1 passed 8 x f32", "passed 8 x i32"});
    run(0, (disagreement){CALL(BROADCAST, 500000, MUSTER_F32), CALL(BROADCAST, 500000, MUSTER_I32),
                          "rank 0 passed 500000 x i32", "passed 500000 x f32"});
}

TEST(another_op) {
    run(3, (disagreement){CALL(ALL_REDUCE, 9, MUSTER_F32),
                          CALL(ALL_REDUCE, 9, MUSTER_F32, .op = MUSTER_MAX), "rank 3 passed op max",
                          "sum"});
}

TEST(another_root) {
    run(2, (disagreement){CALL(BROADCAST, 9, MUSTER_U8), CALL(BROADCAST, 9, MUSTER_U8, .root = 2),
                          "rank 2 passed root", "ranks 0-1,3 passed root"});
    run(0, (disagreement){CALL(REDUCE, 9, MUSTER_U8), CALL(REDUCE, 9, MUSTER_U8, .root = 1),
                          "rank 0 passed root", "ranks 1-3 passed root"});
}

/* Each rank waits for a root that is itself waiting, so no data ever arrives to be checked. */
TEST(nobody_is_the_root) {
    run(0, (disagreement){CALL(BROADCAST, 9, MUSTER_U8), CALL(BROADCAST, 9, MUSTER_U8, .root = 1),
                          "rank 0 passed root", "ranks 1-3 passed root"});
}

TEST(another_collective) {
    run(1, (disagreement){CALL(ALL_REDUCE, 4, MUSTER_F32), CALL(ALL_GATHER, 4, MUSTER_F32),
                          "rank 1 called all_gather", "called all_reduce"});
    run(2, (disagreement){CALL(ALL_TO_ALL, 70000, MUSTER_F32),
                          CALL(BROADCAST, 70000, MUSTER_F32, .root = 2), "rank 2 called broadcast",
                          "called all_to_all"});
}

RANKS_TEST(a_send_into_another_type, 2) {
    muster_group *group = job_open(NULL);
    int32_t data[3] = {0};
    if (rank == 0)
        expect_mismatch(group, muster_send(group, data, 3, MUSTER_I32, 1, NULL));
    else
        CHECK_STATUS(muster_recv(group, data, 3, MUSTER_F32, 0, NULL), MUSTER_ERR_MISMATCH);
    CHECK_TEXT(muster_last_error(), "rank 0", "3 x i32", "rank 1", "3 x f32");
    leave(group);
}

RANKS_TEST(other_counts_with_the_same_total, RANKS) {
    muster_group *group = job_open(NULL);
    size_t usual[RANKS] = {1, 2, 3, 4}, odd[RANKS] = {2, 1, 3, 4};
    float in[4] = {0}, out[10];
    CHECK_ERROR(muster_all_gather_v(group, in, out, rank == 2 ? odd : usual, MUSTER_F32, NULL),
                MUSTER_ERR_MISMATCH, "all_gather_v #1", "rank 2 passed", "counts");
    leave(group);
}

RANKS_TEST(a_pair_disagrees_in_all_to_all_v, RANKS) {
    muster_group *group = job_open(NULL);
    size_t sent[RANKS] = {2, 2, 2, 2}, expected[RANKS] = {2, 2, 2, 2};
    if (rank == 1)
        sent[3] = 5;
    float in[11] = {0}, out[8 + 3] = {[8] = 7};
    muster_status status = muster_all_to_all_v(group, in, sent, out, expected, MUSTER_F32, NULL);
    CHECK(rank != 3 || status != MUSTER_OK);
    expect_mismatch(group, status);
    CHECK_TEXT(muster_last_error(), "all_to_all_v #1", "rank 1", "rank 3", "5 x f32", "2 x f32");
    CHECK(out[8] == 7);
    leave(group);
}

RANKS_TEST(a_mismatch_fails_the_handles_behind_it, RANKS) {
    muster_group *group = job_open(NULL);
    float data[3][8] = {{0}};
    muster_work *works[3] = {NULL};
    muster_status posts[3];
    for (int i = 0; i < 3; i++)
        posts[i] = muster_all_reduce(group, data[i], data[i], i == 1 && rank == 3 ? 7 : 8,
                                     MUSTER_F32, MUSTER_SUM, MUSTER_CALL(.work = &works[i]));
    for (int i = 1; i < 3; i++)
        CHECK_STATUS(posts[i] ? posts[i] : muster_work_wait(works[i], MUSTER_FOREVER),
                     MUSTER_ERR_MISMATCH);
    CHECK_ERROR(muster_group_flush(group), MUSTER_ERR_MISMATCH, "#2", "rank 3 passed 7 x f32");
    for (int i = 0; i < 3; i++)
        muster_work_release(works[i]);
    leave(group);
}
