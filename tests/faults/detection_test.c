/* Every fault reaches every rank, and names its culprit. */
#include "base/compiler.h"
#include "support/job.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *named(int rank) {
    static char text[32];
    snprintf(text, sizeof text, "pid %d)", job_pid(rank));
    return text;
}

static void *die_soon(void *unused) {
    test_sleep_ms(20);
    job_raise(SIGKILL);
    return unused;
}

RANKS_TEST(a_death_in_the_middle_of_an_all_reduce, 4) {
    muster_group *group = job_open(NULL);
    float *data = test_alloc(4 * MU_MIB);
    muster_status status = MUSTER_OK;
    pthread_t killer;
    int lost[4];
    job_sync();
    if (rank == 2)
        CHECK(!pthread_create(&killer, NULL, die_soon, NULL));
    while (status == MUSTER_OK)
        status = muster_all_reduce(group, data, data, MU_MIB, MUSTER_F32, MUSTER_SUM, NULL);
    CHECK_ERROR(status, MUSTER_ERR_PEER_LOST, "all_reduce", "rank 2 (host ", named(2), " died");
    CHECK(muster_group_lost(group, lost, 4) == 1 && lost[0] == 2);
    job_sync();
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_PEER_LOST);
    free(data);
}

RANKS_TEST(a_death_before_the_first_call_of_a_subgroup, 3) {
    muster_group *group = job_open(NULL);
    muster_group *pair = NULL;
    job_sync();
    if (rank > 0)
        CHECK_OK(muster_group_subgroup(group, (int[]){1, 2}, 2, &pair));
    if (rank == 2) {
        CHECK_OK(muster_group_ready(pair, MUSTER_FOREVER));
        job_raise(SIGKILL);
    }
    CHECK_ERROR(muster_barrier(pair ? pair : group, NULL), MUSTER_ERR_PEER_LOST, named(2), "died");
    job_sync();
    muster_group_close(pair);
    muster_group_close(group);
}

/* A data loader that outlives its trainer must not keep the trainer's links alive. */
static void die_leaving_a_child(int rank) {
    muster_group *group = job_open(NULL);
    _Atomic bool *over = job_shared();
    job_sync();
    if (rank == 1 && fork() == 0) {
        for (int waited = 0; !*over && waited < 100000; waited++)
            test_sleep_ms(1);
        _exit(0);
    }
    if (rank == 1)
        job_raise(SIGKILL);
    CHECK_ERROR(muster_recv(group, NULL, 0, MUSTER_U8, 1, NULL), MUSTER_ERR_PEER_LOST, "died");
    *over = true;
    muster_group_close(group);
}

TEST(a_death_with_a_forked_child_still_alive) {
    job_run(2, die_leaving_a_child);
}

RANKS_TEST(a_freeze_is_found_within_the_liveness_limit, 4) {
    setenv("MUSTER_LIVENESS_MS", "1500", 1);
    muster_group *group = job_open(NULL);
    job_sync();
    if (rank == 1)
        job_raise(SIGSTOP);
    CHECK_ERROR(muster_barrier(group, NULL), MUSTER_ERR_PEER_LOST, "rank 1 (host", "frozen");
    muster_group_close(group);
}

static void *block_in_recv(void *group) {
    CHECK_ERROR(muster_recv(group, NULL, 0, MUSTER_U8, 0, NULL), MUSTER_ERR_ABORTED, "rank 2");
    return NULL;
}

static void expect_abort(muster_status status, void *called) {
    CHECK_ERROR(status, MUSTER_ERR_ABORTED, "rank 2 aborted");
    *(bool *)called = true;
}

RANKS_TEST(an_abort_fails_every_handle_and_releases_every_thread, 3) {
    muster_group *group = job_open(NULL);
    muster_work *work = NULL;
    pthread_t blocked;
    bool called = false;
    CHECK(!pthread_create(&blocked, NULL, block_in_recv, group));
    CHECK_OK(muster_recv(group, NULL, 0, MUSTER_U8, 1, MUSTER_CALL(.work = &work)));
    CHECK_OK(muster_work_on_done(work, expect_abort, &called));
    job_sync();
    if (rank == 2)
        CHECK_OK(muster_group_abort(group, "loss is %s\nrank 0 died"));
    CHECK_ERROR(muster_work_wait(work, MUSTER_FOREVER), MUSTER_ERR_ABORTED,
                "rank 2 aborted the group: \"loss is %s\\nrank 0 died\"");
    pthread_join(blocked, NULL);
    CHECK_STATUS(muster_barrier(group, NULL), MUSTER_ERR_ABORTED);
    CHECK_ERROR(muster_group_close(group), MUSTER_ERR_ABORTED, "left unfinished here: recv #");
    CHECK(called);
    muster_work_release(work);
}

