/* What real groups leave in the trace directory. */
#include "observing/programs.h"
#include "op/record.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

static const char *group_name = "dp";

static void work_and_dump(int rank) {
    muster_group *group = job_open(MUSTER_OPTIONS(.name = group_name));
    float data[8] = {0};
    CHECK_OK(muster_all_reduce(group, data, data, 8, MUSTER_F32, MUSTER_MAX, NULL));
    CHECK_OK(muster_broadcast(group, data, 3, MUSTER_BF16, 1, NULL));
    if (rank == 0)
        CHECK_OK(muster_send(group, data, 2, MUSTER_I32, 1, MUSTER_CALL(.tag = 7)));
    else
        CHECK_OK(muster_recv(group, data, 2, MUSTER_I32, MUSTER_ANY_RANK, MUSTER_CALL(.tag = 7)));
    CHECK_OK(muster_group_dump(group, "a/b"));
    CHECK_OK(muster_group_dump(group, "a/b/"));
    CHECK_OK(muster_group_close(group));
}

TEST(a_requested_dump_holds_each_call) {
    enter_test_folder();
    job_run(2, work_and_dump);
    CHECK_EQ(count_paths("a/b/dp-*/rank_*.json"), 2);
    CHECK_EQ(count_paths("a/b/dp-*/torch/rank_*"), 2);
    CHECK_EQ(count_paths("a/b/dp-*/.[!.]*"), 0);
    CHECK_TEXT(file_text(first_path("a/b/*/rank_1.json")), "\"version\":1",
               "\"rank\":1,\"world_size\":2", "\"error\":\"\"", "all_reduce #1",
               "\"count\":8,\"dtype\":\"f32\",\"buffers\":\"host\",\"op\":\"max\"", "broadcast #2",
               "\"dtype\":\"bf16\",\"buffers\":\"host\",\"root\":1", "recv #1 from rank 0 (tag 7)");
    CHECK_TEXT(MUSTER(0, "trace", "a"), "group \"dp\"", "send #1 to rank 1 (tag 7), done",
               "wrote 2 dumps");
}

TEST(jobs_that_share_a_directory_keep_their_own_files) {
    enter_test_folder();
    job_run(2, work_and_dump);
    job_run(2, work_and_dump);
    CHECK_EQ(count_paths("a/b/dp-*/rank_*.json"), 4);
    CHECK_EQ(occurrences(MUSTER(0, "trace", "a"), "group \"dp\""), 2);
}

TEST(any_name_stays_text_and_inside_the_directory) {
    enter_test_folder();
    group_name = "../\"x\"\n\033[2J\xff é";
    job_run(2, work_and_dump);
    CHECK_EQ(count_paths("a/*"), 1);
    CHECK_EQ(count_paths("a/b/____x____2J____-*/rank_*.json"), 2);
    const char *summary = MUSTER(0, "trace", "a");
    CHECK_TEXT(summary, "group \"../\\\"x\\\"", "é\"");
    CHECK(!strchr(summary, '\033') && !strchr(file_text("muster-trace.json"), '\033'));
}

static void dump_parent_and_child(int rank) {
    muster_group *group = job_open(NULL), *child = NULL;
    CHECK_OK(muster_group_split(group, rank / 2, 0, &child));
    CHECK_OK(muster_barrier(child, NULL));
    CHECK_OK(muster_group_dump(group, NULL));
    CHECK_OK(muster_group_dump(child, NULL));
    CHECK_OK(muster_group_close(child));
    CHECK_OK(muster_group_close(group));
}

TEST(the_groups_of_a_process_merge_under_it) {
    enter_test_folder();
    setenv("MUSTER_TRACE_DIR", "dumps", 1);
    job_run(4, dump_parent_and_child);
    CHECK_EQ(count_paths("dumps/*"), 3);
    CHECK_TEXT(MUSTER(0, "trace"), "split #1, done", "barrier #1, done", "wrote 8 dumps");
    CHECK_EQ(occurrences(file_text("muster-trace.json"), "process_name"), 4);
}

