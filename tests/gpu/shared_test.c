/* Ranks that share a GPU: matching, kinds of memory, mappings, the kernel and graphs. */
#include "harness.h"

#include "gpu/ipc/ipc.h"
#include "host/reduce/reduce.h"
#include "model/values.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define LARGE (3 * MU_MIB)

static muster_status pass(muster_group *group, void *data, size_t bytes, const muster_call *call) {
    return muster_group_rank(group) == 0 ? muster_send(group, data, bytes, MUSTER_U8, 1, call)
                                         : muster_recv(group, data, bytes, MUSTER_U8, 0, call);
}

static void pass_and_check(muster_group *group, void *data, size_t bytes, uint64_t seed) {
    gpu_fill(data, bytes, muster_group_rank(group) == 0 ? seed : 0);
    CHECK_OK(pass(group, data, bytes, NULL));
    CHECK_OK(muster_group_flush(group));
    CHECK(gpu_holds(data, bytes, seed));
}

/* ---- Matching ---- */

SERIAL_TEST(a_transfer_overtakes_one_with_another_tag, 2) {
    muster_group *group = gpu_open();
    void *early = gpu_filled(LARGE, rank ? 0 : 1);
    void *late = gpu_filled(LARGE, rank ? 0 : 2);
    muster_work *work = NULL;
    if (rank == 0)
        CHECK_OK(pass(group, early, LARGE, MUSTER_CALL(.tag = 1, .work = &work)));
    CHECK_OK(pass(group, late, LARGE, MUSTER_CALL(.tag = 2)));
    CHECK(gpu_holds(late, LARGE, 2));
    if (rank == 0)
        CHECK_STATUS(muster_work_wait(work, 0), MUSTER_PENDING);
    job_sync();
    if (rank == 1)
        CHECK_OK(pass(group, early, LARGE, MUSTER_CALL(.tag = 1, .work = &work)));
    CHECK_OK(gpu_finish(work));
    CHECK(gpu_holds(early, LARGE, 1));
    CHECK_OK(muster_group_close(group));
}

/* Rank 0 posts before the transport can be known. */
SERIAL_TEST(a_batch_that_is_posted_while_the_group_forms_matches_by_tag, 2) {
    muster_group *group = NULL;
    muster_work *work = NULL;
    int32_t *numbers = gpu_copy_of(rank ? (int32_t[3]){0} : (int32_t[3]){10, 11, 12}, 12);
    muster_transfer batch[] = {{MUSTER_SEND, numbers, 1, MUSTER_I32, 1, 0},
                               {MUSTER_SEND, numbers + 1, 1, MUSTER_I32, 1, 1},
                               {MUSTER_SEND, numbers + 2, 1, MUSTER_I32, 1, 2}};
    if (rank == 1)
        job_sync();
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.device = "cuda:0"), &group));
    if (rank == 0) {
        CHECK_OK(muster_batch(group, batch, MU_LENGTH(batch), MUSTER_CALL(.work = &work)));
        job_sync();
    }
    for (int turn = 1; turn <= 3 && rank == 1; turn++) {
        int tag = turn % 3;
        CHECK_OK(muster_recv(group, numbers + tag, 1, MUSTER_I32, 0, MUSTER_CALL(.tag = tag)));
        CHECK_EQ(gpu_read_number(numbers + tag), 10 + tag);
    }
    CHECK_OK(muster_group_close(group));
    muster_work_release(work);
}

/* More than a GPU has queues. Freeing waits for the whole device. */
SERIAL_TEST(pending_operations_hold_up_neither_streams_nor_the_device, 2) {
    enum { GROUPS = 10 };
    muster_group *groups[GROUPS] = {gpu_open()};
    muster_work *works[GROUPS];
    char *data = gpu_filled(GROUPS, rank);
    for (int i = 1; i < GROUPS; i++)
        CHECK_OK(muster_group_split(groups[0], 0, 0, &groups[i]));
    for (int i = 0; i < GROUPS && rank == 1; i++)
        CHECK_OK(pass(groups[i], data + i, 1, MUSTER_CALL(.work = &works[i])));
    gpu_check_sum(groups[0]);
    gpu_free(gpu_alloc(1));
    job_sync();
    for (int i = GROUPS - 1; i >= 0; i--) {
        if (rank == 0)
            CHECK_OK(pass(groups[i], data + i, 1, MUSTER_CALL(.work = &works[i])));
        CHECK_OK(gpu_finish(works[i]));
        CHECK_OK(muster_group_close(groups[i]));
    }
    CHECK(gpu_holds(data, GROUPS, 0));
}

