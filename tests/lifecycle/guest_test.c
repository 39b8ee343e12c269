/* Opening, closing, handles, and living in somebody else's process. */
#include "base/compiler.h"
#include "support/job.h"

#include <dirent.h>
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static void check_sum(muster_group *group) {
    int32_t one = 1;
    CHECK_OK(muster_all_reduce(group, &one, &one, 1, MUSTER_I32, MUSTER_SUM, NULL));
    CHECK_EQ(one, muster_group_size(group));
}

TEST(with_no_launcher_it_is_a_group_of_one) {
    muster_group *group = job_open(NULL);
    CHECK(muster_group_rank(group) == 0 && muster_group_size(group) == 1);
    CHECK_EQ(muster_group_device(group), -1);
    check_sum(group);
    CHECK_OK(muster_group_close(group));
}

static muster_status try_open(const muster_options *options) {
    muster_group *group = NULL;
    muster_status status = muster_group_open(options, &group);
    CHECK((status == MUSTER_OK) == (group != NULL));
    return group ? muster_group_close(group) : status;
}

TEST(bad_options_and_settings_are_named) {
    CHECK_ERROR(try_open(MUSTER_OPTIONS(.device = "tpu\n")), MUSTER_ERR_INVALID, "\"tpu\\n\"",
                "cuda");
    CHECK_ERROR(try_open(MUSTER_OPTIONS(.flags = 64)), MUSTER_ERR_INVALID, "flags");
    CHECK_ERROR(try_open(MUSTER_OPTIONS(.timeout_ms = -5)), MUSTER_ERR_INVALID, "timeout_ms");
    CHECK_ERROR(try_open(MUSTER_OPTIONS(.max_ctas = 4)), MUSTER_ERR_INVALID, "cuda");
    CHECK_OK(try_open(MUSTER_OPTIONS(.device = " CPU ", .timeout_ms = INT64_MAX)));
    setenv("MUSTER_NCCL_MODE", " NonBlocking\t", 1);
    CHECK_OK(try_open(NULL));
    setenv("MUSTER_NCCL_MODE", "fast", 1);
    CHECK_ERROR(try_open(NULL), MUSTER_ERR_INVALID, "auto, nonblocking, blocking", "\"fast\"");
    unsetenv("MUSTER_NCCL_MODE");
    setenv("MUSTER_TIMEOUT_MS", "5s", 1);
    CHECK_ERROR(try_open(NULL), MUSTER_ERR_INVALID, "MUSTER_TIMEOUT_MS", "milliseconds");
}

TEST(option_structs_may_be_older_or_newer) {
    struct {
        muster_options known;
        int64_t later;
    } newer = {{.size = sizeof newer}, 0};
    CHECK_OK(try_open(&(muster_options){0}));
    CHECK_OK(try_open(&(muster_options){.size = offsetof(muster_options, flags), .flags = 64}));
    CHECK_OK(try_open(&newer.known));
    newer.later = 1;
    CHECK_ERROR(try_open(&newer.known), MUSTER_ERR_UNSUPPORTED, "does not know");
}

static int count_entries(const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    CHECK(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static void use_a_group(void) {
    muster_group *group = job_open(NULL);
    muster_work *work = NULL;
    CHECK_OK(muster_barrier(group, MUSTER_CALL(.work = &work)));
    check_sum(group);
    CHECK_OK(muster_group_close(group));
    CHECK_OK(muster_work_wait(work, 0));
    muster_work_release(work);
}

RANKS_TEST(groups_reopen_and_leave_no_descriptor_or_thread, 3) {
    use_a_group();
    int descriptors = count_entries("/proc/self/fd");
    int threads = count_entries("/proc/self/task");
    for (int round = 0; round < 10; round++)
        use_a_group();
    CHECK_EQ(count_entries("/proc/self/fd"), descriptors);
    /* A joined thread is listed until the kernel has reaped it. */
    while (count_entries("/proc/self/task") > threads)
        test_sleep_ms(1);
}

static void ignore_signal(int number) {
    (void)number;
}

RANKS_TEST(a_storm_of_signals_interrupts_nothing, 3) {
    struct sigaction action = {.sa_handler = ignore_signal};
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    timer_t timer;
    CHECK(!sigaction(SIGUSR1, &action, NULL) && !timer_create(CLOCK_MONOTONIC, &event, &timer));
    CHECK(!timer_settime(timer, 0, &(struct itimerspec){{0, 300000}, {0, 300000}}, NULL));
    muster_group *group = job_open(NULL);
    for (int round = 0; round < 20; round++) {
        test_sleep_ms(round % 3 == rank ? 3 : 0);
        check_sum(group);
    }
    CHECK_OK(muster_group_close(group));
    timer_delete(timer);
}

RANKS_TEST(a_forked_child_is_refused_and_harms_nothing, 2) {
    muster_group *group = job_open(NULL);
    int status = 0;
    pid_t child = fork();
    if (child == 0) {
        CHECK_ERROR(muster_barrier(group, NULL), MUSTER_ERR_INVALID, "fork");
        CHECK_STATUS(muster_group_close(group), MUSTER_ERR_INVALID);
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    check_sum(group);
    CHECK_OK(muster_group_close(group));
}

static _Atomic bool closed_in_callback;

static void sum_and_close(muster_status status, void *group) {
    CHECK_OK(status);
    check_sum(group);
    CHECK_OK(muster_group_close(group));
    closed_in_callback = true;
}

RANKS_TEST(a_callback_may_block_and_may_close_the_group, 2) {
    muster_group *group = job_open(NULL);
    muster_work *work = NULL;
    if (rank == 1)
        job_sync();
    CHECK_OK(muster_barrier(group, MUSTER_CALL(.work = &work)));
    CHECK_OK(muster_work_on_done(work, sum_and_close, group));
    CHECK_STATUS(muster_work_on_done(work, sum_and_close, group), MUSTER_ERR_INVALID);
    if (rank == 0)
        job_sync();
    while (!closed_in_callback)
        test_sleep_ms(1);
    muster_work_release(work);
}

RANKS_TEST(the_nan_check_refuses_an_input_before_it_spreads, 2) {
    muster_group *group = job_open(MUSTER_OPTIONS(.flags = MUSTER_CHECK_NAN));
    float data[3] = {1, 2, NAN};
    if (rank == 1)
        CHECK_ERROR(muster_all_reduce(group, data, data, 3, MUSTER_F32, MUSTER_SUM, NULL),
                    MUSTER_ERR_INVALID, "rank 1", "element 2", "NaN");
    CHECK_OK(muster_all_reduce(group, data, data, 2, MUSTER_F32, MUSTER_SUM, NULL));
    CHECK(data[0] == 2 && data[1] == 4);
    CHECK_OK(muster_group_close(group));
}
