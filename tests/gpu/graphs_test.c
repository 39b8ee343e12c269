/* CUDA graphs: capture, replay, and replays that go wrong. */
#include "harness.h"

#include <signal.h>

enum { GLOBAL, THREAD_LOCAL };

static mu_stream *begin_capture(int mode) {
    mu_stream *stream = gpu_stream();
    CU(cuStreamBeginCapture_v2, stream, mode);
    return stream;
}

static mu_cuda_exec *capture_sum(muster_group *group, int32_t *number, int64_t timeout_ms) {
    gpu_check_sum(group);
    mu_stream *stream = begin_capture(GLOBAL);
    job_sync();
    CHECK_OK(muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_SUM,
                               MUSTER_CALL(.stream = stream, .timeout_ms = timeout_ms)));
    mu_cuda_exec *exec = gpu_end_capture(stream);
    CHECK_OK(muster_group_flush(group));
    return exec;
}

static muster_status replay(muster_group *group, mu_cuda_exec *exec) {
    CU(cuGraphLaunch, exec, NULL);
    CU(cuStreamSynchronize, NULL);
    return muster_group_flush(group);
}

/* Nothing is warm: the group forms, and connects, during the capture. */
GPU_TEST(collectives_and_transfers_replay, 2) {
    int32_t *sum = gpu_number(1);
    int32_t *got = gpu_copy_of((int32_t[4]){0, 0, rank, rank}, 4 * sizeof *got);
    muster_group *group = NULL;
    muster_work *work = NULL;
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.device = "cuda"), &group));
    mu_stream *stream = begin_capture((int)test_knob("TEST_CAPTURE_MODE", THREAD_LOCAL));
    CHECK_OK(muster_all_reduce(group, sum, sum, 1, MUSTER_I32, MUSTER_SUM,
                               MUSTER_CALL(.stream = stream, .work = &work)));
    CHECK_OK(muster_work_wait_stream(work, stream));
    muster_transfer batch[] = {{MUSTER_SEND, sum, 1, MUSTER_I32, 1 - rank, 0},
                               {MUSTER_RECV, got, 1, MUSTER_I32, 1 - rank, 0},
                               {MUSTER_SEND, sum, 1, MUSTER_I32, rank, 0},
                               {MUSTER_RECV, got + 1, 1, MUSTER_I32, rank, 0}};
    CHECK_OK(muster_batch(group, batch, MU_LENGTH(batch), MUSTER_CALL(.stream = stream)));
    CHECK_OK(
        muster_all_to_all(group, got + 2, got + 2, 1, MUSTER_I32, MUSTER_CALL(.stream = stream)));
    mu_cuda_exec *exec = gpu_end_capture(stream);
    CHECK_OK(gpu_finish(work));
    CHECK_EQ(gpu_read_number(sum), 1);
    for (int round = 1; round <= 3; round++) {
        CHECK_OK(replay(group, exec));
        CHECK_EQ(gpu_read_number(got), 1 << round);
        CHECK_EQ(gpu_read_number(got + 1), 1 << round);
        CHECK_EQ(gpu_read_number(got + 3), round % 2 ? 1 : rank);
        gpu_check_sum(group);
    }
    CU(cuGraphExecDestroy, exec);
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(watching_pending_work_does_not_spoil_a_capture, 2) {
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(rank);
    muster_work *work = NULL;
    if (rank == 1) {
        CHECK_OK(muster_recv(group, number, 1, MUSTER_I32, 0, MUSTER_CALL(.work = &work)));
        CHECK_OK(muster_work_wait_stream(work, gpu_stream()));
        mu_cuda_graph *graph = NULL;
        mu_stream *stream = begin_capture(GLOBAL);
        CHECK_STATUS(muster_work_wait(work, 20), MUSTER_PENDING);
        test_sleep_ms(20);
        CU(cuStreamEndCapture, stream, &graph);
        CU(cuGraphDestroy, graph);
    }
    job_sync();
    CHECK_OK(rank == 1 ? gpu_finish(work) : muster_send(group, number, 1, MUSTER_I32, 1, NULL));
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(a_replay_that_a_peer_skips_fails_at_the_deadline, 2) {
    muster_group *group = gpu_open();
    mu_cuda_exec *exec = capture_sum(group, gpu_number(1), 1500);
    job_sync();
    if (rank == 0)
        CHECK_ERROR(replay(group, exec), MUSTER_ERR_TIMEOUT, "graph", "rank 0", "all_reduce #2");
    job_sync();
    CU(cuGraphExecDestroy, exec);
    muster_group_close(group);
}

GPU_TEST(a_replay_that_was_aborted_is_not_reported_good, 2) {
    muster_group *group = gpu_open();
    mu_cuda_exec *exec = capture_sum(group, gpu_number(1), 0);
    CHECK_OK(replay(group, exec));
    job_sync();
    if (rank == 1) {
        test_sleep_ms(20);
        job_raise(SIGKILL);
    }
    CHECK_ERROR(replay(group, exec), MUSTER_ERR_PEER_LOST, "rank 1");
    CU(cuGraphExecDestroy, exec);
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_PEER_LOST);
}

GPU_TEST_ONCE(close_says_that_a_graph_still_holds_the_communicator, 2) {
    int32_t *number = gpu_number(1);
    muster_group *group = gpu_open();
    mu_cuda_exec *exec = capture_sum(group, number, 0);
    CHECK_OK(replay(group, exec));
    CHECK_ERROR(muster_group_close(group), MUSTER_ERR_TIMEOUT, "a CUDA graph still holds");
    job_sync();
    CU(cuGraphLaunch, exec, NULL);
    CHECK_EQ(gpu_read_number(number), 4);
    int objects = controls ? controls->live_objects : 0;
    CU(cuGraphExecDestroy, exec);
    /* What is left is the test's own: a context, two numbers and a stream. */
    while (controls && controls->live_objects > 4)
        test_sleep_ms(1);
    CHECK(!controls || objects > 4);
}