SERIAL_TEST(posts_do_not_block_and_keep_their_order, 2) {
    enum { COUNT = 300 };
    muster_group *group = NULL;
    char *data = gpu_filled(COUNT, rank);
    if (rank == 0)
        job_sync();
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.device = "cuda:0"), &group));
    for (int i = 0; i < COUNT; i++) {
        muster_work *work = NULL;
        CHECK_OK(pass(group, data + i, 1, MUSTER_CALL(.work = &work)));
        muster_work_release(work);
    }
    if (rank == 1)
        job_sync();
    CHECK_OK(muster_group_close(group));
    CHECK(gpu_holds(data, COUNT, 0));
}

/* Neither call waits for the GPU. The sender's stream overwrites its buffer right afterwards. */
static void pass_between_gates(muster_group *group, int rank, size_t bytes, int gated) {
    void *data = gpu_filled(bytes, 0);
    void *fresh = gpu_filled(bytes, 1);
    void *junk = gpu_filled(bytes, 2);
    mu_stream *stream = gpu_stream();
    pass_and_check(group, data, bytes, 3);
    _Atomic uint32_t *gate = rank == gated ? gpu_gate(stream) : NULL;
    if (rank == 0)
        CU(cuMemcpyAsync, data, fresh, bytes, stream);
    CHECK_OK(pass(group, data, bytes, MUSTER_CALL(.stream = stream)));
    if (rank == 0)
        CU(cuMemcpyAsync, data, junk, bytes, stream);
    job_sync();
    test_sleep_ms(20);
    if (gate)
        *gate = 1;
    CU(cuStreamSynchronize, stream);
    CHECK(gpu_holds(data, bytes, rank ? 1 : 2));
}

SHARED_TEST(a_transfer_keeps_its_place_in_both_streams, 2) {
    muster_group *group = gpu_open();
    for (int gated = 0; gated < 2; gated++) {
        pass_between_gates(group, rank, 100, gated);
        pass_between_gates(group, rank, LARGE, gated);
    }
    CHECK_OK(muster_group_close(group));
}

enum { BATCH_LENGTH = 24 };

/* Each end makes batches of its own length. The sender's stream overwrites each batch's buffers
 * right after it, and some of them are staged. */
static void pass_in_batches(muster_group *group, int rank, int length, uint64_t seed) {
    muster_transfer transfers[BATCH_LENGTH];
    void *junk = gpu_filled(LARGE, 1);
    for (int i = 0; i < BATCH_LENGTH; i++) {
        size_t bytes = i % 11 == 10 ? 100 : LARGE - i;
        void *data = i % 5 == 3 ? gpu_alloc_pooled(bytes) : gpu_alloc(bytes);
        gpu_fill(data, bytes, rank ? 0 : seed + i);
        transfers[i] =
            (muster_transfer){rank ? MUSTER_RECV : MUSTER_SEND, data, bytes, MUSTER_U8, !rank, 0};
    }
    for (muster_transfer *first = transfers; first < transfers + BATCH_LENGTH; first += length) {
        CHECK_OK(muster_batch(group, first, length, NULL));
        for (int i = 0; i < length && rank == 0; i++)
            CU(cuMemcpyAsync, first[i].data, junk, first[i].count, NULL);
    }
    CHECK_OK(muster_group_flush(group));
    for (int i = 0; i < BATCH_LENGTH && rank == 1; i++)
        CHECK(gpu_holds(transfers[i].data, transfers[i].count, seed + i));
}

