/* Receives that leave the tag or the count open, peeking, and waiting for the first of several. */
#include "base/compiler.h"
#include "support/job.h"

#include <stdlib.h>

enum { LARGE = 100000 };

static void check_envelope(muster_envelope seen, int source, int tag, size_t count) {
    CHECK_EQ(seen.source, source);
    CHECK_EQ(seen.tag, tag);
    CHECK_EQ(seen.count, count);
    CHECK_EQ(seen.dtype, MUSTER_U8);
}

static const size_t sizes[] = {0, 5, LARGE, 9, 3000};

static void send_all_sizes(muster_group *group, int peer, int rank) {
    muster_transfer sends[MU_LENGTH(sizes)];
    for (size_t i = 0; i < MU_LENGTH(sizes); i++) {
        sends[i] = (muster_transfer){MUSTER_SEND, test_alloc(LARGE), sizes[i], MUSTER_U8,
                                     peer,        9 - (int)i};
        test_fill(sends[i].data, sizes[i], rank + i);
    }
    CHECK_OK(muster_batch(group, sends, MU_LENGTH(sends), NULL));
    for (size_t i = 0; i < MU_LENGTH(sizes); i++)
        free(sends[i].data);
}

RANKS_TEST(a_peek_tells_what_the_next_receive_gets_in_each_senders_order, 3) {
    muster_group *group = job_open(NULL);
    muster_envelope peeked, received;
    size_t next[3] = {0};
    char *data = test_alloc(LARGE);
    CHECK_STATUS(muster_peek(group, MUSTER_ANY_RANK, MUSTER_ANY_TAG, 0, &peeked), MUSTER_PENDING);
    CHECK_STATUS(muster_peek(group, 1, 4, 10, NULL), MUSTER_PENDING);
    job_sync();
    if (rank > 0)
        send_all_sizes(group, 0, rank);
    for (size_t i = 0; rank == 0 && i < 2 * MU_LENGTH(sizes); i++) {
        CHECK_OK(muster_peek(group, MUSTER_ANY_RANK, MUSTER_ANY_TAG, i % 2 ? 60000 : MUSTER_FOREVER,
                             &peeked));
        size_t number = next[peeked.source]++;
        check_envelope(peeked, peeked.source, 9 - (int)number, sizes[number]);
        CHECK_OK(muster_recv(group, data, LARGE, MUSTER_U8, i % 3 ? peeked.source : MUSTER_ANY_RANK,
                             MUSTER_CALL(.tag = MUSTER_ANY_TAG, .flags = MUSTER_ACCEPT_FEWER,
                                         .envelope = &received)));
        check_envelope(received, peeked.source, peeked.tag, peeked.count);
        CHECK(test_holds(data, received.count, received.source + number));
    }
    free(data);
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(a_message_goes_to_the_first_receive_that_fits, 2) {
    static const int posted[][2] = {{1, 7},
                                    {MUSTER_ANY_RANK, MUSTER_ANY_TAG},
                                    {1, 5},
                                    {1, MUSTER_ANY_TAG},
                                    {MUSTER_ANY_RANK, 5}};
    static const int sent_tags[] = {5, 5, 5, 7, 5}, expected[] = {3, 0, 1, 2, 4};
    muster_group *group = job_open(NULL);
    muster_work *works[MU_LENGTH(posted)] = {0};
    int32_t got[MU_LENGTH(posted)];
    for (size_t i = 0; i < MU_LENGTH(posted) && rank == 0; i++)
        CHECK_OK(muster_recv(group, &got[i], 1, MUSTER_I32, posted[i][0],
                             MUSTER_CALL(.tag = posted[i][1], .work = &works[i])));
    job_sync();
    for (int32_t i = 0; i < (int)MU_LENGTH(sent_tags) && rank == 1; i++)
        CHECK_OK(muster_send(group, &i, 1, MUSTER_I32, 0, MUSTER_CALL(.tag = sent_tags[i])));
    CHECK_OK(muster_group_close(group));
    for (size_t i = 0; i < MU_LENGTH(posted) && rank == 0; i++) {
        CHECK_EQ(got[i], expected[i]);
        muster_work_release(works[i]);
    }
}

RANKS_TEST(any_tag_still_checks_the_count, 2) {
    muster_group *group = job_open(NULL);
    int32_t data[2] = {0};
    if (rank == 1)
        CHECK_OK(muster_send(group, data, 1, MUSTER_I32, 0, MUSTER_CALL(.tag = 3)));
    else
        CHECK_ERROR(muster_recv(group, data, 2, MUSTER_I32, 1, MUSTER_CALL(.tag = MUSTER_ANY_TAG)),
                    MUSTER_ERR_MISMATCH, "rank 1 sent 1 x i32, but rank 0 expected 2 x i32");
    job_sync();
    muster_group_close(group);
}

RANKS_TEST(a_peek_for_nothing_is_diagnosed_and_frees_one_with_a_wait_ms, 2) {
    job_sync();
    muster_group *group = job_open(MUSTER_OPTIONS(.timeout_ms = 2000));
    CHECK_ERROR(muster_peek(group, 1 - rank, MUSTER_ANY_TAG, rank ? 600000 : MUSTER_FOREVER, NULL),
                MUSTER_ERR_TIMEOUT, "peek #1 from rank 1 (any tag)",
                "rank 1 is alive but has not posted the matching send");
    job_sync();
    muster_group_close(group);
}

static void answer_out_of_order(int rank, int groups_used) {
    muster_group *groups[] = {job_open(NULL), job_open(MUSTER_OPTIONS(.name = "other"))};
    static const size_t order[] = {2, 0, 3, 1};
    muster_work *works[4] = {0};
    char bytes[4] = {0};
    size_t index = 0;
    for (int i = 0; i < 4 && rank == 0; i++)
        CHECK_OK(muster_recv(groups[i % groups_used], &bytes[i], 1, MUSTER_U8, 1,
                             MUSTER_CALL(.tag = i, .work = &works[i])));
    for (size_t i = 0; i < 4; i++) {
        if (rank == 0)
            CHECK(muster_work_wait_any(works, 4, 3, &index) == MUSTER_PENDING && index == 4);
        job_sync();
        muster_group *group = groups[order[i] % groups_used];
        if (rank == 1) {
            CHECK_OK(
                i < 3 ? muster_send(group, "x", 1, MUSTER_U8, 0, MUSTER_CALL(.tag = (int)order[i]))
                      : muster_group_abort(group, "no more"));
            continue;
        }
        CHECK_STATUS(muster_work_wait_any(works, 4, MUSTER_FOREVER, &index),
                     i < 3 ? MUSTER_OK : MUSTER_ERR_ABORTED);
        CHECK(index == order[i] && bytes[index] == (i < 3 ? 'x' : 0));
        muster_work_release(works[index]);
        works[index] = NULL;
    }
    CHECK_ERROR(muster_work_wait_any(works, 4, 0, &index), MUSTER_ERR_INVALID, "no work");
    job_sync();
    muster_group_close(groups[0]);
    muster_group_close(groups[1]);
}

RANKS_TEST(wait_any_gives_each_work_as_it_ends, 2) {
    answer_out_of_order(rank, 1);
}

RANKS_TEST(and_so_it_does_across_groups, 2) {
    answer_out_of_order(rank, 2);
}

RANKS_TEST(private_tags_match_only_each_other, 1) {
    muster_group *group = job_open(NULL);
    muster_envelope seen;
    muster_work *open = NULL;
    char public = 0, private = 0;
    const muster_call *hidden =
        MUSTER_CALL(.tag = 3, .flags = MUSTER_PRIVATE_TAG, .envelope = &seen);
    const muster_transfer send = {MUSTER_SEND, "p", 1, MUSTER_U8, rank, 3};
    CHECK_OK(muster_batch(group, &send, 1, MUSTER_CALL(.flags = MUSTER_PRIVATE_TAG)));
    CHECK_STATUS(muster_peek(group, rank, MUSTER_ANY_TAG, 1, NULL), MUSTER_PENDING);
    CHECK_STATUS(muster_peek(group, rank, 3, 1, NULL), MUSTER_PENDING);
    CHECK_OK(muster_recv(group, &public, 1, MUSTER_U8, rank,
                         MUSTER_CALL(.tag = MUSTER_ANY_TAG, .work = &open)));
    CHECK_OK(muster_batch(group, &send, 1, MUSTER_CALL(.flags = MUSTER_PRIVATE_TAG)));
    CHECK_OK(muster_send(group, "u", 1, MUSTER_U8, rank, MUSTER_CALL(.tag = 3)));
    CHECK_OK(muster_work_wait(open, MUSTER_FOREVER));
    for (int i = 0; i < 2; i++)
        CHECK_OK(muster_recv(group, &private, 1, MUSTER_U8, rank, hidden));
    CHECK(public == 'u' && private == 'p');
    check_envelope(seen, rank, 3, 1);
    CHECK_ERROR(muster_barrier(group, MUSTER_CALL(.flags = MUSTER_PRIVATE_TAG)), MUSTER_ERR_INVALID,
                "is for transfers");
    muster_work_release(open);
    CHECK_OK(muster_group_close(group));
}
