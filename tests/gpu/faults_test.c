/* Dead peers, aborts, deadlines and closing, with kernels on the GPU. */
#include "harness.h"

#include "gpu/lane.h"

#include <pthread.h>
#include <signal.h>
#include <string.h>

static muster_work *post_sum(muster_group *group, int32_t *number, int64_t timeout_ms) {
    muster_work *work = NULL;
    CHECK_OK(muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_SUM,
                               MUSTER_CALL(.work = &work, .timeout_ms = timeout_ms)));
    return work;
}

/* The stream reports success once the kernel is aborted. The work must not. */
GPU_TEST(a_rank_killed_during_an_all_reduce_is_named_and_the_rest_go_on, 3) {
    muster_group *group = gpu_open();
    muster_group *survivors = NULL;
    int32_t *number = gpu_number(1);
    int32_t *other = gpu_number(1);
    gpu_check_sum(group);
    if (rank == 1) {
        job_sync();
        job_raise(SIGKILL);
    }
    CHECK_OK(muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_SUM, NULL));
    muster_work *work = post_sum(group, other, 0);
    job_sync();
    CU(cuStreamSynchronize, NULL);
    CHECK_ERROR(gpu_finish(work), MUSTER_ERR_PEER_LOST, "rank 1");
    CHECK_ERROR(muster_group_flush(group), MUSTER_ERR_PEER_LOST, "rank 1");
    CHECK_OK(muster_group_shrink(group, 2, &survivors));
    gpu_check_sum(survivors);
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_PEER_LOST);
    CHECK_OK(muster_group_close(survivors));
}

/* NCCL takes half a second to free a communicator; here it takes until the test says so. */
static void close_during_recovery(int rank, bool shrinks) {
    muster_group *group = gpu_open();
    muster_group *survivors = NULL;
    gpu_check_sum(group);
    controls->abort_sticks = true;
    muster_work *work = rank == 0 ? post_sum(group, gpu_number(1), 0) : NULL;
    CHECK(!work || muster_work_wait_queued(work, MUSTER_FOREVER) == MUSTER_OK);
    job_sync();
    CHECK_OK(shrinks ? muster_group_abort(group, "test") : muster_group_abort_tree(group, "test"));
    if (shrinks)
        CHECK_OK(muster_group_shrink(group, 2, &survivors));
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_ABORTED);
    CHECK(!strstr(muster_last_error(), "stuck"));
    CHECK_EQ(controls->blocks, 0);
    controls->abort_sticks = false;
    muster_work_release(work);
    CHECK_OK(muster_group_close(survivors));
    while (controls->communicators > 0)
        test_sleep_ms(1);
}

GPU_TEST_WITH(gpu_run_on_stand_ins, a_shrunk_group_closes_once_its_kernels_have_ended, 2) {
    close_during_recovery(rank, true);
}

GPU_TEST_WITH(gpu_run_on_stand_ins, so_does_one_of_an_aborted_tree, 2) {
    close_during_recovery(rank, false);
}

/* The survivors are inside NCCL, which waits for the dead rank to connect. */
GPU_TEST(a_rank_killed_before_a_childs_first_call_is_named, 3) {
    muster_group *group = gpu_open();
    muster_group *child = NULL;
    int32_t *number = gpu_number(1);
    CHECK_OK(muster_group_split(group, 0, 0, &child));
    CHECK_OK(muster_group_ready(child, MUSTER_FOREVER));
    job_sync();
    if (rank == 2) {
        test_sleep_ms(30);
        job_raise(SIGKILL);
    }
    muster_all_reduce(child, number, number, 1, MUSTER_I32, MUSTER_SUM, NULL);
    CHECK_ERROR(muster_group_flush(child), MUSTER_ERR_PEER_LOST, "rank 2");
    CHECK_STATUS(muster_group_close(child), MUSTER_ERR_PEER_LOST);
    muster_group_close(group);
}

GPU_TEST(a_rank_that_never_calls_is_named_at_the_deadline, 2) {
    muster_group *group = gpu_open();
    int objects = controls ? controls->live_objects : 0;
    job_sync();
    if (rank == 0) {
        muster_barrier(group, MUSTER_CALL(.timeout_ms = 100));
        CHECK_ERROR(muster_group_flush(group), MUSTER_ERR_TIMEOUT, "rank 1", "barrier");
    }
    job_sync();
    muster_group_close(group);
    CHECK(!controls || controls->live_objects < objects);
    CU(cuStreamSynchronize, NULL);
}

/* While a copy to pageable memory waits, the driver holds up most other calls of the process. */
GPU_TEST(a_deadline_releases_a_copy_that_waits_for_the_kernel, 2) {
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(1);
    gpu_check_sum(group);
    job_sync();
    if (rank == 0) {
        muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_SUM,
                          MUSTER_CALL(.timeout_ms = 100));
        gpu_read_number(number);
        CHECK_ERROR(muster_group_flush(group), MUSTER_ERR_TIMEOUT, "rank 1", "all_reduce");
    }
    job_sync();
    muster_group_close(group);
}

/* The launch fails while it connects, and NCCL may still hold the copy that it was to send from. */
GPU_TEST(an_all_to_all_in_place_that_nobody_joins_ends_cleanly, 2) {
    muster_group *group = gpu_open();
    void *data = gpu_filled(2 * MU_KIB, 1);
    job_sync();
    if (rank == 0) {
        muster_all_to_all(group, data, data, MU_KIB, MUSTER_U8, MUSTER_CALL(.timeout_ms = 300));
        CHECK_ERROR(muster_group_flush(group), MUSTER_ERR_TIMEOUT, "rank 1", "all_to_all");
    }
    job_sync();
    muster_group_close(group);
    CHECK_EQ(driver.cuCtxSynchronize(), MU_CUDA_SUCCESS);
}

