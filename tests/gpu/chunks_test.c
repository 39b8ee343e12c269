/* CUDA's virtual memory on a shared GPU, as PyTorch's expandable segments use it. */
#include "harness.h"

#include <string.h>

#define CHUNK (2 * MU_MIB)

enum { CHUNKS = 4 };

static void map_chunk(char *at, bool is_exportable) {
    chunk_properties properties = {.type = CHUNK_IS_PINNED,
                                   .handle_types = is_exportable ? MU_CUDA_HANDLE_IS_DESCRIPTOR : 0,
                                   .location_type = MU_CUDA_LOCATION_IS_DEVICE};
    uint64_t handle = 0;
    CU(cuMemCreate, &handle, CHUNK, &properties, 0);
    CU(cuMemMap, at, CHUNK, 0, handle, 0);
    CU(cuMemRelease, handle);
    CU(cuMemSetAccess, at, CHUNK,
       &(mu_cuda_access){MU_CUDA_LOCATION_IS_DEVICE, 0, MAY_READ_AND_WRITE}, 1);
}

/* It lies in the middle of its reservation. */
static char *make_segment(size_t chunks) {
    char *base = NULL;
    CU(cuMemAddressReserve, (void **)&base, (chunks + 2) * CHUNK, 0, NULL, 0);
    for (size_t i = 1; i <= chunks; i++)
        map_chunk(base + i * CHUNK, true);
    return base + CHUNK;
}

static void broadcast_and_check(muster_group *group, char *data, size_t bytes, uint64_t seed) {
    gpu_fill(data, bytes, muster_group_rank(group) == 0 ? seed : 0);
    CHECK_OK(muster_broadcast(group, data, bytes, MUSTER_U8, 0, NULL));
    CHECK_OK(muster_group_flush(group));
    CHECK(gpu_holds(data, bytes, seed));
}

/* A sender whose data is staged is done though the receiver's stream is held. One whose data is
 * read in place has to wait. */
static bool is_read_in_place(muster_group *group, char *data, size_t bytes, uint64_t seed) {
    int rank = muster_group_rank(group);
    mu_stream *stream = gpu_stream();
    gpu_fill(data, bytes, rank == 0 ? seed : 0);
    _Atomic uint32_t *gate = rank == 1 ? gpu_gate(stream) : NULL;
    CHECK_OK(rank == 0
                 ? muster_send(group, data, bytes, MUSTER_U8, 1, MUSTER_CALL(.stream = stream))
                 : muster_recv(group, data, bytes, MUSTER_U8, 0, MUSTER_CALL(.stream = stream)));
    for (int ms = 0; ms < 200 && driver.cuStreamQuery(stream) == MU_CUDA_NOT_READY; ms++)
        test_sleep_ms(1);
    bool waits = driver.cuStreamQuery(stream) == MU_CUDA_NOT_READY;
    job_sync();
    if (gate)
        *gate = 1;
    CHECK_OK(muster_group_flush(group));
    CHECK(gpu_holds(data, bytes, seed));
    return waits;
}

SHARED_TEST(a_buffer_of_several_chunks_is_read_in_place_from_its_second_use, 2) {
    muster_group *group = gpu_open();
    char *data = make_segment(CHUNKS) + 1001;
    broadcast_and_check(group, data, 3 * CHUNK, 1);
    CHECK(is_read_in_place(group, data, 3 * CHUNK, 2));
    CHECK(is_read_in_place(group, data + CHUNK, CHUNK, 3));
    CHECK(!controls || controls->mappings_made == rank * (CHUNKS + 1));
    CHECK_OK(muster_group_close(group));
    CHECK(!controls || controls->mappings == 0);
}

SHARED_TEST(a_buffer_of_more_chunks_than_one_call_sends_is_shared_by_and_by, 2) {
    enum { MANY = 70 };
    muster_group *group = gpu_open();
    char *data = make_segment(MANY);
    for (int use = 1; use <= 3; use++) {
        gpu_fill(data + (MANY - 1) * CHUNK, CHUNK, rank == 0 ? use : 0);
        CHECK_OK(muster_broadcast(group, data, MANY * CHUNK, MUSTER_U8, 0, NULL));
        CHECK(gpu_holds(data + (MANY - 1) * CHUNK, CHUNK, use));
    }
    CHECK(!controls || controls->mappings_made == rank * (MANY + 1));
    CHECK_OK(muster_group_close(group));
}

SERIAL_TEST(a_chunk_that_is_replaced_meets_no_stale_mapping, 3) {
    muster_group *group = gpu_open();
    char *data = make_segment(CHUNKS);
    for (int round = 0; round <= CHUNKS; round++) {
        broadcast_and_check(group, data, CHUNKS * CHUNK, 10 + round);
        broadcast_and_check(group, data, CHUNKS * CHUNK, 30 + round);
        CU(cuMemUnmap, data + round % CHUNKS * CHUNK, CHUNK);
        map_chunk(data + round % CHUNKS * CHUNK, true);
    }
    CHECK(!controls || controls->mappings_made == (rank > 0) * (2 * CHUNKS + 1));
    CHECK_OK(muster_group_close(group));
}

