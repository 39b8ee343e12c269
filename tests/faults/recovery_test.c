/* Shrinking and growing. */
#include "support/job.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Checks the members by the ranks that their processes began with, as bits. */
static void check_members(muster_group *group, int first_rank, int32_t expected) {
    int32_t members = 1 << first_rank;
    CHECK_OK(muster_all_reduce(group, &members, &members, 1, MUSTER_I32, MUSTER_BOR, NULL));
    CHECK_EQ(members, expected);
}

static muster_group *shrink(muster_group *group, int min_size) {
    muster_group *survivors = NULL;
    CHECK_OK(muster_group_shrink(group, min_size, &survivors));
    muster_group_close(group);
    return survivors;
}

static muster_group *open_and_lose(int rank, int victims, int signal_number) {
    muster_group *group = job_open(NULL);
    job_sync();
    if (victims >> rank & 1)
        job_raise(signal_number);
    return group;
}

RANKS_TEST(survivors_keep_their_order_without_rank_0_and_its_store, 6) {
    muster_group *group = open_and_lose(rank, 0x0b, SIGKILL);
    CHECK_STATUS(muster_barrier(group, NULL), MUSTER_ERR_PEER_LOST);
    group = shrink(group, 3);
    CHECK_EQ(muster_group_parent_rank(group, muster_group_rank(group)), rank);
    CHECK(muster_group_parent_rank(group, 0) == 2 && muster_group_parent_rank(group, 2) == 5);
    check_members(group, rank, 0x34);
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(with_nobody_lost_the_group_is_fresh_and_whole, 4) {
    muster_group *group = job_open(NULL);
    for (int round = 0; round < 3; round++) {
        muster_group *fresh = NULL;
        job_sync();
        if (round == 2 && rank == 1)
            CHECK_OK(muster_group_abort(group, "again"));
        CHECK_OK(muster_group_shrink(group, 4, &fresh));
        check_members(fresh, rank, 0xf);
        CHECK_OK(muster_group_close(fresh));
    }
    muster_group_close(group);
}

RANKS_TEST(too_few_survivors_is_an_error, 3) {
    muster_group *group = open_and_lose(rank, 2, SIGKILL);
    muster_group *survivors = NULL;
    CHECK_ERROR(muster_group_shrink(group, 3, &survivors), MUSTER_ERR_PEER_LOST, "without rank 1",
                "only 2 of the 3");
    CHECK(!survivors);
    muster_group_close(group);
}

RANKS_TEST(a_frozen_rank_that_wakes_cannot_go_on, 3) {
    setenv("MUSTER_LIVENESS_MS", "1500", 1);
    muster_group *group = open_and_lose(rank, 1, SIGSTOP);
    muster_group *alone = NULL;
    _Atomic bool *refused = job_shared();
    if (rank == 0) {
        CHECK_ERROR(muster_group_shrink(group, 1, &alone), MUSTER_ERR_PEER_LOST, "taken for lost");
        muster_group_close(group);
        *refused = true;
        return;
    }
    group = shrink(group, 1);
    kill(job_pid(0), SIGCONT);
    while (!*refused)
        test_sleep_ms(1);
    check_members(group, rank, 6);
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(a_rank_that_never_calls_shrink_is_left_out, 3) {
    job_sync();
    muster_group *group = job_open(MUSTER_OPTIONS(.timeout_ms = 6000));
    if (rank == 0) {
        while (muster_group_ready(group, 0) == MUSTER_OK)
            test_sleep_ms(5);
        CHECK_ERROR(muster_group_close(group), MUSTER_ERR_PEER_LOST, "did not call shrink");
        return;
    }
    group = shrink(group, 2);
    check_members(group, rank, 6);
    CHECK_OK(muster_group_close(group));
}

/* The processes of ranks 3 and 4 stay out at first, and then stand in for rank 0 and add one. */
RANKS_TEST(replacements_join_after_rank_0_took_the_store_with_it, 5) {
    muster_group *group = NULL;
    muster_group *grown = NULL;
    setenv("WORLD_SIZE", "3", 1);
    if (rank < 3) {
        group = shrink(open_and_lose(rank, 1, SIGKILL), 2);
        job_sync();
        CHECK_OK(muster_group_grow(group, 4, &grown));
        CHECK_EQ(muster_group_rank(grown), rank - 1);
        CHECK_OK(muster_group_close(group));
    } else {
        job_sync();
        job_sync();
        setenv("RANK", "0", 1);
        setenv("LOCAL_RANK", "0", 1);
        CHECK_OK(muster_group_join(NULL, &grown));
        CHECK(muster_group_rank(grown) >= 2);
    }
    CHECK(muster_group_parent_rank(grown, 1) == 1 && muster_group_parent_rank(grown, 2) == -1);
    check_members(grown, rank, 0x1e);
    CHECK_OK(muster_group_close(grown));
}

RANKS_TEST(growing_with_nobody_to_join_ends_at_the_deadline, 2) {
    job_sync();
    muster_group *group = job_open(MUSTER_OPTIONS(.timeout_ms = 4000));
    muster_group *grown = NULL;
    CHECK_STATUS(muster_group_grow(group, 3, &grown), MUSTER_ERR_TIMEOUT);
    CHECK(!grown);
    muster_group_close(group);
}

static void await_joiners(muster_group *group, int count) {
    while (muster_group_joiners(group) != count)
        test_sleep_ms(5);
}

static muster_group *admit(muster_group *group, int most, int expected) {
    muster_group *grown = NULL;
    CHECK_OK(muster_group_admit(group, most, &grown));
    CHECK_EQ(muster_group_size(grown), expected);
    CHECK_OK(muster_group_close(group));
    return grown;
}

/* The store dies with rank 0, so the joiners can apply only once the new rank 0 looks for them. */
RANKS_TEST(members_hear_of_joiners_and_admit_as_many_as_they_like, 5) {
    muster_group *group = NULL;
    setenv("WORLD_SIZE", "3", 1);
    if (rank < 3) {
        group = shrink(open_and_lose(rank, 1, SIGKILL), 2);
        muster_group *grown = group;
        CHECK_OK(muster_group_admit(group, 8, &grown));
        CHECK(!grown && muster_group_joiners(group) == 0);
        job_sync();
        await_joiners(group, 2);
        group = admit(group, 3, 3);
    } else {
        job_sync();
        job_sync();
        setenv("RANK", "0", 1);
        setenv("LOCAL_RANK", "0", 1);
        CHECK_OK(muster_group_join(NULL, &group));
    }
    if (muster_group_size(group) == 3) {
        await_joiners(group, 1);
        group = admit(group, 8, 4);
    }
    check_members(group, rank, 0x1e);
    CHECK_OK(muster_group_close(group));
}

/* Returns once the process has closed its sockets. */
static void kill_and_await(pid_t pid) {
    struct pollfd process = {.fd = (int)syscall(SYS_pidfd_open, pid, 0), .events = POLLIN};
    CHECK(process.fd >= 0 && kill(pid, SIGKILL) == 0 && poll(&process, 1, -1) == 1);
    close(process.fd);
}

RANKS_TEST(a_joiner_that_has_died_is_not_admitted, 3) {
    setenv("WORLD_SIZE", "2", 1);
    muster_group *group = NULL, *grown = NULL;
    if (rank == 2) {
        setenv("RANK", "0", 1);
        setenv("LOCAL_RANK", "0", 1);
        job_mark_victim(2);
        FAIL("joining gave %s", muster_status_name(muster_group_join(NULL, &group)));
    }
    group = job_open(NULL);
    await_joiners(group, 1);
    CHECK_OK(muster_barrier(group, NULL));
    if (rank == 0)
        kill_and_await(job_pid(2));
    CHECK_OK(muster_group_admit(group, 3, &grown));
    CHECK(!grown && muster_group_joiners(group) == 0);
    check_members(group, rank, 3);
    CHECK_OK(muster_group_close(group));
}
