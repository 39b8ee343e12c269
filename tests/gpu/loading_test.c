/* What is missing or wrong, said clearly; and what each version and mode leads to. Stand-ins only.
 */
#include "harness.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static void check_cannot_form(const char *device, muster_status status, const char *piece,
                              const char *other_piece) {
    muster_group *group = NULL;
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.device = device), &group));
    CHECK_ERROR(muster_group_ready(group, MUSTER_FOREVER), status, piece, other_piece);
    CHECK_STATUS(muster_group_close(group), status);
}

TEST(a_missing_driver_is_named) {
    char text[256];
    if (dlopen("libcuda.so.1", RTLD_LAZY))
        test_skip("this machine has a CUDA driver");
    CHECK_ERROR(muster_probe("cuda", text, sizeof text), MUSTER_ERR_DEVICE, "libcuda.so.1");
    check_cannot_form("cuda", MUSTER_ERR_DEVICE, "cannot load the CUDA driver", "libcuda.so.1");
}

GPU_TEST_ONCE(a_missing_gpu_is_named, 1) {
    check_cannot_form("cuda:16", MUSTER_ERR_DEVICE, "no device cuda:16", "lists 16");
    setenv("STAND_IN_DEVICES", "0", 1);
    setenv("CUDA_VISIBLE_DEVICES", "7", 1);
    check_cannot_form("cuda", MUSTER_ERR_DEVICE, "CUDA_ERROR_NO_DEVICE",
                      "CUDA_VISIBLE_DEVICES is \"7\"");
}

GPU_TEST_ONCE(a_missing_nccl_is_named, 2) {
    setenv("MUSTER_NCCL_LIBRARY", "/nowhere/libnccl.so", 1);
    check_cannot_form("cuda", MUSTER_ERR_DEVICE, "/nowhere/libnccl.so", "MUSTER_NCCL_LIBRARY");
}

GPU_TEST_ONCE(another_library_or_an_old_nccl_is_refused, 1) {
    char text[256];
    setenv("STAND_IN_NCCL_VERSION", "21701", 1);
    CHECK_ERROR(muster_probe("nccl", text, sizeof text), MUSTER_ERR_DEVICE, "NCCL 2.17.1", "2.18");
    setenv("MUSTER_NCCL_LIBRARY", "libc.so.6", 1);
    CHECK_ERROR(muster_probe("nccl", text, sizeof text), MUSTER_ERR_DEVICE,
                "has no ncclGetVersion");
}

GPU_TEST_ONCE(two_ranks_that_force_nccl_on_one_gpu_are_told_the_cure, 2) {
    setenv("MUSTER_GPU_TRANSPORT", rank ? "nccl" : "auto", 1);
    check_cannot_form("cuda:0", MUSTER_ERR_DEVICE, "rank 0 and rank 1 are on the same GPU",
                      "--share-gpu");
}

GPU_TEST_ONCE(ranks_with_their_own_host_ids_share_a_gpu, 2) {
    setenv("MUSTER_GPU_TRANSPORT", "nccl", 1);
    setenv("NCCL_HOSTID", rank ? "one" : "other", 1);
    muster_group *group = job_open(MUSTER_OPTIONS(.device = "cuda:0"));
    mu_context *before = NULL;
    mu_context *after = NULL;
    CU(cuCtxGetCurrent, &before);
    CHECK_EQ(muster_group_device(group), 0);
    gpu_check_sum(group);
    CU(cuCtxGetCurrent, &after);
    CHECK(before == after);
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(a_partly_shared_group_is_told_the_cure, 3) {
    check_cannot_form(rank == 1 ? "cuda:1" : "cuda:0", MUSTER_ERR_DEVICE,
                      "rank 0 and rank 2 are on the same GPU", "NCCL 2.30.3");
}

/* The child is split from the parent's communicator, and then has no use for it. */
GPU_TEST_ONCE(a_partly_shared_group_uses_nccls_own_mode_and_its_child_ipc, 3) {
    gpu_set_flavour("23203", "auto");
    muster_group *group = job_open(MUSTER_OPTIONS(.device = rank == 1 ? "cuda:1" : "cuda:0"));
    muster_group *child = NULL;
    gpu_check_sum(group);
    CHECK_EQ(controls->mappings, 0);
    CHECK_OK(muster_group_split(group, rank % 2, 0, &child));
    gpu_check_sum(child);
    CHECK_EQ(controls->mappings_made, rank != 1);
    CHECK_OK(muster_group_close(child));
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(ranks_with_different_nccls_are_named, 2) {
    gpu_set_flavour(rank ? "22203" : "22809", "auto");
    check_cannot_form("cuda", MUSTER_ERR_MISMATCH, "rank 0 has NCCL 2.28.9",
                      "rank 1 has NCCL 2.22.3");
}

GPU_TEST_ONCE(auto_blocks_only_where_that_pays_and_revoke_exists, 1) {
    static const char *const cases[][2] = {{"22203", "NCCL 2.22.3, non-blocking"},
                                           {"22803", "NCCL 2.28.3, non-blocking"},
                                           {"22807", "NCCL 2.28.7, blocking"},
                                           {"23203", "NCCL 2.32.3, blocking"}};
    char text[1024];
    for (size_t i = 0; i < MU_LENGTH(cases); i++) {
        gpu_set_flavour(cases[i][0], "auto");
        CHECK_OK(muster_probe("nccl", text, sizeof text));
        CHECK_TEXT(text, cases[i][1]);
    }
    CHECK_OK(muster_probe("cuda", text, sizeof text));
    CHECK_TEXT(text, "CUDA 12.4", "cuda:0 Stand-in GPU 0");
}

GPU_TEST(nccls_threads_never_depend_on_a_callers_thread_local_state, 2) {
    muster_group *group = gpu_open();
    for (int round = 0; round < 3; round++)
        gpu_check_sum(group);
    bool may = test_knob("STAND_IN_NCCL_VERSION", 0) >= MU_NCCL_VERSION(2, 27, 0);
    CHECK(may || controls->own_jobs == 0);
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(fp8_is_refused_where_nccl_lacks_it, 2) {
    gpu_set_flavour("22203", "auto");
    muster_group *group = gpu_open();
    int32_t *data = gpu_number(0);
    CHECK_ERROR(muster_all_reduce(group, data, data, 1, MUSTER_F8E4M3, MUSTER_SUM, NULL),
                MUSTER_ERR_UNSUPPORTED, "2.24");
    CHECK_OK(muster_broadcast(group, data, 1, MUSTER_F8E4M3, 0, NULL));
    CHECK_OK(muster_group_close(group));
}

static _Atomic int streams_made;

static bool count_streams(const char *call) {
    streams_made += strcmp(call, "cuStreamCreateWithPriority") == 0;
    return false;
}

GPU_TEST_ONCE(the_reserve_of_streams_is_a_setting, 2) {
    muster_group *group = NULL;
    setenv("MUSTER_GPU_STREAMS", "4097", 1);
    CHECK_ERROR(muster_group_open(MUSTER_OPTIONS(.device = "cuda"), &group), MUSTER_ERR_INVALID,
                "MUSTER_GPU_STREAMS", "1 to 4096");
    setenv("MUSTER_GPU_STREAMS", " 40 ", 1);
    controls->fails = count_streams;
    group = gpu_open();
    CHECK_EQ(streams_made, 40 + 1); /* and the collective lane's */
    CHECK_OK(muster_group_close(group));
}
