/* A rank that recovers brings the whole job along. */
#include "support/job.h"

#include <signal.h>

static muster_group *split_by(muster_group *parent, int color, const char *description) {
    muster_group *child = NULL;
    CHECK_OK(muster_group_split(parent, color, 0, &child));
    CHECK_OK(muster_group_describe(child, description, NULL));
    CHECK_OK(muster_group_ready(child, MUSTER_FOREVER));
    return child;
}

static muster_status wait_for_nothing(muster_group *group) {
    char byte = 0;
    return muster_recv(group, &byte, 1, MUSTER_U8, MUSTER_ANY_RANK, NULL);
}

static void shrink_and_work(muster_group *world, int size) {
    muster_group *survivors = NULL;
    CHECK_OK(muster_group_shrink(world, size, &survivors));
    muster_group *part = split_by(survivors, 0, NULL);
    CHECK_OK(muster_group_abort_tree(world, "late"));
    CHECK_OK(muster_barrier(part, NULL));
    CHECK_OK(muster_barrier(survivors, NULL));
    CHECK_OK(muster_group_close(part));
    CHECK_OK(muster_group_close(survivors));
}

/* Ranks 0 and 1 share no group but the world with those that fail. */
RANKS_TEST(a_mismatch_in_one_part_frees_those_who_wait_in_a_grandchild, 4) {
    muster_group *world = job_open(NULL);
    muster_group *stranger = job_open(MUSTER_OPTIONS(.name = "stranger"));
    muster_group *half = split_by(world, rank / 2, "half");
    muster_group *inner = split_by(half, 0, "inner");
    float data[4] = {0};
    CHECK_OK(muster_group_close(half));
    job_sync();
    if (rank >= 2)
        CHECK_STATUS(muster_all_reduce(inner, data, data, rank, MUSTER_F32, MUSTER_SUM, NULL),
                     MUSTER_ERR_MISMATCH);
    else
        CHECK_ERROR(wait_for_nothing(inner), MUSTER_ERR_MISMATCH,
                    "recovers from a failure of group \"inner\"", "rank 3 (group rank 1) passed 3");
    CHECK_OK(muster_group_abort_tree(world, "not the first cause"));
    CHECK_ERROR(muster_barrier(world, NULL), MUSTER_ERR_MISMATCH, "passed 3");
    shrink_and_work(world, 4);
    CHECK_OK(muster_barrier(stranger, NULL));
    muster_group_close(inner);
    muster_group_close(world);
    CHECK_OK(muster_group_close(stranger));
}

RANKS_TEST(a_death_frees_those_who_wait_in_a_healthy_part, 4) {
    muster_group *world = job_open(NULL);
    muster_group *half = split_by(world, rank / 2, "half");
    job_sync();
    if (rank == 3)
        job_raise(SIGKILL);
    CHECK_ERROR(wait_for_nothing(half), MUSTER_ERR_PEER_LOST, "rank 3 (", "died");
    CHECK_OK(muster_group_abort_tree(world, NULL));
    shrink_and_work(world, 3);
    muster_group_close(half);
    muster_group_close(world);
}

RANKS_TEST(an_adopted_group_goes_too_even_if_it_comes_late, 2) {
    muster_group *world = job_open(NULL);
    muster_group *early = job_open(MUSTER_OPTIONS(.name = "early"));
    muster_group *late = job_open(MUSTER_OPTIONS(.name = "late"));
    CHECK_OK(muster_group_adopt(world, early));
    CHECK_ERROR(muster_group_adopt(early, world), MUSTER_ERR_INVALID, "descend from itself");
    job_sync();
    if (rank == 1) {
        CHECK_OK(muster_group_abort_tree(world, "a bad batch"));
        CHECK_OK(muster_group_adopt(world, late));
    }
    CHECK_ERROR(wait_for_nothing(early), MUSTER_ERR_ABORTED, "rank 1 aborted", "a bad batch");
    CHECK_ERROR(wait_for_nothing(late), MUSTER_ERR_ABORTED, "a bad batch");
    muster_group_close(late);
    muster_group_close(early);
    muster_group_close(world);
}
