/* Posting never blocks, nothing holds up anything else, and memory stays bounded. */
#include "base/compiler.h"
#include "support/job.h"

#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#define LARGE (64 * MU_MIB)

RANKS_TEST(small_sends_may_cross, 2) {
    muster_group *group = job_open(NULL);
    int32_t value = rank;
    CHECK_OK(muster_send(group, &value, 1, MUSTER_I32, 1 - rank, NULL));
    CHECK_OK(muster_recv(group, &value, 1, MUSTER_I32, 1 - rank, NULL));
    CHECK_EQ(value, 1 - rank);
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(large_sends_that_cross_are_named_as_a_cycle, 2) {
    muster_group *group = job_open(NULL);
    char *data = test_alloc(LARGE);
    job_sync();
    CHECK_ERROR(
        muster_send(group, data, LARGE, MUSTER_U8, 1 - rank, MUSTER_CALL(.timeout_ms = 1000)),
        MUSTER_ERR_TIMEOUT, "ranks 0-1 wait on each other in a cycle",
        "rank 0 waits in send #1 to rank 1", "rank 1 waits in send #1 to rank 0");
    muster_group_close(group);
    free(data);
}

RANKS_TEST(a_batch_that_crosses_completes, 2) {
    muster_group *group = job_open(NULL);
    char *sent = test_alloc(LARGE);
    char *received = test_alloc(LARGE);
    test_fill(sent, LARGE, rank);
    muster_transfer both[] = {{MUSTER_SEND, sent, LARGE, MUSTER_U8, 1 - rank, 0},
                              {MUSTER_RECV, received, LARGE, MUSTER_U8, 1 - rank, 0}};
    CHECK_OK(muster_batch(group, both, 2, NULL));
    CHECK(test_holds(received, LARGE, 1 - rank));
    CHECK_OK(muster_group_close(group));
    free(sent);
    free(received);
}

static void count_success(muster_status status, void *count) {
    CHECK_OK(status);
    ++*(_Atomic int *)count;
}

/* Rank 1 opens only after rank 0 has posted, and neither then calls muster until both are done. */
RANKS_TEST(posts_return_before_the_peer_exists_and_finish_in_the_background, 2) {
    muster_group *group = NULL;
    muster_work *works[2];
    char *sent = test_alloc(4 * MU_MIB);
    char *received = test_alloc(4 * MU_MIB);
    _Atomic int done = 0;
    test_fill(sent, 4 * MU_MIB, rank);
    if (rank == 1)
        job_sync();
    CHECK_OK(muster_group_open(NULL, &group));
    CHECK_OK(muster_send(group, sent, 4 * MU_MIB, MUSTER_U8, 1 - rank, MUSTER_CALL(.work = works)));
    CHECK_OK(muster_recv(group, received, 4 * MU_MIB, MUSTER_U8, 1 - rank,
                         MUSTER_CALL(.work = works + 1)));
    if (rank == 0) {
        CHECK_STATUS(muster_group_ready(group, 0), MUSTER_PENDING);
        CHECK_STATUS(muster_work_wait(works[1], 20), MUSTER_PENDING);
        job_sync();
    }
    for (int i = 0; i < 2; i++) {
        CHECK_OK(muster_work_on_done(works[i], count_success, &done));
        muster_work_release(works[i]);
    }
    while (done < 2)
        test_sleep_ms(1);
    CHECK(test_holds(received, 4 * MU_MIB, 1 - rank));
    CHECK_OK(muster_group_close(group));
    free(sent);
    free(received);
}

RANKS_TEST(a_pending_transfer_holds_up_nothing_else, 3) {
    muster_group *group = job_open(NULL);
    muster_work *stuck = NULL;
    char *data = test_alloc(MU_MIB);
    int32_t value = rank;
    if (rank == 0)
        CHECK_OK(
            muster_send(group, data, MU_MIB, MUSTER_U8, 1, MUSTER_CALL(.work = &stuck, .tag = 9)));
    for (int step = 1; step < 3; step++) {
        CHECK_OK(muster_send(group, &(int32_t){rank}, 1, MUSTER_I32, (rank + step) % 3, NULL));
        CHECK_OK(muster_recv(group, &value, 1, MUSTER_I32, (rank + 3 - step) % 3, NULL));
        CHECK_EQ(value, (rank + 3 - step) % 3);
    }
    if (rank == 0)
        CHECK_STATUS(muster_work_wait(stuck, 0), MUSTER_PENDING);
    CHECK_OK(muster_barrier(group, NULL));
    if (rank == 1)
        CHECK_OK(muster_recv(group, data, MU_MIB, MUSTER_U8, 0, MUSTER_CALL(.tag = 9)));
    CHECK_OK(muster_group_close(group));
    muster_work_release(stuck);
    free(data);
}

static size_t heap_in_use(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

/* The last message is received first, so all 160 MiB before it are unmatched at once. */
RANKS_TEST(unmatched_sends_take_bounded_memory, 2) {
    enum { MESSAGES = 20000, BYTES = 8192 };
    muster_group *group = job_open(NULL);
    char *data = test_alloc(BYTES);
    CHECK_OK(muster_barrier(group, NULL));
    size_t before = heap_in_use();
    test_fill(data, BYTES, rank);
    for (int i = 0; rank == 0 && i <= MESSAGES; i++) {
        muster_work *work = NULL;
        CHECK_OK(muster_send(group, data, BYTES, MUSTER_U8, 1,
                             MUSTER_CALL(.work = &work, .tag = i == MESSAGES)));
        muster_work_release(work);
    }
    for (int i = MESSAGES; rank == 1 && i >= 0; i--) {
        CHECK_OK(muster_recv(group, data, BYTES, MUSTER_U8, 0, MUSTER_CALL(.tag = i == MESSAGES)));
        CHECK(i % 1000 || (test_holds(data, BYTES, 0) && heap_in_use() < before + 24 * MU_MIB));
    }
    CHECK_OK(muster_group_close(group));
    free(data);
}

static muster_group *shared_group;

static void *play_ping_pong(void *arg) {
    int rank = muster_group_rank(shared_group);
    const muster_call *call = MUSTER_CALL(.tag = *(int *)arg);
    for (int64_t round = 0; round < 500; round++) {
        int64_t ball = round * 8 + call->tag;
        if (round % 2 == rank) {
            CHECK_OK(muster_send(shared_group, &ball, 1, MUSTER_I64, 1 - rank, call));
        } else {
            CHECK_OK(muster_recv(shared_group, &ball, 1, MUSTER_I64, 1 - rank, call));
            CHECK_EQ(ball, round * 8 + call->tag);
        }
    }
    return NULL;
}

RANKS_TEST(threads_share_a_group, 2) {
    pthread_t threads[4];
    int tags[] = {0, 1, 2, 3};
    shared_group = job_open(NULL);
    for (int i = 0; i < 4; i++)
        CHECK(!pthread_create(&threads[i], NULL, play_ping_pong, &tags[i]));
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
    CHECK_OK(muster_group_close(shared_group));
}
