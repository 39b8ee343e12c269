/* Ranks that share a GPU: streams that wait for a peer that dies, freezes, aborts or differs. */
#include "harness.h"

#include "group/group.h"

#include <signal.h>
#include <stdlib.h>

#define LARGE (3 * MU_MIB)

static muster_status sum(muster_group *group, void *data, size_t bytes, const muster_call *call) {
    return muster_all_reduce(group, data, data, bytes / 4, MUSTER_U32, MUSTER_SUM, call);
}

/* Rank 1 has made its call, but its stream never gets there. The others' streams wait for it. */
static muster_work *wait_for_stuck_rank(muster_group *group, mu_stream *stream, size_t bytes) {
    void *data = gpu_alloc(bytes);
    muster_work *work = NULL;
    CHECK_OK(sum(group, data, bytes, NULL));
    CHECK_OK(muster_group_flush(group));
    if (muster_group_rank(group) == 1)
        gpu_gate(stream);
    for (int call = 0; call < 3; call++)
        CHECK_OK(sum(group, data, bytes, MUSTER_CALL(.stream = stream)));
    CHECK_OK(sum(group, data, bytes, MUSTER_CALL(.stream = stream, .work = &work)));
    CHECK_OK(muster_work_wait_stream(work, stream));
    CHECK_EQ(driver.cuStreamQuery(stream), MU_CUDA_NOT_READY);
    job_sync();
    return work;
}

static void lose_rank_1(int rank, int signal_number, size_t bytes) {
    muster_group *group = gpu_open();
    muster_group *survivors = NULL;
    mu_stream *stream = gpu_stream();
    muster_work *work = wait_for_stuck_rank(group, stream, bytes);
    if (rank == 1)
        job_raise(signal_number);
    /* Only muster can end this wait, and on the stand-in it shuts out muster's own CUDA calls. */
    gpu_free(gpu_alloc(1));
    CU(cuStreamSynchronize, stream);
    CHECK_ERROR(gpu_finish(work), MUSTER_ERR_PEER_LOST, "rank 1");
    CHECK_OK(muster_group_shrink(group, 2, &survivors));
    gpu_check_sum(survivors);
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_PEER_LOST);
    CHECK_OK(muster_group_close(survivors));
}

SERIAL_TEST(streams_that_wait_for_a_killed_rank_are_released_and_their_work_fails, 3) {
    lose_rank_1(rank, SIGKILL, LARGE);
}

SERIAL_TEST(streams_that_wait_for_a_frozen_rank_are_released_and_their_work_fails, 3) {
    setenv("MUSTER_LIVENESS_MS", gpu_is_real() ? "3000" : "1500", 1);
    lose_rank_1(rank, SIGSTOP, 4);
}

/* The sender reuses its buffer once its work has failed, before the receiver's stream reads it. */
SHARED_TEST(what_an_aborted_sender_leaves_does_not_pass_for_data, 2) {
    muster_group *group = gpu_open();
    void *data = gpu_filled(LARGE, rank);
    mu_stream *stream = gpu_stream();
    muster_work *work = NULL;
    CHECK_OK(muster_broadcast(group, data, LARGE, MUSTER_U8, 0, NULL));
    CHECK_OK(muster_group_flush(group));
    _Atomic uint32_t *gate = rank == 1 ? gpu_gate(stream) : NULL;
    CHECK_OK(muster_broadcast(group, data, LARGE, MUSTER_U8, 0,
                              MUSTER_CALL(.stream = stream, .work = &work)));
    CHECK_OK(muster_work_wait_stream(work, stream));
    job_sync();
    if (rank == 0) {
        muster_group_abort(group, "half way");
        CU(cuStreamSynchronize, stream);
        gpu_fill(data, LARGE, 9);
    }
    job_sync();
    if (gate)
        *gate = 1;
    CHECK_ERROR(gpu_finish(work), MUSTER_ERR_ABORTED, "half way");
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_ABORTED);
}

/* Its stream is free as soon as the data is in staging, which would go with its process. */
SHARED_TEST(a_sender_is_done_only_once_its_data_is_read, 2) {
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(10 + rank);
    mu_stream *stream = gpu_stream();
    muster_work *work = NULL;
    CHECK_OK(muster_broadcast(group, gpu_number(0), 1, MUSTER_I32, 0, NULL));
    CHECK_OK(muster_group_flush(group));
    _Atomic uint32_t *gate = rank == 1 ? gpu_gate(stream) : NULL;
    CHECK_OK(muster_broadcast(group, number, 1, MUSTER_I32, 0,
                              MUSTER_CALL(.stream = stream, .work = &work)));
    CHECK_OK(muster_work_wait_stream(work, stream));
    if (rank == 0) {
        CU(cuStreamSynchronize, stream);
        CHECK_STATUS(muster_work_wait(work, 20), MUSTER_PENDING);
    }
    job_sync();
    if (gate)
        *gate = 1;
    CHECK_OK(gpu_finish(work));
    CHECK_EQ(gpu_read_number(number), 10);
    CHECK_OK(muster_group_close(group));
}

