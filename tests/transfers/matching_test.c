/* Which receive gets which send, and what happens when they disagree. */
#include "base/compiler.h"
#include "support/job.h"

#include <stdlib.h>
#include <string.h>

static const size_t sizes[] = {0, 1, 24, 25, 4096, 8192, 8193, 100000, 3 * MU_MIB + 5};

RANKS_TEST(a_first_transfer_is_whole_when_its_wait_returns, 2) {
    muster_group *group = NULL;
    muster_work *work = NULL;
    char *data = test_alloc(MU_MIB);
    CHECK_OK(muster_group_open(NULL, &group));
    if (rank == 0) {
        test_fill(data, MU_MIB, 1);
        CHECK_OK(muster_send(group, data, MU_MIB, MUSTER_U8, 1, MUSTER_CALL(.work = &work)));
    } else {
        CHECK_OK(muster_recv(group, data, MU_MIB, MUSTER_U8, 0, MUSTER_CALL(.work = &work)));
    }
    CHECK_OK(muster_work_wait(work, MUSTER_FOREVER));
    CHECK(test_holds(data, MU_MIB, 1));
    muster_work_release(work);
    CHECK_OK(muster_group_close(group));
    free(data);
}

static size_t sent_count;
static size_t expected_count;

static void transfer_unequal_counts(int rank) {
    muster_group *group = job_open(NULL);
    size_t bytes = (MU_MAX(sent_count, expected_count) + 1) * sizeof(float);
    float *data = test_alloc(bytes);
    test_fill(data, bytes, rank);
    muster_status status = rank == 0
                               ? muster_send(group, data, sent_count, MUSTER_F32, 1, NULL)
                               : muster_recv(group, data, expected_count, MUSTER_F32, 0, NULL);
    if (rank == 0 && status == MUSTER_OK)
        status = muster_barrier(group, NULL);
    CHECK_ERROR(status, MUSTER_ERR_MISMATCH, "rank 0 sent 3", "rank 1 expected");
    CHECK_TEXT(muster_last_error(), expected_count < sent_count ? "expected 2" : "expected 5");
    CHECK(test_holds(data, bytes, rank));
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_MISMATCH);
    free(data);
}

TEST(another_count_is_a_mismatch_and_nothing_is_written) {
    for (size_t scale = 1; scale <= 100000; scale *= 100000) {
        for (size_t expected = 2; expected <= 5; expected += 3) {
            sent_count = 3 * scale;
            expected_count = expected * scale;
            job_run(2, transfer_unequal_counts);
        }
    }
}

RANKS_TEST(a_receive_may_accept_fewer_elements_but_not_more, 2) {
    enum { ROOM = 4 * MU_MIB };
    muster_group *group = job_open(NULL);
    muster_call fewer = *MUSTER_CALL(.flags = MUSTER_ACCEPT_FEWER);
    char *data = test_alloc(ROOM);
    CHECK_ERROR(muster_barrier(group, &fewer), MUSTER_ERR_INVALID, "lone recv");
    for (size_t i = 0; i < MU_LENGTH(sizes); i++) {
        test_fill(data + sizes[i], ROOM - sizes[i], rank);
        test_fill(data, sizes[i], rank);
        CHECK_OK(rank == 0 ? muster_send(group, data, sizes[i], MUSTER_U8, 1, NULL)
                           : muster_recv(group, data, ROOM, MUSTER_U8, 0, &fewer));
        CHECK(test_holds(data, sizes[i], 0));
        CHECK(test_holds(data + sizes[i], ROOM - sizes[i], rank));
    }
    CHECK_OK(muster_barrier(group, NULL));
    CHECK_ERROR(rank == 0 ? muster_send(group, data, ROOM, MUSTER_U8, 1, NULL)
                          : muster_recv(group, data, ROOM - 1, MUSTER_U8, 0, &fewer),
                MUSTER_ERR_MISMATCH, "rank 0 sent", "rank 1 expected");
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_MISMATCH);
    free(data);
}

RANKS_TEST(tags_match_out_of_order_at_every_size, 2) {
    muster_group *group = job_open(NULL);
    char *data[MU_LENGTH(sizes)];
    for (size_t i = 0; i < MU_LENGTH(sizes); i++) {
        int tag = (int)(rank == 0 ? i : MU_LENGTH(sizes) - 1 - i);
        muster_work *work = NULL;
        data[i] = test_alloc(sizes[tag]);
        if (rank == 0) {
            test_fill(data[i], sizes[tag], tag);
            CHECK_OK(muster_send(group, data[i], sizes[tag], MUSTER_U8, 1,
                                 MUSTER_CALL(.tag = tag, .work = &work)));
            muster_work_release(work);
        } else {
            CHECK_OK(
                muster_recv(group, data[i], sizes[tag], MUSTER_U8, 0, MUSTER_CALL(.tag = tag)));
            CHECK(test_holds(data[i], sizes[tag], tag));
        }
    }
    CHECK_OK(muster_group_close(group));
    for (size_t i = 0; i < MU_LENGTH(sizes); i++)
        free(data[i]);
}