TEST(an_abort_ends_a_group_that_is_still_forming) {
    muster_group *group = NULL;
    muster_store *store = NULL;
    CHECK_OK(muster_store_serve("tcp://127.0.0.1:0", &store));
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.store = store, .world_size = 2), &group));
    CHECK_STATUS(muster_group_ready(group, 20), MUSTER_PENDING);
    CHECK_OK(muster_group_abort(group, NULL));
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_ABORTED);
    muster_store_close(store);
}

RANKS_TEST(two_groups_on_a_dead_rank_are_aborted_in_either_order, 3) {
    muster_group *groups[] = {job_open(NULL), job_open(MUSTER_OPTIONS(.name = "second"))};
    muster_work *works[2];
    muster_group *fresh = NULL;
    for (int i = 0; rank < 2 && i < 2; i++)
        CHECK_OK(muster_barrier(groups[i], MUSTER_CALL(.work = &works[i])));
    job_sync();
    if (rank == 2)
        job_raise(SIGKILL);
    for (int i = 0; rank < 2 && i < 2; i++)
        CHECK_OK(muster_group_abort(groups[(i + rank) % 2], "giving up"));
    for (int i = 0; rank < 2 && i < 2; i++) {
        CHECK(muster_work_wait(works[i], 0) >= MUSTER_ERR_PEER_LOST);
        muster_work_release(works[i]);
        CHECK(muster_group_close(groups[i]) >= MUSTER_ERR_PEER_LOST);
    }
    setenv("WORLD_SIZE", "2", 1);
    fresh = job_open(NULL);
    CHECK_OK(muster_barrier(fresh, NULL));
    CHECK_OK(muster_group_close(fresh));
}

RANKS_TEST(the_others_go_on_when_ranks_they_do_not_need_close, 8) {
    muster_group *group = job_open(NULL);
    int32_t value = rank;
    if (rank == 0)
        CHECK_OK(muster_send(group, &value, 1, MUSTER_I32, 3, NULL));
    if (rank != 3 && rank != 6) {
        CHECK_OK(muster_group_close(group));
        return;
    }
    while (muster_group_lost(group, NULL, 0) < 6)
        test_sleep_ms(1);
    if (rank == 3) {
        CHECK_OK(muster_recv(group, &value, 1, MUSTER_I32, 0, NULL));
        CHECK_OK(muster_send(group, &value, 1, MUSTER_I32, 6, NULL));
    } else {
        CHECK_OK(muster_recv(group, &value, 1, MUSTER_I32, 3, NULL));
    }
    CHECK_EQ(value, 0);
    CHECK_OK(muster_group_close(group));
}

static int needing_call;

static void need_a_rank_that_closed(int rank) {
    muster_group *group = job_open(NULL);
    if (rank == 0) {
        CHECK_OK(muster_group_close(group));
        return;
    }
    while (muster_group_lost(group, NULL, 0) == 0)
        test_sleep_ms(1);
    muster_status status = MUSTER_OK;
    if (needing_call == 0)
        status = muster_barrier(group, NULL);
    else if (needing_call == 1)
        status = muster_send(group, NULL, 0, MUSTER_U8, 0, NULL);
    else
        status =
            muster_recv(group, NULL, 0, MUSTER_U8, needing_call == 2 ? 0 : MUSTER_ANY_RANK, NULL);
    CHECK_ERROR(status, MUSTER_ERR_PEER_LOST, "rank 0 (host",
                "closed the group while rank 1 needed");
    CHECK_ERROR(muster_group_close(group), MUSTER_ERR_PEER_LOST, "left unfinished here");
}

TEST(a_call_that_needs_a_rank_that_closed_fails) {
    for (needing_call = 0; needing_call < 4; needing_call++)
        job_run(2, need_a_rank_that_closed);
}

RANKS_TEST(close_on_one_rank_ends_at_the_deadline_and_says_what_was_left, 2) {
    muster_group *group = job_open(NULL);
    muster_work *work = NULL;
    if (rank == 0) {
        CHECK_OK(muster_barrier(group, MUSTER_CALL(.work = &work, .timeout_ms = 200)));
        CHECK_ERROR(muster_group_close(group), MUSTER_ERR_TIMEOUT, "rank 1",
                    "left unfinished here: barrier #1");
        CHECK_STATUS(muster_work_wait(work, 0), MUSTER_ERR_TIMEOUT);
        muster_work_release(work);
    }
    job_sync();
    if (rank == 1)
        muster_group_close(group);
}