SERIAL_TEST(transfers_that_share_a_launch_keep_their_data, 2) {
    muster_group *group = gpu_open();
    pass_in_batches(group, rank, BATCH_LENGTH, 100);
    pass_in_batches(group, rank, rank ? 1 : BATCH_LENGTH, 200);
    pass_in_batches(group, rank, rank ? 8 : 3, 300);
    CHECK_OK(muster_group_close(group));
}

/* ---- Memory ---- */

SERIAL_TEST(pooled_and_pinned_memory_goes_through_bounded_staging, 2) {
    size_t bytes = gpu_is_real() ? 200 * MU_MIB + 1 : 9 * MU_MIB + 1;
    mu_ipc_staging_bytes = gpu_is_real() ? mu_ipc_staging_bytes : 4 * MU_MIB;
    muster_group *group = gpu_open();
    void *pinned = NULL;
    CU(cuMemHostAlloc, &pinned, LARGE, MU_CUDA_HOST_PORTABLE_AND_MAPPED);
    pass_and_check(group, gpu_alloc_pooled(bytes), bytes, 1);
    test_fill(pinned, LARGE, rank);
    CHECK_OK(pass(group, pinned, LARGE, NULL));
    CHECK_OK(muster_group_flush(group));
    CHECK(test_holds(pinned, LARGE, 0));
    CHECK(!controls || controls->mappings_made == rank);
    CHECK_OK(muster_group_close(group));
}

/* The two groups take turns, so that each finds the other's stale mapping in its way. */
SERIAL_TEST(a_reused_address_meets_no_stale_mapping, 2) {
    muster_group *groups[2] = {gpu_open(), NULL};
    CHECK_OK(muster_group_split(groups[0], 0, 0, &groups[1]));
    for (int round = 0; round < 6; round++) {
        char *data = gpu_alloc(LARGE + 1);
        pass_and_check(groups[round / 2 % 2], data + 1, LARGE, 10 + round);
        pass_and_check(groups[round / 2 % 2], data, LARGE, 20 + round);
        CHECK(!controls || controls->mappings_made == rank * (round + 1));
        gpu_free(data);
    }
    CHECK_OK(muster_group_close(groups[1]));
    CHECK_OK(muster_group_close(groups[0]));
}

SERIAL_TEST(freed_memory_is_unmapped_without_another_call, 2) {
    int objects = controls ? controls->live_objects : 0;
    muster_group *group = gpu_open();
    void *data = gpu_alloc(LARGE);
    pass_and_check(group, data, LARGE, 1);
    CHECK(!controls || controls->mappings == rank);
    job_sync();
    gpu_free(data);
    while (controls && controls->mappings > 0)
        test_sleep_ms(1);
    job_sync();
    CHECK_OK(muster_group_close(group));
    CHECK(!controls || controls->live_objects == objects);
}

/* Rank 1 makes no call meanwhile. Unmapping waits for its stream, which is held at first. */
SHARED_TEST(freed_memory_is_unmapped_when_reclaim_returns, 2) {
    muster_group *group = gpu_open();
    void *kept = gpu_alloc(LARGE);
    void *freed = gpu_alloc(LARGE);
    mu_stream *stream = gpu_stream();
    pass_and_check(group, kept, LARGE, 1);
    pass_and_check(group, freed, LARGE, 2);
    _Atomic uint32_t *gate = rank == 1 && controls ? gpu_gate(stream) : NULL;
    job_sync();
    CHECK_OK(muster_group_reclaim(group, 0));
    if (rank == 0)
        gpu_free(freed);
    if (rank == 0 && controls)
        CHECK_STATUS(muster_group_reclaim(group, 20), MUSTER_PENDING);
    job_sync();
    if (gate)
        *gate = 1;
    if (rank == 0)
        CHECK_OK(muster_group_reclaim(group, MUSTER_FOREVER));
    job_sync();
    CHECK(!controls || controls->mappings == rank);
    pass_and_check(group, kept, LARGE, 3);
    CHECK(!controls || controls->mappings_made == 2 * rank);
    CHECK_OK(muster_group_close(group));
}

/* The receiver's stream is held. The sender's fills the second half without waiting for the first
 * to be read. */