RANKS_TEST(a_receive_from_any_rank_completes_by_polling_and_tells_the_sender, 4) {
    muster_group *group = job_open(NULL);
    int32_t value = 100 + rank;
    int heard = 0;
    if (rank > 0)
        CHECK_OK(muster_send(group, &value, 1, MUSTER_I32, 0, NULL));
    for (int i = 0; rank == 0 && i < 3; i++) {
        muster_work *work = NULL;
        int source = -1;
        CHECK_OK(muster_recv(group, &value, 1, MUSTER_I32, MUSTER_ANY_RANK,
                             MUSTER_CALL(.work = &work, .source = &source)));
        while (muster_work_wait(work, 0) == MUSTER_PENDING)
            test_sleep_ms(1);
        CHECK_OK(muster_work_wait(work, 0));
        CHECK_EQ(value, 100 + source);
        heard |= 1 << source;
        muster_work_release(work);
    }
    CHECK_EQ(heard, rank == 0 ? 14 : 0);
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(of_a_named_and_an_any_receive_the_first_posted_wins, 2) {
    muster_group *group = job_open(NULL);
    int32_t values[4] = {0};
    for (int i = 0; rank == 1 && i < 4; i++) {
        muster_work *work = NULL;
        CHECK_OK(muster_recv(group, &values[i], 1, MUSTER_I32, i % 3 ? 0 : MUSTER_ANY_RANK,
                             MUSTER_CALL(.work = &work)));
        muster_work_release(work);
    }
    job_sync();
    for (int32_t i = 0; rank == 0 && i < 4; i++)
        CHECK_OK(muster_send(group, &i, 1, MUSTER_I32, 1, NULL));
    CHECK_OK(muster_group_close(group));
    for (int i = 0; rank == 1 && i < 4; i++)
        CHECK_EQ(values[i], i);
}

RANKS_TEST(a_rank_sends_to_itself, 2) {
    muster_group *group = job_open(NULL);
    for (size_t i = 0; i < MU_LENGTH(sizes); i++) {
        char *sent = test_alloc(sizes[i]);
        char *received = test_alloc(sizes[i]);
        muster_work *work = NULL;
        int source = -1;
        test_fill(sent, sizes[i], i);
        CHECK_OK(muster_send(group, sent, sizes[i], MUSTER_U8, rank, MUSTER_CALL(.work = &work)));
        CHECK_OK(muster_recv(group, received, sizes[i], MUSTER_U8, MUSTER_ANY_RANK,
                             MUSTER_CALL(.source = &source)));
        CHECK_OK(muster_work_wait(work, MUSTER_FOREVER));
        CHECK(source == rank && test_holds(received, sizes[i], i));
        muster_work_release(work);
        free(sent);
        free(received);
    }
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(bad_arguments_are_refused_and_leave_the_group_whole, 1) {
    muster_group *group = job_open(NULL);
    muster_work *work = (muster_work *)group;
    int32_t value = 7;
    CHECK_ERROR(muster_send(group, &value, 1, MUSTER_I32, 1, MUSTER_CALL(.work = &work)),
                MUSTER_ERR_INVALID, "send on group \"world\"", "peer is rank 1");
    CHECK(!work);
    CHECK_ERROR(muster_send(group, &value, 1, MUSTER_I32, MUSTER_ANY_RANK, NULL),
                MUSTER_ERR_INVALID, "peer");
    CHECK_ERROR(muster_recv(group, NULL, 1, MUSTER_I32, 0, NULL), MUSTER_ERR_INVALID, "NULL");
    CHECK_ERROR(muster_send(group, &value, 1, MUSTER_I32, 0, MUSTER_CALL(.tag = -1)),
                MUSTER_ERR_INVALID, "tag");
    CHECK_ERROR(muster_send(group, &value, 1, MUSTER_I32, 0, MUSTER_CALL(.stream = &value)),
                MUSTER_ERR_INVALID, "stream");
    CHECK_ERROR(muster_barrier(group, MUSTER_CALL(.tag = 1)), MUSTER_ERR_INVALID, "tag");
    muster_transfer pair[] = {{MUSTER_SEND, &value, 1, MUSTER_I32, 0, 0},
                              {MUSTER_RECV, &value, 1, MUSTER_I32, 5, 0}};
    CHECK_ERROR(muster_batch(group, pair, 2, NULL), MUSTER_ERR_INVALID, "entry 1", "rank 5");
    CHECK_OK(muster_batch(group, NULL, 0, NULL));
    CHECK_OK(muster_group_close(group));
}
