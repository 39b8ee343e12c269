/* What the error says at a deadline, and the warning before it. */
#include "support/job.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define SOON MUSTER_CALL(.timeout_ms = 1000)

static muster_group *open_together(void) {
    muster_group *group = job_open(MUSTER_OPTIONS(.name = "dp"));
    job_sync();
    return group;
}

static void stay_out_until_it_breaks(muster_group *group) {
    while (muster_group_ready(group, 0) == MUSTER_OK)
        test_sleep_ms(5);
}

static void close_together(muster_group *group) {
    job_sync();
    muster_group_close(group);
}

RANKS_TEST(a_rank_that_never_made_the_call, 4) {
    muster_group *group = open_together();
    int32_t value = 0;
    CHECK_OK(muster_broadcast(group, &value, 1, MUSTER_I32, 0, NULL));
    if (rank == 1)
        stay_out_until_it_breaks(group);
    CHECK_ERROR(muster_barrier(group, SOON), MUSTER_ERR_TIMEOUT, "on group \"dp\"",
                "rank 1 is alive but has not entered barrier #2",
                "the last call of rank 1, broadcast #1, ended");
    close_together(group);
}

RANKS_TEST(a_frozen_rank_before_the_liveness_limit, 3) {
    muster_group *group = open_together();
    if (rank == 2)
        job_raise(SIGSTOP);
    CHECK_ERROR(muster_barrier(group, MUSTER_CALL(.timeout_ms = 2000)), MUSTER_ERR_TIMEOUT,
                "rank 2 (host", "frozen");
    close_together(group);
}

RANKS_TEST(a_chain_of_waits_leads_to_the_rank_at_its_end, 4) {
    muster_group *group = open_together();
    if (rank == 3)
        stay_out_until_it_breaks(group);
    CHECK_ERROR(muster_recv(group, NULL, 0, MUSTER_U8, (rank + 1) % 4, rank == 0 ? SOON : NULL),
                MUSTER_ERR_TIMEOUT, "rank 1 waits in recv #1 from rank 2",
                "rank 3 is alive but has not posted the matching send");
    close_together(group);
}

RANKS_TEST(a_cycle_through_a_collective_and_a_transfer, 3) {
    muster_group *group = open_together();
    muster_status status = rank == 2 ? muster_recv(group, NULL, 0, MUSTER_U8, 0, NULL)
                                     : muster_barrier(group, rank == 0 ? SOON : NULL);
    CHECK_ERROR(status, MUSTER_ERR_TIMEOUT, "ranks 0,2 wait on each other in a cycle",
                "rank 0 waits in barrier #1", "rank 2 waits in recv #1 from rank 0");
    close_together(group);
}

RANKS_TEST(a_large_group_takes_turns_to_ask, 24) {
    muster_group *group = open_together();
    if (rank == 17)
        stay_out_until_it_breaks(group);
    CHECK_ERROR(muster_barrier(group, MUSTER_CALL(.timeout_ms = 2000)), MUSTER_ERR_TIMEOUT,
                "rank 17 is alive but has not entered barrier #1");
    close_together(group);
}

static void note_warning(muster_log_level level, const char *line, void *warned) {
    CHECK_EQ(level, MUSTER_LOG_WARN);
    CHECK_TEXT(line, "barrier #1 on group \"dp\" has waited",
               "rank 1 is alive but has not entered");
    *(_Atomic bool *)warned = true;
}

RANKS_TEST(a_slow_operation_is_warned_of_and_then_finishes, 2) {
    _Atomic bool *warned = job_shared();
    muster_group *group = open_together();
    muster_set_log(note_warning, warned);
    while (rank == 1 && !*warned)
        test_sleep_ms(1);
    CHECK_OK(muster_barrier(group, MUSTER_CALL(.timeout_ms = 4000)));
    CHECK_OK(muster_group_close(group));
}

static void keep_report(const muster_rank_report *report, void *lines) {
    snprintf(((char(*)[128])lines)[report->rank], 128, "%s %d %s/%s/%s", report->group,
             report->pid == job_pid(report->rank), report->state, report->operation,
             report->waits_for);
}

RANKS_TEST(a_hung_job_can_be_inspected, 3) {
    muster_group *group = open_together();
    muster_work *work = NULL;
    char lines[3][128] = {""};
    if (rank < 2)
        CHECK_OK(muster_barrier(group, MUSTER_CALL(.work = &work)));
    job_sync();
    if (rank == 2) {
        CHECK_OK(muster_inspect(job_pid(1), keep_report, lines));
        CHECK_TEXT(lines[0], "dp 1 waiting/barrier #1/rank 2");
        CHECK_TEXT(lines[2], "dp 1 idle/open/");
        CHECK_ERROR(muster_inspect(getppid(), keep_report, lines), MUSTER_ERR_INVALID,
                    "no open group");
        CHECK_OK(muster_barrier(group, NULL));
    }
    CHECK_OK(muster_group_close(group));
    muster_work_release(work);
}
