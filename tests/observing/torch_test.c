/* PyTorch's own torchfrtrace, on the dumps of real groups. */
#include "observing/programs.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

enum { RANKS = 4 };

static const char *analyse(void (*body)(int rank)) {
    enter_test_folder();
    if (run_program(WORDS("sh", "-c", "command -v torchfrtrace")) != 0)
        test_skip("torchfrtrace is not on the PATH");
    setenv("MUSTER_TRACE_DIR", "dumps", 1);
    job_run(RANKS, body);
    return expect_exit(0, WORDS("torchfrtrace", first_path("dumps/*/torch")));
}

/* Enough calls to wrap the recorder, on some ranks further than on others. */
static void call_everything(int rank) {
    muster_group *group = job_open(MUSTER_OPTIONS(.name = "odd \xff\n name"));
    static float in[64], out[64];
    const size_t counts[RANKS] = {1, 0, 2, 4}, twos[RANKS] = {2, 2, 2, 2};
    for (int round = 0; round < 170; round++) {
        muster_dtype dtype = round % (MUSTER_BOOL + 1);
        CHECK_OK(muster_barrier(group, NULL));
        CHECK_OK(muster_broadcast(group, out, 3, dtype, 1, NULL));
        CHECK_OK(muster_all_reduce(group, in, out, 3, dtype, MUSTER_MAX, NULL));
        CHECK_OK(muster_reduce(group, in, out, 3, dtype, MUSTER_SUM, 2, NULL));
        CHECK_OK(muster_reduce_scatter(group, in, out, 3, dtype, MUSTER_SUM, NULL));
        CHECK_OK(muster_all_gather(group, in, out, 3, dtype, NULL));
        CHECK_OK(muster_gather(group, in, out, 3, dtype, 3, NULL));
        CHECK_OK(muster_scatter(group, in, out, 3, dtype, 0, NULL));
        CHECK_OK(muster_all_to_all(group, in, out, 3, dtype, NULL));
        CHECK_OK(muster_reduce_scatter_v(group, in, out, counts, dtype, MUSTER_SUM, NULL));
        CHECK_OK(muster_all_gather_v(group, in, out, counts, dtype, NULL));
        CHECK_OK(muster_gather_v(group, in, out, counts, dtype, 1, NULL));
        CHECK_OK(muster_scatter_v(group, in, out, counts, dtype, 1, NULL));
        CHECK_OK(muster_all_to_all_v(group, in, twos, out, twos, dtype, NULL));
        if (rank < 2)
            CHECK_OK(rank ? muster_recv(group, out, 1, dtype, 0, NULL)
                          : muster_send(group, in, 1, dtype, 1, NULL));
    }
    CHECK_OK(muster_group_dump(group, NULL));
    CHECK_OK(muster_group_close(group));
}

TEST(it_finds_nothing_wrong_with_a_healthy_job) {
    const char *report = analyse(call_everything);
    if (strstr(report, "sequence number") || strstr(report, "collective entry") ||
        strstr(report, "coalesced"))
        FAIL("%s", report);
}

static int rank_listed_first(void) {
    DIR *folder = opendir(first_path("dumps/*/torch"));
    CHECK(folder);
    struct dirent *entry = readdir(folder);
    while (entry && entry->d_name[0] == '.')
        entry = readdir(folder);
    CHECK(entry);
    int rank = entry->d_name[strlen("rank_")] - '0';
    closedir(folder);
    return rank;
}

/* The hard case: the tool measures the others against the file that the folder lists first. */
static void let_the_first_file_differ(int rank) {
    muster_group *group = job_open(NULL);
    int *culprit = job_shared();
    float data[8] = {0};
    CHECK_OK(muster_barrier(group, NULL));
    CHECK_OK(muster_group_dump(group, NULL));
    job_sync();
    if (rank == 0)
        *culprit = rank_listed_first();
    job_sync();
    CHECK_STATUS(muster_all_reduce(group, data, data, rank == *culprit ? 4 : 8, MUSTER_F32,
                                   MUSTER_SUM, NULL),
                 MUSTER_ERR_MISMATCH);
    muster_group_close(group);
}

TEST(it_blames_the_rank_that_differs) {
    const char *report = analyse(let_the_first_file_differ);
    char blame[] = "Culprit rank ?";
    blame[sizeof blame - 2] = (char)('0' + *(int *)job_shared());
    CHECK_TEXT(report, "sequence number: 2", blame, "SIZE_OR_SYNTAX_MISMATCH");
    CHECK_EQ(occurrences(report, "Culprit"), 1);
}

static void let_rank_2_stay_away(int rank) {
    muster_group *group = job_open(NULL);
    muster_work *work = NULL;
    float data[8] = {0};
    CHECK_OK(muster_group_describe(group, "mesh_dp", (int[]){1, 3, 5, 7}));
    CHECK_OK(muster_barrier(group, NULL));
    job_sync();
    if (rank != 2 && rank != 0)
        CHECK_OK(muster_all_reduce(group, data, data, 8, MUSTER_F32, MUSTER_SUM,
                                   MUSTER_CALL(.work = &work)));
    job_sync();
    if (rank == 0)
        CHECK_STATUS(muster_all_reduce(group, data, data, 8, MUSTER_F32, MUSTER_SUM,
                                       MUSTER_CALL(.timeout_ms = 100)),
                     MUSTER_ERR_TIMEOUT);
    while (muster_group_ready(group, 0) == MUSTER_OK)
        test_sleep_ms(5);
    muster_work_release(work);
    muster_group_close(group);
}

TEST(it_names_the_rank_that_never_made_the_call_by_its_number_in_the_job) {
    CHECK_TEXT(analyse(let_rank_2_stay_away),
               "Not all ranks joining collective, sequence number: 2", "missing ranks: {5}",
               "mesh_dp");
}
