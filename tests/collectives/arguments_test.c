/* A bad argument is refused with its name, nothing is posted, and the group goes on working. */
#include "collectives/sums.h"

#define REFUSED(call, ...) CHECK_ERROR(call, MUSTER_ERR_INVALID, __VA_ARGS__)

/* Only rank 1 errs: were a refused call counted, the ranks' later calls would not pair up. */
#define REFUSALS_TEST(name)                     \
    static void name##_on(muster_group *group); \
    RANKS_TEST(name, 2) {                       \
        muster_group *group = job_open(NULL);   \
        if (rank == 1)                          \
            name##_on(group);                   \
        check_sum(group, 9);                    \
        CHECK_OK(muster_group_close(group));    \
    }                                           \
    static void name##_on(muster_group *group)

static float a[16], b[16];
static const size_t twos[] = {2, 2};

TEST(a_null_group) {
    REFUSED(muster_barrier(NULL, NULL), "group");
    REFUSED(muster_all_reduce(NULL, a, b, 1, MUSTER_F32, MUSTER_SUM, NULL), "group");
    REFUSED(muster_all_gather_v(NULL, a, b, twos, MUSTER_F32, NULL), "group");
    REFUSED(muster_coalesce(NULL, NULL, 0, NULL), "group");
}

REFUSALS_TEST(unknown_types_and_ops) {
    REFUSED(muster_broadcast(group, a, 1, (muster_dtype)99, 0, NULL), "broadcast", "99");
    REFUSED(muster_all_gather(group, a, b, 1, (muster_dtype)-1, NULL), "all_gather", "-1");
    REFUSED(muster_all_to_all(group, a, b, 1, (muster_dtype)256, NULL), "all_to_all", "256");
    REFUSED(muster_all_reduce(group, a, b, 1, MUSTER_F32, (muster_op)256, NULL), "op", "256");
    REFUSED(muster_reduce(group, a, b, 1, MUSTER_F32, MUSTER_BXOR, 0, NULL), "bxor", "f32");
    REFUSED(muster_reduce_scatter(group, a, b, 0, MUSTER_BOOL, MUSTER_AVG, NULL), "avg", "bool");
}

REFUSALS_TEST(roots_outside_the_group) {
    REFUSED(muster_broadcast(group, a, 1, MUSTER_F32, 2, NULL), "root", "2");
    REFUSED(muster_gather(group, a, b, 1, MUSTER_F32, MUSTER_ANY_RANK, NULL), "root", "-1");
    REFUSED(muster_scatter_v(group, a, b, twos, MUSTER_F32, 77, NULL), "root", "77");
}

REFUSALS_TEST(missing_buffers_and_counts) {
    REFUSED(muster_all_reduce(group, NULL, b, 1, MUSTER_F32, MUSTER_SUM, NULL), "NULL");
    REFUSED(muster_all_reduce(group, a, NULL, 1, MUSTER_F32, MUSTER_SUM, NULL), "NULL");
    REFUSED(muster_broadcast(group, NULL, 1, MUSTER_F32, 0, NULL), "NULL");
    REFUSED(muster_gather(group, a, NULL, 1, MUSTER_F32, 1, NULL), "NULL");
    REFUSED(muster_scatter(group, NULL, b, 1, MUSTER_F32, 1, NULL), "NULL");
    REFUSED(muster_all_gather_v(group, a, b, NULL, MUSTER_F32, NULL), "counts");
    REFUSED(muster_all_to_all_v(group, a, twos, b, NULL, MUSTER_F32, NULL), "counts");
    REFUSED(muster_all_to_all_v(group, a, NULL, b, twos, MUSTER_F32, NULL), "counts");
    REFUSED(muster_coalesce(group, NULL, 1, NULL), "NULL");
}

REFUSALS_TEST(misaligned_elements) {
    REFUSED(muster_all_reduce(group, (char *)a + 1, b, 1, MUSTER_F32, MUSTER_SUM, NULL), "align");
    REFUSED(muster_all_gather(group, a, (char *)b + 2, 1, MUSTER_F32, NULL), "align");
}

REFUSALS_TEST(overlaps_that_are_not_in_place) {
    REFUSED(muster_all_reduce(group, a, a + 1, 4, MUSTER_F32, MUSTER_SUM, NULL), "overlap");
    REFUSED(muster_all_gather(group, a + 1, a, 4, MUSTER_F32, NULL), "overlap");
    REFUSED(muster_reduce_scatter(group, a, a + 7, 4, MUSTER_F32, MUSTER_SUM, NULL), "overlap");
    REFUSED(muster_all_to_all(group, a, a + 4, 4, MUSTER_F32, NULL), "overlap");
    REFUSED(muster_all_to_all_v(group, a, (size_t[]){1, 2}, a, (size_t[]){3, 2}, MUSTER_F32, NULL),
            "all_to_all_v");
}

REFUSALS_TEST(sizes_that_overflow) {
    size_t halves[] = {SIZE_MAX / 2 + 1, SIZE_MAX / 2 + 1};
    REFUSED(muster_broadcast(group, a, SIZE_MAX / 4 + 1, MUSTER_F32, 0, NULL), "too");
    REFUSED(muster_all_gather(group, a, b, SIZE_MAX / 2 + 1, MUSTER_U8, NULL), "too");
    REFUSED(muster_all_gather_v(group, a, b, halves, MUSTER_U8, NULL), "too");
}

REFUSALS_TEST(a_share_for_itself_that_differs) {
    REFUSED(muster_all_to_all_v(group, a, twos, b, (size_t[]){2, 3}, MUSTER_F32, NULL), "rank 1");
}

REFUSALS_TEST(one_bad_entry_refuses_a_whole_list) {
    muster_collective list[] = {{MUSTER_ALL_REDUCE, a, a, 4, MUSTER_F32, MUSTER_SUM, 0},
                                {MUSTER_BROADCAST, NULL, b, 4, MUSTER_F32, MUSTER_SUM, 5}};
    muster_work *work = (muster_work *)(void *)a;
    REFUSED(muster_coalesce(group, list, 2, MUSTER_CALL(.work = &work)), "root", "5");
    CHECK(!work);
    list[1].kind = 42;
    REFUSED(muster_coalesce(group, list, 2, NULL), "kind", "42");
}

REFUSALS_TEST(bad_children) {
    muster_group *child = NULL;
    REFUSED(muster_group_split(group, -2, 0, &child), "color", "-2");
    REFUSED(muster_group_split(group, 0, 0, NULL), "child");
    REFUSED(muster_group_subgroup(group, (int[]){1, 2}, 2, &child), "rank 2");
    REFUSED(muster_group_subgroup(group, (int[]){1, 1}, 2, &child), "rank 1");
    REFUSED(muster_group_subgroup(group, (int[]){0}, 1, &child), "rank 1");
    REFUSED(muster_group_subgroup(group, (int[]){1}, 0, &child), "subgroup");
    REFUSED(muster_group_subgroup(group, NULL, 1, &child), "subgroup");
    CHECK(!child);
}
