/* The groups of a process share its threads, and none can hold up another. */
#include "base/compiler.h"
#include "collectives/sums.h"
#include "group/group.h"
#include "host/shm/segment.h"
#include "network/machines.h"
#include "soak/usage.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static muster_group *split_off(muster_group *parent) {
    muster_group *child = NULL;
    CHECK_OK(muster_group_split(parent, 0, 0, &child));
    CHECK_OK(muster_group_ready(child, MUSTER_FOREVER));
    return child;
}

static void count_success(muster_status status, void *count) {
    CHECK_OK(status);
    ++*(_Atomic int *)count;
}

static void await_count(const _Atomic int *count, int wanted) {
    while (*count < wanted)
        test_sleep_ms(1);
}

/* Nobody waits for it, so it needs a progress thread and a callback thread. */
static void sum_in_the_background(muster_group *group) {
    _Atomic int done = 0;
    muster_work *work = NULL;
    int32_t one = 1;
    CHECK_OK(muster_all_reduce(group, &one, &one, 1, MUSTER_I32, MUSTER_SUM,
                               MUSTER_CALL(.work = &work)));
    CHECK_OK(muster_work_on_done(work, count_success, &done));
    await_count(&done, 1);
    CHECK_EQ(one, muster_group_size(group));
    muster_work_release(work);
}

MACHINES_TEST(idle_groups_have_no_thread_of_their_own, "aab") {
    static const char *const names[] = {"muster-progress", "muster-dispatch", "muster-callback",
                                        "muster-sentinel", "muster-network",  "muster-worker"};
    muster_group *groups[12];
    for (size_t i = 0; i < MU_LENGTH(groups); i++) {
        groups[i] = i == 0 ? job_open(NULL) : split_off(groups[0]);
        sum_in_the_background(groups[i]);
    }
    for (size_t i = 0; i < MU_LENGTH(names); i++) {
        while (test_count_threads(names[i]) > 1)
            test_sleep_ms(10);
    }
    CHECK_EQ(test_count_threads("muster-progress"), 1);
    for (size_t i = MU_LENGTH(groups); i-- > 0;) {
        sum_in_the_background(groups[i]);
        CHECK_OK(muster_group_close(groups[i]));
    }
    while (test_count_threads("muster-") > 0)
        test_sleep_ms(1);
}

/* Each first rank of a machine has a UCX worker, and is connected to two others. */
MACHINES_TEST(a_further_group_takes_at_most_six_descriptors, "abcdd") {
    enum { FURTHER = 8 };
    muster_group *first = job_open(NULL), *further[FURTHER];
    check_sum(first, 1000);
    job_sync();
    int64_t before = usage_now().descriptors;
    job_sync();
    for (int i = 0; i < FURTHER; i++) {
        further[i] = split_off(first);
        check_sum(further[i], 1000);
    }
    job_sync();
    /* Those that forming or connecting needs for a moment may still be open. */
    while (usage_now().descriptors - before > 6 * FURTHER)
        test_sleep_ms(10);
    job_sync();
    for (int i = 0; i < FURTHER; i++)
        CHECK_OK(muster_group_close(further[i]));
    CHECK_OK(muster_group_close(first));
}

static _Atomic int callbacks_begun;
static _Atomic bool may_go_on;

static void block_in_turn(muster_status status, void *turn) {
    CHECK_OK(status);
    CHECK_EQ(callbacks_begun++, (intptr_t)turn);
    while (!may_go_on)
        test_sleep_ms(1);
}

