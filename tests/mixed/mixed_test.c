/* Groups that follow PyTorch's conventions. Here muster plays every rank; PyTorch itself takes
 * part in tests/python/mixed_test.py. */
#include "gpu/harness.h"

#include <stdlib.h>

enum { BYTES = 64 };

static muster_group *open_mixed(uint32_t flags) {
    unsetenv("MUSTER_NCCL_MODE");
    return job_open(MUSTER_OPTIONS(.device = "cuda", .flags = flags));
}

static void pass_around(int rank, uint32_t flags) {
    muster_group *group = open_mixed(flags);
    void *data = gpu_filled(BYTES, rank);
    void *out = gpu_alloc(BYTES);
    muster_work *work = NULL;
    muster_transfer ring[] = {{MUSTER_SEND, data, BYTES, MUSTER_U8, (rank + 1) % 3, 0},
                              {MUSTER_RECV, out, BYTES, MUSTER_U8, (rank + 2) % 3, 0}};
    /* The receiver posts before the sender may, so a post that blocked would hang. */
    if (rank == 1)
        CHECK_OK(muster_recv(group, out, BYTES, MUSTER_U8, 2, MUSTER_CALL(.work = &work)));
    job_sync();
    if (rank == 2)
        CHECK_OK(muster_send(group, data, BYTES, MUSTER_U8, 1, MUSTER_CALL(.work = &work)));
    if (work)
        CHECK_OK(gpu_finish(work));
    CHECK(rank != 1 || gpu_holds(out, BYTES, 2));
    CHECK_OK(muster_batch(group, ring, 2, NULL));
    CHECK_OK(muster_group_flush(group));
    CHECK(gpu_holds(out, BYTES, (rank + 2) % 3));
    gpu_check_sum(group);
    job_sync();
    CHECK_OK(muster_group_close(group));
}

GPU_TEST(lazy_ranks_exchange_data, 3) {
    pass_around(rank, MUSTER_TORCH_LAZY);
}

GPU_TEST(eager_ranks_exchange_data, 3) {
    pass_around(rank, MUSTER_TORCH_EAGER);
}

#define CHECK_REFUSED(call, what) CHECK_ERROR(call, MUSTER_ERR_UNSUPPORTED, "PyTorch's ranks", what)

GPU_TEST_ONCE(what_pytorch_cannot_join_is_refused, 2) {
    muster_group *group = open_mixed(MUSTER_TORCH_LAZY);
    muster_group *child = NULL;
    char *data = gpu_alloc(BYTES);
    size_t counts[] = {1, 2};
    CHECK_REFUSED(muster_barrier(group, MUSTER_CALL(.flags = MUSTER_HOST_BUFFERS)), "host buffers");
    CHECK_REFUSED(muster_send(group, data, 1, MUSTER_U8, 1 - rank, MUSTER_CALL(.tag = 1)), "tag");
    CHECK_REFUSED(muster_send(group, data, 0, MUSTER_U8, 1 - rank, NULL), "empty");
    CHECK_REFUSED(muster_send(group, data, 1, MUSTER_U8, rank, NULL), "oneself");
    CHECK_REFUSED(muster_all_gather_v(group, data + 8, data, counts, MUSTER_U8, NULL), "_v");
    CHECK_REFUSED(muster_buffer_register(group, data, BYTES), "registered");
    CHECK_REFUSED(muster_group_split(group, 0, 0, &child), "split");
    CHECK_REFUSED(muster_group_subgroup(group, &rank, 1, &child), "subgroup");
    CHECK_REFUSED(muster_group_shrink(group, 1, &child), "shrink");
    CHECK_REFUSED(muster_group_grow(group, 3, &child), "grow");
    CHECK_REFUSED(muster_group_suspend(group, NULL), "suspend");
    CHECK_OK(muster_suspend_all());
    gpu_check_sum(group);
    job_sync();
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(a_call_that_no_peer_makes_ends_by_its_deadline, 3) {
    muster_group *group = open_mixed(MUSTER_TORCH_LAZY);
    muster_call *call = MUSTER_CALL(.timeout_ms = 300);
    job_sync();
    /* The first waits inside NCCL, and the second for an id in the store. */
    if (rank == 0)
        CHECK_ERROR(muster_barrier(group, call), MUSTER_ERR_TIMEOUT, "PyTorch's", "no device_id");
    if (rank == 2)
        CHECK_ERROR(muster_recv(group, gpu_alloc(1), 1, MUSTER_U8, 1, call), MUSTER_ERR_TIMEOUT,
                    "from rank 1", "PyTorch's");
    job_sync();
    CHECK_STATUS(muster_group_close(group), rank == 1 ? MUSTER_OK : MUSTER_ERR_TIMEOUT);
}

static muster_status try_open(const char *device, int size, uint32_t flags) {
    muster_group *group = NULL;
    return muster_group_open(MUSTER_OPTIONS(.rendezvous = "file:///absent", .world_size = size,
                                            .device = device, .flags = flags),
                             &group);
}

TEST(options_that_cannot_work_are_refused) {
    uint32_t lazy = MUSTER_TORCH_LAZY;
    CHECK_ERROR(try_open("cuda", 2, lazy | MUSTER_TORCH_EAGER), MUSTER_ERR_INVALID, "not both");
    CHECK_ERROR(try_open("cpu", 2, lazy), MUSTER_ERR_INVALID, "\"cuda\" device");
    CHECK_ERROR(try_open("cuda", 1, lazy), MUSTER_ERR_INVALID, "group of one");
    CHECK_ERROR(try_open("cuda", 129, lazy), MUSTER_ERR_UNSUPPORTED, "RANKS_PER_ROOT to 129");
    setenv("MUSTER_NCCL_MODE", "blocking", 1);
    CHECK_ERROR(try_open("cuda", 2, lazy), MUSTER_ERR_UNSUPPORTED, "MUSTER_NCCL_MODE");
}
