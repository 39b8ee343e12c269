/* muster_all_to_all_list. */
#include "harness.h"

#include <math.h>

enum { MOST_RANKS = 3 };

/* Some blocks are empty. */
static size_t count_between(int from, int to, size_t unit) {
    return (size_t)((from + 2 * to + 1) % 4) * unit;
}

/* Each block is an allocation of its own, and they are made in falling order. */
static void exchange(muster_group *group, size_t unit) {
    int rank = muster_group_rank(group);
    int size = muster_group_size(group);
    const void *in[MOST_RANKS];
    void *out[MOST_RANKS];
    size_t in_counts[MOST_RANKS];
    size_t out_counts[MOST_RANKS];
    for (int peer = size - 1; peer >= 0; peer--) {
        in_counts[peer] = count_between(rank, peer, unit);
        out_counts[peer] = count_between(peer, rank, unit);
        in[peer] = in_counts[peer] ? gpu_filled(4 * in_counts[peer], 10 * rank + peer) : NULL;
        out[peer] = out_counts[peer] ? gpu_filled(4 * out_counts[peer], 99) : NULL;
    }
    CHECK_OK(muster_all_to_all_list(group, in, in_counts, out, out_counts, MUSTER_I32, NULL));
    CHECK_OK(muster_group_flush(group));
    for (int peer = 0; peer < size; peer++)
        CHECK(!out[peer] || gpu_holds(out[peer], 4 * out_counts[peer], 10 * peer + rank));
}

static void exchange_in_each_size(void) {
    muster_group *group = gpu_open();
    exchange(group, 1);
    exchange(group, 300 * MU_KIB + 1);
    CHECK_OK(muster_group_close(group));
}

GPU_TEST(blocks_lie_anywhere_over_nccl, MOST_RANKS) {
    exchange_in_each_size();
}

SHARED_TEST(blocks_lie_anywhere_on_a_shared_gpu, MOST_RANKS) {
    exchange_in_each_size();
}

GPU_TEST_ONCE(blocks_lie_anywhere_in_a_group_of_one, 1) {
    exchange_in_each_size();
}

GPU_TEST_ONCE(one_input_may_go_to_all_and_a_peer_may_have_no_list, 2) {
    muster_group *group = gpu_open();
    int32_t *in = gpu_copy_of((int32_t[]){10 + rank, 20 + rank}, 2 * sizeof *in);
    int32_t *out = gpu_filled(2 * sizeof *out, 1);
    size_t counts[] = {1, 1};
    if (rank == 0)
        CHECK_OK(muster_all_to_all_list(group, (const void *[]){in, in}, counts,
                                        (void *[]){out + 1, out}, counts, MUSTER_I32, NULL));
    else
        CHECK_OK(muster_all_to_all_v(group, in, counts, out, counts, MUSTER_I32, NULL));
    CHECK_EQ(gpu_read_number(out), rank == 0 ? 11 : 10);
    CHECK_EQ(gpu_read_number(out + 1), rank == 0 ? 10 : 21);
    CHECK_OK(muster_group_close(group));
}

static muster_status post_pairs(muster_group *group, const void *in_0, const void *in_1,
                                void *out_0, void *out_1, const muster_call *call) {
    size_t counts[] = {2, 2};
    return muster_all_to_all_list(group, (const void *[]){in_0, in_1}, counts,
                                  (void *[]){out_0, out_1}, counts, MUSTER_F32, call);
}

GPU_TEST_ONCE(bad_blocks_are_refused, 2) {
    muster_group *group = NULL;
    float on_host[2] = {0};
    float *a = gpu_copy_of((float[10]){[9] = NAN}, 10 * sizeof *a);
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.device = gpu_device(), .flags = MUSTER_CHECK_NAN),
                               &group));
    CHECK_ERROR(post_pairs(group, a, a + 2, a + 3, a + 6, NULL), MUSTER_ERR_INVALID, "overlaps");
    CHECK_ERROR(post_pairs(group, a + 5, a, a + 4, a + 2, NULL), MUSTER_ERR_INVALID, "overlaps");
    CHECK_ERROR(post_pairs(group, a, a + 2, a + 5, a + 4, NULL), MUSTER_ERR_INVALID, "overlaps");
    CHECK_ERROR(post_pairs(group, a, NULL, a + 4, a + 6, NULL), MUSTER_ERR_INVALID,
                "all_to_all_list", "input for rank 1 is NULL");
    CHECK_ERROR(post_pairs(group, a, a + 2, (char *)(a + 4) + 1, a + 8, NULL), MUSTER_ERR_INVALID,
                "output for rank 0 is not aligned");
    CHECK_ERROR(post_pairs(group, a, a + 2, a + 4, on_host, NULL), MUSTER_ERR_INVALID, "memory");
    CHECK_ERROR(post_pairs(group, a, a + 8, a + 4, a + 6, NULL), MUSTER_ERR_INVALID, "NaN",
                "block for rank 1");
    CHECK_ERROR(
        post_pairs(group, a, a + 2, a + 4, a + 6, MUSTER_CALL(.flags = MUSTER_HOST_BUFFERS)),
        MUSTER_ERR_UNSUPPORTED, "muster_all_to_all_v");
    gpu_check_sum(group);
    CHECK_OK(muster_group_close(group));
}
