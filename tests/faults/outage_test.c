/* Faults that pass: ranks that wake up, suspended jobs, broken connections, and stuck locks. */
#include "base/socket.h"
#include "group/group.h"
#include "support/job.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void check_size(muster_group *group, int expected) {
    int32_t count = 1;
    CHECK_OK(muster_all_reduce(group, &count, &count, 1, MUSTER_I32, MUSTER_SUM, NULL));
    CHECK_EQ(count, expected);
}

/* The call's deadline breaks the group before the rank is lost, and the others have closed it by
 * the time that the rank wakes. */
RANKS_TEST(a_rank_that_wakes_after_the_others_have_moved_on_cannot_shrink, 3) {
    setenv("MUSTER_LIVENESS_MS", "2000", 1);
    muster_group *group = job_open(NULL), *survivors = NULL;
    _Atomic bool *refused = job_shared();
    job_sync();
    if (rank == 2) {
        job_raise(SIGSTOP);
        CHECK_ERROR(muster_group_shrink(group, 1, &survivors), MUSTER_ERR_PEER_LOST,
                    "taken for lost");
        muster_group_close(group);
        *refused = true;
        return;
    }
    CHECK(muster_barrier(group, MUSTER_CALL(.timeout_ms = 300)) >= MUSTER_ERR_TIMEOUT);
    CHECK_OK(muster_group_shrink(group, 1, &survivors));
    muster_group_close(group);
    job_sync();
    kill(job_pid(2), SIGCONT);
    while (!*refused)
        test_sleep_ms(1);
    check_size(survivors, 2);
    CHECK_OK(muster_group_close(survivors));
}

static muster_group *shrink_until_it_works(muster_group *group) {
    while (muster_barrier(group, NULL) != MUSTER_OK) {
        muster_group *survivors = NULL;
        CHECK_OK(muster_group_shrink(group, 1, &survivors));
        muster_group_close(group);
        group = survivors;
    }
    return group;
}

static void *freeze_once_all_have_called(void *arg) {
    muster_group *group = arg;
    for (bool has_passed = false; !has_passed; test_sleep_ms(1)) {
        mu_ledger_lock(&group->ledger);
        MU_LIST_EACH(node, &group->ledger.pending) {
            const mu_op *op = MU_CONTAINER(node, mu_op, in_ledger);
            has_passed |= op->signature.kind == MU_GROW && op->host.finished;
        }
        mu_ledger_unlock(&group->ledger);
    }
    test_sleep_ms(300);
    *(_Atomic bool *)job_shared() = true;
    job_raise(SIGSTOP);
    return NULL;
}

/* A broadcast down a tree would reach rank 3 only through rank 1. */
RANKS_TEST(a_member_that_freezes_during_a_grow_leaves_one_group, 5) {
    setenv("MUSTER_LIVENESS_MS", "3000", 1);
    setenv("WORLD_SIZE", "4", 1);
    muster_group *grown = NULL;
    pthread_t freezer;
    if (rank == 4) {
        while (!*(_Atomic bool *)job_shared())
            test_sleep_ms(1);
        test_sleep_ms(50);
        setenv("RANK", "0", 1);
        setenv("LOCAL_RANK", "0", 1);
        CHECK_OK(muster_group_join(NULL, &grown));
    } else {
        muster_group *group = job_open(NULL);
        if (rank == 1)
            CHECK(!pthread_create(&freezer, NULL, freeze_once_all_have_called, group));
        CHECK_OK(muster_group_grow(group, 5, &grown));
        muster_group_close(group);
    }
    grown = shrink_until_it_works(grown);
    check_size(grown, 4);
    CHECK_OK(muster_group_close(grown));
}

/* A forked child has no part in the group, and so can resume the job. */
static void suspend_job(int64_t ms) {
    pid_t helper = fork();
    if (helper == 0) {
        for (int rank = 0; rank < job_size(); rank++)
            kill(job_pid(rank), SIGSTOP);
        test_sleep_ms(ms);
        for (int rank = 0; rank < job_size(); rank++)
            kill(job_pid(rank), SIGCONT);
        _exit(0);
    }
    CHECK(waitpid(helper, NULL, 0) == helper);
}