/* Servers give their memory away and map new memory at the same addresses, to keep their graphs. */
SHARED_TEST(a_graph_outlives_the_chunks_that_it_was_captured_on, 2) {
    muster_group *group = gpu_open();
    char *data = make_segment(1);
    mu_stream *stream = gpu_stream();
    broadcast_and_check(group, data, CHUNK, 1);
    broadcast_and_check(group, data, CHUNK, 2);
    CU(cuStreamBeginCapture_v2, stream, 1);
    CHECK_OK(muster_broadcast(group, data, CHUNK, MUSTER_U8, 0, MUSTER_CALL(.stream = stream)));
    mu_cuda_exec *graph = gpu_end_capture(stream);
    CU(cuMemUnmap, data, CHUNK);
    map_chunk(data, true);
    gpu_fill(data, CHUNK, rank == 0 ? 3 : 0);
    CU(cuGraphLaunch, graph, stream);
    CU(cuStreamSynchronize, stream);
    CHECK(gpu_holds(data, CHUNK, 3));
    CU(cuGraphExecDestroy, graph);
    CHECK_OK(muster_group_close(group));
}

SHARED_TEST(the_kernel_reduces_out_of_chunks, 3) {
    enum { COUNT = 3 * CHUNK / sizeof(int32_t) };
    muster_group *group = gpu_open();
    int32_t *data = (int32_t *)(void *)make_segment(CHUNKS) + 1;
    for (int32_t use = 1; use <= 3; use++) {
        for (size_t at = 0; at < COUNT; at += COUNT / 7)
            gpu_upload(data + at, &(int32_t){use * (rank + 1)}, sizeof *data);
        CHECK_OK(muster_all_reduce(group, data, data, COUNT, MUSTER_I32, MUSTER_SUM, NULL));
        for (size_t at = 0; at < COUNT; at += COUNT / 7)
            CHECK_EQ(gpu_read_number(data + at), 6 * use);
    }
    CHECK_OK(muster_group_close(group));
}

SHARED_TEST(a_buffer_with_a_chunk_that_cannot_be_exported_is_staged, 2) {
    muster_group *group = gpu_open();
    char *data = make_segment(CHUNKS);
    CU(cuMemUnmap, data + CHUNK, CHUNK);
    map_chunk(data + CHUNK, false);
    for (int use = 1; use <= 3; use++)
        broadcast_and_check(group, data, CHUNKS * CHUNK, use);
    CHECK_OK(muster_group_close(group));
}

SHARED_TEST(unmapped_chunks_are_given_back_when_reclaim_returns, 2) {
    muster_group *group = gpu_open();
    char *data = make_segment(CHUNKS);
    broadcast_and_check(group, data, CHUNKS * CHUNK, 1);
    broadcast_and_check(group, data, CHUNKS * CHUNK, 2);
    job_sync();
    if (rank == 0) {
        CU(cuMemUnmap, data, CHUNK);
        CHECK_OK(muster_group_reclaim(group, MUSTER_FOREVER));
    }
    job_sync();
    CHECK(!controls || controls->mappings == rank * CHUNKS);
    job_sync();
    CHECK_OK(muster_group_suspend(group, NULL));
    CHECK(!controls || controls->mappings == 0);
    CHECK_OK(muster_group_resume(group, NULL));
    broadcast_and_check(group, data + CHUNK, 2 * CHUNK, 3);
    CHECK(is_read_in_place(group, data + CHUNK, 2 * CHUNK, 4));
    CHECK_OK(muster_group_close(group));
}

static const char *failing_call;

static bool is_failing(const char *call) {
    return strcmp(call, failing_call) == 0;
}

static void run_sharing_on_stand_ins(int size, void (*body)(int rank)) {
    if (gpu_is_real())
        test_skip("it needs the stand-ins");
    gpu_run_sharing(size, body);
}

GPU_TEST_WITH(run_sharing_on_stand_ins, a_driver_that_refuses_any_step_costs_only_the_staging, 2) {
    static const char *const calls[] = {
        "cuMemGetAddressRange_v2", "cuMemRetainAllocationHandle",    "cuMemExportToShareableHandle",
        "cuMemAddressReserve",     "cuMemImportFromShareableHandle", "cuMemMap",
        "cuMemSetAccess"};
    for (size_t i = 0; i < MU_LENGTH(calls); i++) {
        char *data = make_segment(2);
        int objects = controls->live_objects;
        muster_group *group = gpu_open();
        failing_call = calls[i];
        controls->fails = is_failing;
        broadcast_and_check(group, data, 2 * CHUNK, 1);
        broadcast_and_check(group, data, 2 * CHUNK, 2);
        CHECK_EQ(controls->mappings, rank);
        job_sync();
        CHECK_OK(muster_group_close(group));
        controls->fails = NULL;
        CHECK_EQ(controls->live_objects, objects);
    }
}
