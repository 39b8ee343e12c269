/* Messages give ranks by their numbers in the whole job, and groups by their descriptions. */
#include "observing/programs.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Ranks 2 and 3 of the job are ranks 0 and 1 of one half. */
static muster_group *open_half(muster_group *world, int rank) {
    muster_group *half = NULL;
    CHECK_OK(muster_group_split(world, rank / 2, 0, &half));
    CHECK_OK(muster_group_describe(half, "mesh_tp", NULL));
    CHECK_OK(muster_group_ready(half, MUSTER_FOREVER));
    job_sync();
    return half;
}

static void close_both(muster_group *child, muster_group *world) {
    job_sync();
    muster_group_close(child);
    muster_group_close(world);
}

RANKS_TEST(a_mismatch_in_a_split, 4) {
    muster_group *world = job_open(NULL);
    muster_group *half = open_half(world, rank);
    float data[16] = {0};
    if (rank >= 2)
        CHECK_ERROR(muster_broadcast(half, data, 16, MUSTER_F32, rank - 2, NULL),
                    MUSTER_ERR_MISMATCH, "on group \"mesh_tp\"",
                    "rank 3 (group rank 1) passed root 3", "rank 2 (group rank 0) passed root 2");
    close_both(half, world);
}

RANKS_TEST(a_timeout_in_a_subgroup_of_a_split, 4) {
    muster_group *world = job_open(NULL);
    muster_group *half = open_half(world, rank);
    muster_group *reversed = NULL;
    char byte = 0;
    CHECK_OK(muster_group_subgroup(half, (int[]){1, 0}, 2, &reversed));
    CHECK_OK(muster_group_ready(reversed, MUSTER_FOREVER));
    if (rank == 2)
        CHECK_ERROR(muster_recv(reversed, &byte, 1, MUSTER_U8, 0, MUSTER_CALL(.timeout_ms = 600)),
                    MUSTER_ERR_TIMEOUT, "recv #1 from rank 3 on group", "in rank 2's recv",
                    "rank 3 (group rank 0");
    job_sync();
    muster_group_close(reversed);
    close_both(half, world);
}

RANKS_TEST(a_death_and_the_shrinks_after_it, 4) {
    muster_group *world = job_open(NULL);
    muster_group *part = NULL, *smaller_part = NULL, *smaller_world = NULL;
    CHECK_OK(muster_group_split(world, rank == 0 ? MUSTER_NO_COLOR : 0, 0, &part));
    if (part) {
        CHECK_OK(muster_group_describe(part, "workers", NULL));
        CHECK_OK(muster_group_ready(part, MUSTER_FOREVER));
    }
    job_sync();
    if (rank == 1)
        job_raise(SIGKILL);
    if (part) {
        CHECK_ERROR(muster_barrier(part, NULL), MUSTER_ERR_PEER_LOST, "rank 1 (group rank 0, host");
        CHECK_OK(muster_group_shrink(part, 2, &smaller_part));
        if (rank == 3)
            CHECK_OK(muster_group_abort(smaller_part, NULL));
        CHECK_ERROR(muster_barrier(smaller_part, NULL), MUSTER_ERR_ABORTED, "group \"workers\"",
                    "rank 3 (group rank 1) aborted");
    }
    CHECK_OK(muster_group_shrink(world, 3, &smaller_world));
    if (rank == 3)
        CHECK_OK(muster_group_abort(smaller_world, NULL));
    CHECK_ERROR(muster_barrier(smaller_world, NULL), MUSTER_ERR_ABORTED, "rank 2 aborted");
    close_both(smaller_part, part);
    close_both(smaller_world, world);
}

static void hang_and_dump(int rank) {
    char pid[16];
    muster_work *work = NULL;
    muster_group *group = job_open(MUSTER_OPTIONS(.name = "2@9615"));
    CHECK_OK(muster_group_describe(group, "mesh \"dp\"", (int[]){6, 7, 12}));
    CHECK_OK(muster_barrier(group, NULL));
    if (rank == 0) {
        CHECK_OK(muster_barrier(group, MUSTER_CALL(.work = &work)));
        snprintf(pid, sizeof pid, "%d", (int)getpid());
        while (!strstr(MUSTER(0, "status", "--pid", pid), "waits for ranks 7,12 (group ranks 1-2)"))
            test_sleep_ms(20);
        CHECK_TEXT(program_output(), "group \"mesh \\\"dp\\\"\"", "rank 6 ", "rank 12 ");
        CHECK_TEXT(MUSTER(0, "status", "--json", "--pid", pid), "\"name\": \"2@9615\"",
                   "\"description\": \"mesh \\\"dp\\\"\"", "\"job_rank\": 12,");
    }
    if (rank != 1)
        CHECK_OK(muster_group_dump(group, "dumps"));
    job_sync();
    if (rank != 0)
        CHECK_OK(muster_barrier(group, NULL));
    muster_work_release(work);
    CHECK_OK(muster_group_close(group));
}

TEST(status_and_dumps_of_a_group_that_was_opened_apart) {
    enter_test_folder();
    job_run(3, hang_and_dump);
    CHECK_TEXT(MUSTER(0, "trace", "dumps"), "group \"mesh \\\"dp\\\"\"", "  rank 6 (host",
               "  rank 7: no dump\n  rank 12 (host");
    CHECK_TEXT(file_text("muster-trace.json"), "rank 12 (host");
}

RANKS_TEST(bad_descriptions_are_refused_and_change_nothing, 2) {
    muster_group *group = job_open(NULL);
    char too_long[129] = {0};
    memset(too_long, 'x', sizeof too_long - 1);
    CHECK_ERROR(muster_group_describe(group, too_long, NULL), MUSTER_ERR_INVALID, "127 bytes");
    CHECK_ERROR(muster_group_describe(group, "a", (int[]){4, 4}), MUSTER_ERR_INVALID, "4 twice");
    CHECK_ERROR(muster_group_describe(group, "a", (int[]){4, -1}), MUSTER_ERR_INVALID, "negative");
    job_sync();
    if (rank == 1)
        CHECK_OK(muster_group_abort(group, NULL));
    CHECK_ERROR(muster_barrier(group, NULL), MUSTER_ERR_ABORTED, "\"world\": rank 1 aborted");
    muster_group_close(group);
}
