/* Split, subgroups, and groups that work side by side. */
#include "collectives/sums.h"

#include <pthread.h>

static void check_members(muster_group *child, int own_parent_rank, const int32_t *members,
                          int size) {
    int32_t mine = own_parent_rank, gathered[8];
    CHECK_EQ(muster_group_size(child), size);
    CHECK_EQ(members[muster_group_rank(child)], own_parent_rank);
    CHECK_OK(muster_all_gather(child, &mine, gathered, 1, MUSTER_I32, NULL));
    for (int i = 0; i < size; i++) {
        CHECK_EQ(gathered[i], members[i]);
        CHECK_EQ(muster_group_parent_rank(child, i), members[i]);
    }
    CHECK_EQ(muster_group_parent_rank(child, size), -1);
}

RANKS_TEST(split_orders_by_key_and_then_by_rank, 6) {
    static const int colors[] = {7, 0, 7, MUSTER_NO_COLOR, 7, 0};
    static const int keys[] = {5, INT32_MAX, INT32_MIN, 0, 5, -1};
    muster_group *group = job_open(NULL), *child = group;
    CHECK_OK(muster_group_split(group, colors[rank], keys[rank], &child));
    if (colors[rank] == 7)
        check_members(child, rank, (int32_t[]){2, 0, 4}, 3);
    else if (colors[rank] == 0)
        check_members(child, rank, (int32_t[]){5, 1}, 2);
    else
        CHECK(!child);
    check_sum(group, 100);
    CHECK_OK(muster_group_close(child));
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(a_child_outlives_its_parent_and_has_children, 4) {
    muster_group *group = job_open(NULL), *child = NULL, *grandchild = NULL;
    CHECK_OK(muster_group_split(group, 0, -rank, &child));
    CHECK_OK(muster_group_close(group));
    check_sum(child, 100000);
    CHECK_OK(muster_group_split(child, rank / 2, 0, &grandchild));
    CHECK_OK(muster_group_close(child));
    check_members(grandchild, 3 - rank, rank < 2 ? (int32_t[]){2, 3} : (int32_t[]){0, 1}, 2);
    CHECK_OK(muster_group_close(grandchild));
}

RANKS_TEST(a_subgroup_needs_only_its_members, 4) {
    muster_group *group = job_open(NULL);
    for (int round = 0; round < 3 && rank % 2 == 1; round++) {
        muster_group *child = NULL;
        CHECK_OK(muster_group_subgroup(group, (int[]){3, 1}, 2, &child));
        check_members(child, rank, (int32_t[]){3, 1}, 2);
        CHECK_OK(muster_group_close(child));
    }
    job_sync();
    check_sum(group, 100);
    CHECK_OK(muster_group_close(group));
}

/* Each rank is in two pairs of a ring, and asks first for the one that its partner asks for last.
 */
RANKS_TEST(overlapping_subgroups_form_in_any_order, 3) {
    muster_group *group = job_open(NULL), *pairs[2] = {NULL};
    muster_work *works[2] = {NULL};
    int32_t sums[2] = {rank, rank};
    int next = (rank + 1) % 3, previous = (rank + 2) % 3;
    CHECK_OK(muster_group_subgroup(group, (int[]){rank, next}, 2, &pairs[0]));
    CHECK_OK(muster_group_subgroup(group, (int[]){previous, rank}, 2, &pairs[1]));
    for (int i = 0; i < 2; i++)
        CHECK_OK(muster_all_reduce(pairs[i], &sums[i], &sums[i], 1, MUSTER_I32, MUSTER_SUM,
                                   MUSTER_CALL(.work = &works[i])));
    for (int i = 0; i < 2; i++) {
        CHECK_OK(muster_work_wait(works[i], MUSTER_FOREVER));
        CHECK_EQ(sums[i], rank + (i == 0 ? next : previous));
        muster_work_release(works[i]);
        CHECK_OK(muster_group_close(pairs[i]));
    }
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(a_broken_child_leaves_its_parent_and_sibling_whole, 4) {
    muster_group *group = job_open(NULL), *child = NULL;
    CHECK_OK(muster_group_split(group, rank / 2, 0, &child));
    float data[2] = {0};
    if (rank < 2)
        CHECK_STATUS(muster_all_reduce(child, data, data, 1 + rank, MUSTER_F32, MUSTER_SUM, NULL),
                     MUSTER_ERR_MISMATCH);
    check_sum(group, 100);
    if (rank >= 2)
        check_sum(child, 100);
    muster_group_close(child);
    CHECK_OK(muster_group_close(group));
}

static void *keep_summing(void *group) {
    for (size_t round = 0; round < 60; round++)
        check_sum(group, round % 10 == 0 ? 200000 : round);
    return NULL;
}

RANKS_TEST(independent_groups_work_from_different_threads, 4) {
    muster_group *groups[4] = {job_open(NULL), job_open(MUSTER_OPTIONS(.name = "second"))};
    CHECK_OK(muster_group_split(groups[0], rank / 2, 0, &groups[2]));
    CHECK_OK(muster_group_split(groups[0], rank % 2, 0, &groups[3]));
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        CHECK(!pthread_create(&threads[i], NULL, keep_summing, groups[(i + rank) % 4]));
    for (int i = 0; i < 4; i++)
        CHECK(!pthread_join(threads[i], NULL));
    for (int i = 0; i < 4; i++)
        CHECK_OK(muster_group_close(groups[i]));
}