static void abort_two_groups(int rank, int first) {
    muster_group *groups[2] = {gpu_open(), NULL};
    muster_work *works[2] = {NULL, NULL};
    CHECK_OK(muster_group_split(groups[0], 0, 0, &groups[1]));
    gpu_check_sum(groups[0]);
    gpu_check_sum(groups[1]);
    for (int i = 0; i < 2 && rank < 2; i++)
        works[i] = post_sum(groups[i], gpu_number(1), 0);
    job_sync();
    if (rank == 2)
        job_raise(SIGSTOP);
    muster_group_abort(groups[first], "no more");
    CHECK_STATUS(gpu_finish(works[first]), MUSTER_ERR_ABORTED);
    muster_group_abort(groups[1 - first], "no more");
    CHECK_STATUS(gpu_finish(works[1 - first]), MUSTER_ERR_ABORTED);
    muster_group *fresh =
        job_open(MUSTER_OPTIONS(.name = "fresh", .device = "cuda", .rank = rank, .world_size = 2));
    for (int i = 0; i < 2; i++)
        CHECK_STATUS(muster_group_close(groups[i]), MUSTER_ERR_ABORTED);
    gpu_check_sum(fresh);
    CHECK_OK(muster_group_close(fresh));
}

GPU_TEST_ONCE(two_groups_that_wait_on_a_frozen_rank_are_aborted_parent_first, 3) {
    abort_two_groups(rank, 0);
}

GPU_TEST_ONCE(two_groups_that_wait_on_a_frozen_rank_are_aborted_child_first, 3) {
    abort_two_groups(rank, 1);
}

static void *abort_soon(void *group) {
    test_sleep_ms(gpu_is_real() ? 500 : 30);
    muster_group_abort(group, "tired of waiting");
    return NULL;
}

/* The lane fills, and the caller waits for room. */
GPU_TEST(an_abort_releases_a_caller_that_keeps_launching, 2) {
    /* Older versions of NCCL take long to give up each kernel. */
    if (gpu_is_real())
        mu_most_in_flight = 8;
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(1);
    gpu_check_sum(group);
    job_sync();
    if (rank == 0) {
        pthread_t thread;
        CHECK(!pthread_create(&thread, NULL, abort_soon, group));
        while (muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_SUM, NULL) ==
               MUSTER_OK)
            continue;
        CHECK_TEXT(muster_last_error(), "tired of waiting");
        CHECK(!pthread_join(thread, NULL));
        CU(cuStreamSynchronize, NULL);
    }
    job_sync();
    muster_group_close(group);
}

/* Rank 0's kernel is aborted half way, and what it sends from then on is garbage. */
GPU_TEST(a_peers_aborted_kernel_does_not_pass_for_data, 2) {
    muster_group *group = gpu_open();
    void *data = gpu_filled(4096, rank);
    mu_stream *stream = gpu_stream();
    muster_work *work = NULL;
    _Atomic uint32_t *gate = NULL;
    for (int round = 0; round < 2; round++) {
        CHECK(round == 0 || gpu_finish(work) == MUSTER_OK);
        gpu_fill(data, 4096, 10 * round + rank);
        gate = round == 1 && rank == 0 ? gpu_gate(stream) : NULL;
        CHECK_OK(muster_broadcast(group, data, 4096, MUSTER_U8, 0,
                                  MUSTER_CALL(.work = &work, .stream = stream)));
    }
    job_sync();
    if (gate) {
        muster_group_abort(group, "half way");
        test_sleep_ms(10);
        *gate = 1;
    }
    CHECK_ERROR(gpu_finish(work), MUSTER_ERR_ABORTED, "half way");
    muster_group_close(group);
}

GPU_TEST(one_rank_closes_and_the_others_carry_on, 3) {
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(rank);
    gpu_check_sum(group);
    if (rank == 2) {
        CHECK_OK(muster_send(group, number, 1, MUSTER_I32, 0, NULL));
        CHECK_OK(muster_group_close(group));
    } else if (rank == 0) {
        CHECK_OK(muster_recv(group, number, 1, MUSTER_I32, 2, NULL));
    }
    job_sync();
    if (rank == 2) {
        job_sync();
        return;
    }
    CHECK_OK(rank == 0 ? muster_send(group, number, 1, MUSTER_I32, 1, NULL)
                       : muster_recv(group, number, 1, MUSTER_I32, 0, NULL));
    CHECK_OK(muster_group_flush(group));
    CHECK_EQ(gpu_read_number(number), 2);
    job_sync();
    if (rank == 1) {
        muster_recv(group, number, 1, MUSTER_I32, 2, NULL);
        CHECK_ERROR(muster_group_close(group), MUSTER_ERR_PEER_LOST, "rank 2", "closed");
    } else {
        muster_group_close(group);
    }
}

GPU_TEST_ONCE(a_handle_outlives_its_group, 2) {
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(1);
    muster_work *work = post_sum(group, number, 0);
    CHECK_OK(muster_group_close(group));
    CHECK_OK(muster_work_wait_stream(work, NULL));
    CHECK_OK(gpu_finish(work));
    CHECK_EQ(gpu_read_number(number), 2);
}
