/* A slow rank, as the API, the log, `muster status` and the metrics show it. */
#include "observing/programs.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static _Atomic int warnings;

static void count_warning(muster_log_level level, const char *line, void *unused) {
    (void)unused;
    warnings += level == MUSTER_LOG_WARN && strstr(line, "rank 3 (host") &&
                strstr(line, "is a straggler in group");
}

static void check_reports(void) {
    char pid[16];
    snprintf(pid, sizeof pid, "%d", (int)getpid());
    CHECK_TEXT(strstr(MUSTER(0, "status", "--pid", pid), "rank 3 "), "straggler: costs the others");
    CHECK_EQ(occurrences(MUSTER(0, "status", "--json", "--pid", pid), "_share\": 0.000}"), 4);
    CHECK_TEXT(MUSTER(0, "status", "--prometheus", "--pid", pid),
               "muster_up{group=\"a\\\"b\\\\u0009\\n\",host=\"", ",rank=\"3\"} 1\n");
    CHECK_EQ(occurrences(program_output(), "# TYPE muster_bytes_total counter\n"), 1);
    CHECK_EQ(occurrences(program_output(), "\nmuster_straggler_share{"), 5);
}

RANKS_TEST(every_rank_names_it_and_rank_0_warns_once, 5) {
    muster_set_log(count_warning, NULL);
    muster_group *group = job_open(MUSTER_OPTIONS(.name = "a\"b\t\n"));
    muster_lateness slow, own;
    for (int32_t all_know = false; !all_know;) {
        if (rank == 3)
            test_sleep_ms(30);
        all_know = muster_group_straggler(group) == 3 && (rank != 0 || warnings > 0);
        CHECK_OK(muster_all_reduce(group, &all_know, &all_know, 1, MUSTER_I32, MUSTER_MIN, NULL));
    }
    CHECK_OK(muster_group_lateness(group, 3, &slow));
    CHECK_OK(muster_group_lateness(group, 0, &own));
    CHECK(slow.share > 0 && slow.times_last >= 20 && slow.compared >= slow.times_last);
    CHECK(own.share == 0 && own.times_last < slow.times_last);
    CHECK_ERROR(muster_group_lateness(group, 5, &own), MUSTER_ERR_INVALID, "from 0 to 4");
    if (rank == 4)
        check_reports();
    CHECK_OK(muster_barrier(group, NULL));
    CHECK_OK(muster_group_close(group));
    CHECK_EQ(warnings, rank == 0);
}

static void keep_report(const muster_rank_report *report, void *kept) {
    if (report->rank == 1)
        *(muster_rank_report *)kept = *report;
}

RANKS_TEST(reports_count_another_ranks_operations_bytes_and_failures, 2) {
    muster_group *group = job_open(NULL);
    muster_rank_report other = {0};
    muster_work *work = NULL;
    int32_t data[6] = {0};
    CHECK_OK(muster_all_gather(group, &data[3 * (size_t)rank], data, 3, MUSTER_I32, NULL));
    if (rank == 1) {
        CHECK_OK(muster_recv(group, data, 2, MUSTER_I32, 0, MUSTER_CALL(.work = &work)));
        job_sync();
        CHECK_OK(muster_group_abort(group, NULL));
    } else {
        job_sync();
        while (other.failures == 0)
            CHECK_OK(muster_inspect(getpid(), keep_report, &other));
        CHECK(other.collectives == 1 && other.transfers == 1 && other.failures == 1);
        CHECK_EQ(other.bytes, 24 + 8);
    }
    job_sync();
    muster_work_release(work);
    muster_group_close(group);
}

RANKS_TEST(watch_repeats_until_its_reader_goes, 1) {
    const char *script = "\"$0\" status --watch --json --pid $PPID | grep -c -m 2 '^{\"groups\"'";
    muster_group *group = job_open(NULL);
    CHECK_TEXT(expect_exit(0, WORDS("sh", "-c", script, MUSTER_PROGRAM)), "2\n");
    CHECK_OK(muster_group_close(group));
    CHECK_TEXT(MUSTER(2, "status", "--watch=0"), "1 to 86400 seconds");
    CHECK_TEXT(MUSTER(2, "status", "--json", "--prometheus"), "does not go with");
}