RANKS_TEST(a_slow_callback_delays_only_the_later_ones_of_its_group, 2) {
    enum { CALLBACKS = 5 };
    muster_group *slow = job_open(NULL), *other = split_off(slow);
    for (intptr_t turn = 0; rank == 0 && turn < CALLBACKS; turn++) {
        muster_work *work = NULL;
        CHECK_OK(muster_barrier(slow, MUSTER_CALL(.work = &work)));
        CHECK_OK(muster_work_on_done(work, block_in_turn, (void *)turn));
        muster_work_release(work);
    }
    job_sync();
    for (int turn = 0; rank == 1 && turn < CALLBACKS; turn++)
        CHECK_OK(muster_barrier(slow, NULL));
    CHECK_OK(muster_group_flush(slow));
    await_count(&callbacks_begun, rank == 0);
    for (int round = 0; round < 10; round++)
        sum_in_the_background(other);
    CHECK_EQ(callbacks_begun, rank == 0);
    may_go_on = true;
    CHECK_OK(muster_group_close(slow));
    CHECK_EQ(callbacks_begun, rank == 0 ? CALLBACKS : 0);
    CHECK_OK(muster_group_close(other));
}

static void *sum_for_a_while(void *group) {
    for (int round = 0; round < 20; round++) {
        test_sleep_ms(2);
        sum_in_the_background(group);
    }
    return NULL;
}

/* Holding the lock stands for a poll that is stuck, on a page of a slow file for one. Meanwhile
 * that group has a receive pending, and its message comes. */
static void go_on_beside_a_stuck_group(int rank) {
    setenv("MUSTER_LIVENESS_MS", "100000", 1);
    muster_group *stuck = job_open(NULL), *other = split_off(stuck);
    muster_work *work = NULL;
    int32_t value = rank;
    check_sum(stuck, 10);
    if (rank == 0) {
        CHECK_OK(muster_recv(stuck, &value, 1, MUSTER_I32, 1, MUSTER_CALL(.work = &work)));
        mu_ledger_lock(&stuck->ledger);
    }
    job_sync();
    if (rank == 1)
        CHECK_OK(muster_send(stuck, &value, 1, MUSTER_I32, 0, NULL));
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, sum_for_a_while, other) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    if (rank == 0)
        mu_ledger_unlock(&stuck->ledger);
    CHECK_OK(muster_group_close(stuck));
    CHECK_EQ(value, 1);
    muster_work_release(work);
    CHECK_OK(muster_group_close(other));
}

TEST(a_stuck_group_stalls_no_other_in_shared_memory) {
    machines_run("aa", go_on_beside_a_stuck_group);
}

TEST(a_stuck_group_stalls_no_other_across_machines) {
    machines_need_ucx();
    machines_run("ab", go_on_beside_a_stuck_group);
}

__typeof__(mu_health_report_death) __real_mu_health_report_death, __wrap_mu_health_report_death;
static _Atomic int deaths_seen;

void __wrap_mu_health_report_death(mu_health *health, int rank) {
    deaths_seen++;
    __real_mu_health_report_death(health, rank);
}

enum { FUTEX_WAITV_CALL = 449 };

static void pretend_an_old_kernel(void) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, FUTEX_WAITV_CALL, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){MU_LENGTH(code), code}))
        test_skip("this process may not filter its system calls");
}

static bool owns_its_word(muster_group *group) {
    const mu_segment *segment = mu_host_segment(group->host);
    return mu_segment_head(segment, segment->index)->life & FUTEX_TID_MASK;
}

/* The groups that close take their words out of the kernel's list, at its start and its middle. */
static void die_in_two_groups(int rank) {
    muster_group *groups[4] = {job_open(NULL)};
    for (int i = 1; i < 4; i++)
        groups[i] = split_off(groups[0]);
    CHECK_OK(muster_group_close(groups[0]));
    CHECK_OK(muster_group_close(groups[2]));
    while (!owns_its_word(groups[3]))
        test_sleep_ms(1);
    job_sync();
    if (rank == 1)
        job_raise(SIGKILL);
    await_count(&deaths_seen, 2);
    for (int i = 1; i < 4; i += 2) {
        CHECK_ERROR(muster_barrier(groups[i], NULL), MUSTER_ERR_PEER_LOST, "rank 1");
        muster_group_close(groups[i]);
    }
    CHECK_EQ(deaths_seen, 2);
}

TEST(one_sentinel_sees_a_death_in_every_group) {
    job_run(2, die_in_two_groups);
}

TEST(it_does_so_on_a_kernel_without_futex_waitv) {
    pretend_an_old_kernel();
    job_run(2, die_in_two_groups);
}