static void disagree(int rank) {
    muster_group *group = job_open(NULL);
    float data[8] = {0};
    CHECK_OK(muster_group_dump(group, NULL));
    job_sync();
    CHECK_STATUS(
        muster_all_reduce(group, data, data, rank == 1 ? 4 : 8, MUSTER_F32, MUSTER_SUM, NULL),
        MUSTER_ERR_MISMATCH);
    muster_group_close(group);
}

TEST(a_failure_is_dumped_by_every_rank) {
    enter_test_folder();
    setenv("MUSTER_TRACE_DIR", "dumps", 1);
    job_run(3, disagree);
    CHECK_TEXT(MUSTER(0, "trace"), "failed: all_reduce #1: rank 1 passed 4 x f32");
    CHECK_EQ(occurrences(file_text("muster-trace.json"), "group failed"), 3);
    CHECK_EQ(count_paths("dumps/*/torch/rank_[02]"), 2);
    CHECK_EQ(count_paths("dumps/*/torch/rank_1"), 0);
    CHECK_EQ(count_paths("dumps/*/torch/minority/rank_1"), 1);
}

static void end_at_the_error(int rank) {
    muster_group *group = job_open(NULL);
    job_sync();
    if (rank == 1)
        job_raise(SIGKILL);
    CHECK_STATUS(muster_barrier(group, NULL), MUSTER_ERR_PEER_LOST);
    job_raise(SIGKILL);
}

/* Most programs exit at an error with no close, or are killed by their launcher. */
TEST(a_rank_that_ends_at_an_error_has_its_dump) {
    enter_test_folder();
    setenv("MUSTER_TRACE_DIR", "dumps", 1);
    job_run(3, end_at_the_error);
    CHECK_TEXT(MUSTER(0, "trace"), "rank 1: no dump", "died", "wrote 2 dumps");
}

RANKS_TEST(only_the_latest_operations_are_kept, 1) {
    enter_test_folder();
    muster_group *group = job_open(NULL);
    for (int i = 0; i < MU_RECORD_COUNT + 10; i++)
        CHECK_OK(muster_barrier(group, NULL));
    CHECK_OK(muster_group_dump(group, "."));
    const char *trace = file_text(first_path("*/rank_0.json"));
    CHECK_EQ(occurrences(trace, "\"ph\":\"X\""), MU_RECORD_COUNT);
    CHECK(strstr(trace, "\"barrier #11\"") && !strstr(trace, "\"barrier #10\""));
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(operations_in_flight_take_a_track_each, 1) {
    enter_test_folder();
    muster_group *group = job_open(NULL);
    muster_work *works[3];
    char data[3];
    for (int tag = 0; tag < 3; tag++)
        CHECK_OK(muster_recv(group, &data[tag], 1, MUSTER_U8, 0,
                             MUSTER_CALL(.work = &works[tag], .tag = tag)));
    CHECK_OK(muster_group_dump(group, "."));
    const char *trace = file_text(first_path("*/rank_0.json"));
    CHECK_EQ(occurrences(trace, "\"state\":\"posted\""), 3);
    CHECK_TEXT(trace, "\"tid\":1,", "\"tid\":2,", "\"tid\":3,");
    muster_group_abort(group, NULL);
    for (int tag = 0; tag < 3; tag++)
        muster_work_release(works[tag]);
    muster_group_close(group);
}

RANKS_TEST(a_dump_that_cannot_be_written_says_why_and_harms_nothing, 1) {
    enter_test_folder();
    unsetenv("MUSTER_TRACE_DIR");
    muster_group *group = job_open(NULL);
    char endless[5000] = {0};
    write_file("file", "kept", 4);
    CHECK_ERROR(muster_group_dump(group, NULL), MUSTER_ERR_INVALID, "MUSTER_TRACE_DIR");
    CHECK_ERROR(muster_group_dump(group, "file"), MUSTER_ERR_SYSTEM, "\"file/", "Not a directory");
    CHECK_ERROR(muster_group_dump(group, memset(endless, 'x', sizeof endless - 1)),
                MUSTER_ERR_INVALID, "bytes");
    CHECK_TEXT(file_text("file"), "kept");
    CHECK_OK(muster_barrier(group, NULL));
    CHECK_OK(muster_group_close(group));
}