RANKS_TEST(time_for_which_the_job_was_suspended_does_not_count, 2) {
    setenv("MUSTER_LIVENESS_MS", "3000", 1);
    setenv("MUSTER_LOG", "off", 1);
    muster_group *group = job_open(NULL);
    muster_work *work = NULL;
    if (rank == 0)
        CHECK_OK(muster_barrier(group, MUSTER_CALL(.work = &work, .timeout_ms = 3000)));
    job_sync();
    if (rank == 1) {
        test_sleep_ms(100);
        suspend_job(3500);
        test_sleep_ms(700);
        CHECK_OK(muster_barrier(group, NULL));
    }
    CHECK_OK(muster_group_close(group));
    muster_work_release(work);
}

/* Rank 0 waits in the store for rank 1 to come, and with a wait_ms as well. */
RANKS_TEST(nor_does_it_while_the_group_forms, 2) {
    setenv("MUSTER_LOG", "off", 1);
    muster_group *group = NULL;
    if (rank == 0)
        CHECK_OK(muster_group_open(MUSTER_OPTIONS(.timeout_ms = 3000), &group));
    job_sync();
    if (rank == 1) {
        test_sleep_ms(200);
        suspend_job(3500);
        test_sleep_ms(100);
        CHECK_OK(muster_group_open(NULL, &group));
    }
    CHECK_OK(muster_group_ready(group, 3000));
    check_size(group, 2);
    CHECK_OK(muster_group_close(group));
}

/* A rank that hosts no store has no other TCP connections than its control plane's. */
static int break_connections(void) {
    int broken = 0;
    for (int fd = 0; fd < 1024; fd++) {
        mu_address peer = {0};
        if (!getpeername(fd, &peer.any, &(socklen_t){sizeof peer}) && peer.any.sa_family == AF_INET)
            broken += shutdown(fd, SHUT_RDWR) == 0;
    }
    return broken;
}

RANKS_TEST(a_broken_connection_is_no_death, 3) {
    muster_group *group = job_open(NULL);
    for (int round = 0; round < 5; round++) {
        muster_group *child = NULL;
        if (rank == 1)
            CHECK(break_connections() > 0);
        CHECK_OK(muster_group_split(group, 0, 0, &child));
        check_size(child, 3);
        CHECK_OK(muster_group_close(child));
    }
    CHECK_OK(muster_group_close(group));
}

/* The second group alone would wait for ten minutes. */
RANKS_TEST(a_silent_process_is_lost_to_all_its_groups_at_once, 3) {
    setenv("MUSTER_LIVENESS_MS", "1500", 1);
    muster_group *first = job_open(NULL);
    setenv("MUSTER_LIVENESS_MS", "600000", 1);
    muster_group *second = job_open(MUSTER_OPTIONS(.name = "second"));
    job_sync();
    if (rank == 1)
        job_raise(SIGSTOP);
    CHECK_ERROR(muster_barrier(first, NULL), MUSTER_ERR_PEER_LOST, "rank 1 (host", "frozen");
    CHECK_EQ(muster_group_lost(second, NULL, 0), 1);
    CHECK_ERROR(muster_barrier(second, NULL), MUSTER_ERR_PEER_LOST, "rank 1 (host", "frozen");
    job_sync();
    muster_group_close(first);
    muster_group_close(second);
}

/* As if a library were stuck under the lock, for longer than the liveness limit. */
RANKS_TEST(a_stuck_data_path_stops_neither_heartbeats_nor_other_groups, 2) {
    setenv("MUSTER_LIVENESS_MS", "1500", 1);
    setenv("MUSTER_LOG", "off", 1);
    muster_group *stuck = job_open(NULL), *other = NULL;
    _Atomic bool *is_over = job_shared();
    CHECK_OK(muster_group_split(stuck, 0, 0, &other));
    CHECK_OK(muster_group_ready(other, MUSTER_FOREVER));
    if (rank == 1)
        mu_ledger_lock(&stuck->ledger);
    job_sync();
    if (rank == 0) {
        CHECK_ERROR(muster_barrier(stuck, MUSTER_CALL(.timeout_ms = 4000)), MUSTER_ERR_TIMEOUT,
                    "rank 1 (host", "is alive, but stuck inside muster");
        CHECK_ERROR(muster_barrier(other, MUSTER_CALL(.timeout_ms = 4000)), MUSTER_ERR_TIMEOUT,
                    "rank 1 is alive but has not entered");
        *is_over = true;
    }
    while (!*is_over)
        test_sleep_ms(1);
    if (rank == 1)
        mu_ledger_unlock(&stuck->ledger);
    muster_group_close(other);
    muster_group_close(stuck);
}