SHARED_TEST(the_two_copies_of_a_staged_transfer_overlap, 2) {
    mu_ipc_staging_bytes = 4 * MU_MIB;
    muster_group *group = gpu_open();
    void *data = gpu_alloc_pooled(mu_ipc_staging_bytes);
    mu_stream *stream = gpu_stream();
    pass_and_check(group, data, mu_ipc_staging_bytes, 1);
    gpu_fill(data, mu_ipc_staging_bytes, 2 + rank);
    _Atomic uint32_t *gate = rank == 1 ? gpu_gate(stream) : NULL;
    CHECK_OK(pass(group, data, mu_ipc_staging_bytes, MUSTER_CALL(.stream = stream)));
    if (rank == 0)
        CU(cuStreamSynchronize, stream);
    job_sync();
    if (gate)
        *gate = 1;
    CHECK_OK(muster_group_close(group));
    CHECK(gpu_holds(data, mu_ipc_staging_bytes, 2));
}

static mu_context *context;

static void *be_a_rank(void *rank) {
    int own = *(int *)rank;
    CU(cuCtxSetCurrent, context);
    muster_group *group =
        job_open(MUSTER_OPTIONS(.device = "cuda:0", .rank = own, .world_size = 2));
    pass_and_check(group, gpu_alloc(LARGE), LARGE, 1);
    gpu_check_sum(group);
    CHECK_OK(muster_group_close(group));
    return NULL;
}

SERIAL_TEST(ranks_may_be_threads_of_one_process, 1) {
    pthread_t thread;
    CU(cuCtxGetCurrent, &context);
    CHECK(!pthread_create(&thread, NULL, be_a_rank, &(int){1}));
    be_a_rank(&(int){0});
    CHECK(!pthread_join(thread, NULL));
}

/* ---- The kernel ---- */

enum { KERNEL_RANKS = 3, KERNEL_COUNT = 65536 + 7 };

/* Rank 0 has every pattern of 16 bits. */
static void fill_source(void *data, size_t count, muster_dtype dtype, int rank) {
    values_fill_any(data, count, dtype, 100 * dtype + rank);
    for (size_t i = 0; rank == 0 && muster_dtype_size(dtype) == 2 && i < count; i++)
        ((uint16_t *)data)[i] = (uint16_t)i;
}

static void check_against_host(muster_group *group, muster_dtype dtype, size_t offset) {
    size_t count = muster_dtype_size(dtype) <= 2 ? KERNEL_COUNT : KERNEL_COUNT / 8;
    size_t bytes = count * muster_dtype_size(dtype);
    char *host = test_alloc((KERNEL_RANKS + 2) * bytes);
    char *expected = host + KERNEL_RANKS * bytes;
    char *device = gpu_alloc(2 * MU_MIB);
    const void *sources[KERNEL_RANKS];
    for (int rank = 0; rank < KERNEL_RANKS; rank++) {
        fill_source(host + rank * bytes, count, dtype, rank);
        sources[rank] = host + rank * bytes;
    }
    gpu_upload(device + offset, sources[muster_group_rank(group)], bytes);
    for (muster_op op = 0; op <= MUSTER_BXOR; op++) {
        if (!mu_reducer_for(dtype, op))
            continue;
        mu_reducer_for(dtype, op)(&(mu_reduction){
            .sources = sources, .source_count = KERNEL_RANKS, .count = count, .out = expected});
        CHECK_OK(
            muster_all_reduce(group, device + offset, device + MU_MIB, count, dtype, op, NULL));
        gpu_download(expected + bytes, device + MU_MIB, bytes);
        if (memcmp(expected, expected + bytes, bytes) != 0)
            FAIL("the %s of %s differs", muster_op_name(op), muster_dtype_name(dtype));
    }
    CHECK_OK(muster_group_flush(group));
    gpu_free(device);
    free(host);
}

SERIAL_TEST(every_reduction_has_the_hosts_bits, KERNEL_RANKS) {
    muster_group *group = gpu_open();
    for (muster_dtype dtype = 0; dtype <= MUSTER_BOOL; dtype++)
        check_against_host(group, dtype, rank == 1 ? muster_dtype_size(dtype) : 0);
    CHECK_OK(muster_group_close(group));
}