SERIAL_TEST(a_rank_that_never_calls_is_named_at_the_deadline, 2) {
    muster_group *group = gpu_open();
    if (rank == 0)
        CHECK_ERROR(muster_barrier(group, MUSTER_CALL(.timeout_ms = 100)), MUSTER_ERR_TIMEOUT,
                    "rank 1", "barrier");
    job_sync();
    muster_group_close(group);
}

/* Too short to form a group in. */
static void shorten_deadline(mu_ledger *ledger) {
    mu_ledger_lock(ledger);
    ledger->timeout_ns = 100 * MU_MS;
    mu_ledger_unlock(ledger);
}

SHARED_TEST(a_rank_that_cannot_unmap_is_named_and_one_that_has_closed_is_not_awaited, 2) {
    muster_group *groups[2] = {gpu_open(), NULL};
    void *data = gpu_alloc(LARGE);
    groups[1] = job_open(MUSTER_OPTIONS(.device = "cuda:0", .name = "second"));
    for (int i = 0; i < 2; i++) {
        CHECK_OK(muster_broadcast(groups[i], data, LARGE, MUSTER_U8, 0, NULL));
        CHECK_OK(muster_group_flush(groups[i]));
    }
    if (rank == 1)
        CHECK_OK(muster_group_close(groups[0]));
    _Atomic uint32_t *gate = rank == 1 ? gpu_gate(gpu_stream()) : NULL;
    job_sync();
    if (rank == 0) {
        gpu_free(data);
        shorten_deadline(&groups[1]->ledger);
        CHECK_OK(muster_group_reclaim(groups[0], MUSTER_FOREVER));
        CHECK_ERROR(muster_group_reclaim(groups[1], MUSTER_FOREVER), MUSTER_ERR_TIMEOUT,
                    "rank 1 did not unmap");
        CHECK_OK(muster_group_close(groups[0]));
    }
    job_sync();
    if (gate)
        *gate = 1;
    muster_group_close(groups[1]);
}

SERIAL_TEST(two_ranks_that_send_much_first_hear_of_the_cycle, 2) {
    muster_group *group = gpu_open();
    void *data = gpu_alloc(LARGE);
    job_sync();
    CHECK_ERROR(
        muster_send(group, data, LARGE, MUSTER_U8, 1 - rank, MUSTER_CALL(.timeout_ms = 1000)),
        MUSTER_ERR_TIMEOUT, "cycle", "rank 0", "rank 1");
    muster_group_close(group);
}

SERIAL_TEST(calls_that_differ_move_no_data, 2) {
    muster_group *group = gpu_open();
    muster_group *child = NULL;
    void *data = gpu_filled(LARGE, rank);
    CHECK_OK(muster_group_split(group, 0, 0, &child));
    CHECK_OK(muster_group_ready(child, MUSTER_FOREVER));
    CHECK_ERROR(sum(group, data, LARGE - 4 * rank, NULL), MUSTER_ERR_MISMATCH, "rank 0", "rank 1");
    if (rank == 0)
        muster_send(child, data, 3, MUSTER_I32, 1, NULL);
    CHECK_ERROR(rank ? muster_recv(child, data, 2, MUSTER_I32, 0, NULL) : muster_group_flush(child),
                MUSTER_ERR_MISMATCH, "3 x i32", "2 x i32");
    muster_group_close(child);
    muster_group_close(group);
    CHECK(gpu_holds(data, LARGE, rank));
}

static mu_cuda_exec *capture_sums(muster_group *group, mu_stream *stream, int64_t timeout_ms) {
    int32_t *number = gpu_number(1);
    gpu_check_sum(group);
    job_sync();
    CU(cuStreamBeginCapture_v2, stream, MU_CUDA_CAPTURE_MODE_RELAXED);
    for (int call = 0; call < 5; call++)
        CHECK_OK(sum(group, number, 4, MUSTER_CALL(.stream = stream, .timeout_ms = timeout_ms)));
    return gpu_end_capture(stream);
}

SHARED_TEST(a_replay_that_waits_for_a_killed_rank_is_released, 2) {
    muster_group *group = gpu_open();
    mu_stream *stream = gpu_stream();
    mu_cuda_exec *exec = capture_sums(group, stream, 0);
    if (rank == 0)
        CU(cuGraphLaunch, exec, stream);
    job_sync();
    if (rank == 1)
        job_raise(SIGKILL);
    CU(cuGraphLaunch, exec, stream);
    CU(cuStreamSynchronize, stream);
    CHECK_ERROR(muster_group_flush(group), MUSTER_ERR_PEER_LOST, "rank 1");
    CU(cuGraphExecDestroy, exec);
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_PEER_LOST);
}

SHARED_TEST(a_call_that_one_rank_alone_captures_is_a_mismatch, 2) {
    muster_group *group = gpu_open();
    mu_stream *stream = gpu_stream();
    mu_cuda_graph *graph = NULL;
    if (rank == 1)
        CU(cuStreamBeginCapture_v2, stream, MU_CUDA_CAPTURE_MODE_RELAXED);
    CHECK_ERROR(muster_barrier(group, MUSTER_CALL(.stream = stream)), MUSTER_ERR_MISMATCH,
                "rank 1 captures", "rank 0 does not");
    if (rank == 1 && driver.cuStreamEndCapture(stream, &graph) == MU_CUDA_SUCCESS)
        CU(cuGraphDestroy, graph);
    muster_group_close(group);
}