SERIAL_TEST(a_reduction_that_nccl_lacks_may_be_posted_while_the_group_forms, 2) {
    muster_group *group = NULL;
    int32_t *number = gpu_number(rank ? 6 : 3);
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.device = "cuda:0"), &group));
    CHECK_OK(muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_BXOR, NULL));
    CHECK_OK(muster_group_close(group));
    CHECK_EQ(gpu_read_number(number), 5);
}

/* ---- Graphs ---- */

static void check_last(const int32_t *numbers, size_t count, int32_t expected) {
    CHECK_EQ(gpu_read_number(numbers + count - 1), expected);
}

/* Small, direct and staged in rounds. Nothing is warm, and other calls come between the replays. */
static void replay_sums(int rank, size_t count, void *(*allocate)(size_t)) {
    muster_group *group = gpu_open();
    int32_t *sums = allocate(count * sizeof *sums);
    int32_t *got = allocate(count * sizeof *got);
    mu_stream *stream = gpu_stream();
    muster_work *work = NULL;
    gpu_upload(sums + count - 1, &(int32_t){1 + rank}, sizeof *sums);
    CU(cuStreamBeginCapture_v2, stream, 0);
    CHECK_OK(muster_barrier(group, MUSTER_CALL(.stream = stream, .work = &work)));
    CHECK_OK(muster_all_reduce(group, sums, sums, count, MUSTER_I32, MUSTER_SUM,
                               MUSTER_CALL(.stream = stream)));
    CHECK_OK(muster_work_wait_stream(work, stream));
    muster_transfer batch[] = {{MUSTER_SEND, sums, count, MUSTER_I32, 1 - rank, 0},
                               {MUSTER_RECV, got, count, MUSTER_I32, 1 - rank, 0}};
    CHECK_OK(muster_batch(group, batch, MU_LENGTH(batch), MUSTER_CALL(.stream = stream)));
    mu_cuda_exec *exec = gpu_end_capture(stream);
    CHECK_OK(gpu_finish(work));
    check_last(sums, count, 1 + rank);
    for (int round = 0; round < 3; round++) {
        CU(cuGraphLaunch, exec, stream);
        CU(cuGraphLaunch, exec, stream);
        CU(cuStreamSynchronize, stream);
        CHECK_OK(muster_group_flush(group));
        check_last(got, count, 6 << 2 * round);
        gpu_check_sum(group);
    }
    CU(cuGraphExecDestroy, exec);
    CHECK_OK(muster_group_close(group));
}

SHARED_TEST(graphs_replay, 2) {
    mu_ipc_staging_bytes = 2 * MU_MIB;
    replay_sums(rank, 1, gpu_alloc);
    replay_sums(rank, 300000, gpu_alloc);
    replay_sums(rank, 300000, gpu_alloc_pooled);
}

/* ---- Time slices ---- */

/* Rank 0's side stream waits for rank 1, its own stream for the side stream, and the next call's
 * side stream for that. A real GPU would stay with rank 0 while any of them waited for an event. */
SHARED_TEST(streams_that_wait_behind_a_peer_give_up_the_gpu, 2) {
    muster_group *group = gpu_open();
    void *data = gpu_alloc(LARGE);
    mu_stream *stream = gpu_stream();
    pass_and_check(group, data, LARGE, 1);
    gpu_check_sum(group);
    int stalls = controls ? controls->event_stalls : 0;
    _Atomic uint32_t *gate = rank == 1 ? gpu_gate(stream) : NULL;
    for (int call = 0; call < 4; call++) {
        muster_work *work = NULL;
        const muster_call *how = MUSTER_CALL(.stream = stream, .work = &work);
        CHECK_OK(call % 2 ? muster_barrier(group, how) : pass(group, data, LARGE, how));
        CHECK_OK(muster_work_wait_stream(work, stream));
        muster_work_release(work);
    }
    test_sleep_ms(20);
    CHECK(!controls || controls->event_stalls == stalls);
    job_sync();
    if (gate)
        *gate = 1;
    CHECK_OK(muster_group_close(group));
}
