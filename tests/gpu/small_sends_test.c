/* Ranks that share a GPU: sends that are buffered until their receive comes. */
#include "harness.h"

#include <signal.h>
#include <stdlib.h>

enum { SLOTS = 64, SLOT_BYTES = 32 * 1024 };

/* Each holds its index plus one on rank 0, and 0 on the others. */
static int32_t *numbers_of(int rank, int count) {
    int32_t *host = test_alloc(count * sizeof *host);
    for (int i = 0; i < count && rank == 0; i++)
        host[i] = i + 1;
    int32_t *numbers = gpu_copy_of(host, count * sizeof *host);
    free(host);
    return numbers;
}

static muster_status pass(muster_group *group, int32_t *number, const muster_call *call) {
    return muster_group_rank(group) == 0 ? muster_send(group, number, 1, MUSTER_I32, 1, call)
                                         : muster_recv(group, number, 1, MUSTER_I32, 0, call);
}

static void check_all_came(const int32_t *numbers, int count) {
    for (int i = 0; i < count; i++)
        CHECK_EQ(gpu_read_number(numbers + i), i + 1);
}

SERIAL_TEST(two_ranks_may_both_send_first, 2) {
    static const size_t sizes[] = {8, 0, SLOT_BYTES};
    muster_group *group = NULL;
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.device = "cuda:0", .timeout_ms = 20000), &group));
    for (size_t i = 0; i < MU_LENGTH(sizes); i++) {
        void *data = gpu_filled(sizes[i], rank);
        CHECK_OK(muster_send(group, data, sizes[i], MUSTER_U8, 1 - rank, NULL));
        CHECK_OK(muster_recv(group, data, sizes[i], MUSTER_U8, 1 - rank, NULL));
        CHECK(gpu_holds(data, sizes[i], 1 - rank));
    }
    CHECK_OK(muster_group_close(group));
}

/* So the GPU need not turn to the receiver for each. The one after them waits for a slot. */
SERIAL_TEST(a_ring_of_sends_runs_before_any_receive_is_posted, 2) {
    muster_group *group = gpu_open();
    int32_t *numbers = numbers_of(rank, SLOTS + 1);
    muster_work *work = NULL;
    if (rank == 1)
        job_sync();
    for (int i = 0; i < SLOTS; i++)
        CHECK_OK(pass(group, numbers + i, NULL));
    CHECK_OK(pass(group, numbers + SLOTS, MUSTER_CALL(.work = &work)));
    if (rank == 0) {
        CU(cuCtxSynchronize);
        gpu_fill(numbers, SLOTS * sizeof *numbers, 9);
        CHECK_STATUS(muster_work_wait_queued(work, 20), MUSTER_PENDING);
        job_sync();
    }
    CHECK_OK(gpu_finish(work));
    if (rank == 1)
        check_all_came(numbers, SLOTS + 1);
    CHECK_OK(muster_group_close(group));
}

/* The receiver's stream is held while its host frees slots, which the sender must not overwrite. */
SHARED_TEST(a_slot_is_used_again_only_once_it_has_been_read, 2) {
    enum { COUNT = SLOTS + 20 };
    muster_group *group = gpu_open();
    int32_t *numbers = numbers_of(rank, COUNT);
    mu_stream *stream = gpu_stream();
    CHECK_OK(pass(group, numbers, NULL));
    CHECK_OK(muster_group_flush(group));
    _Atomic uint32_t *gate = rank == 1 ? gpu_gate(stream) : NULL;
    for (int i = 0; i < (rank ? 20 : COUNT); i++)
        CHECK_OK(pass(group, numbers + i, MUSTER_CALL(.stream = stream)));
    job_sync();
    test_sleep_ms(20);
    if (gate)
        *gate = 1;
    for (int i = 20; i < COUNT && rank == 1; i++)
        CHECK_OK(pass(group, numbers + i, MUSTER_CALL(.stream = stream)));
    CHECK_OK(muster_group_close(group));
    check_all_came(numbers, COUNT);
}

/* More are pending than there are slots, and they are received from the last to the first. Each
 * send is done before the earlier ones are received. */
SERIAL_TEST(a_full_ring_holds_up_no_other_tag, 2) {
    enum { COUNT = SLOTS + 3 };
    muster_group *group = gpu_open();
    int32_t *numbers = numbers_of(rank, COUNT);
    muster_work *works[COUNT] = {NULL};
    for (int i = 0; i < COUNT && rank == 0; i++)
        CHECK_OK(pass(group, numbers + i, MUSTER_CALL(.tag = i, .work = &works[i])));
    if (rank == 0)
        CHECK_OK(muster_work_wait_queued(works[SLOTS - 1], MUSTER_FOREVER));
    for (int i = COUNT - 1; i >= 0; i--) {
        if (i >= SLOTS - 2)
            job_sync();
        if (rank == 1)
            CHECK_OK(pass(group, numbers + i, MUSTER_CALL(.tag = i, .work = &works[i])));
        CHECK_OK(gpu_finish(works[i]));
    }
    check_all_came(numbers, COUNT);
    CHECK_OK(muster_group_close(group));
}

/* Sends of both kinds with a few tags, which the receiver asks for in another order. */
SERIAL_TEST(buffered_and_other_sends_keep_the_order_of_their_tag, 2) {
    enum { COUNT = 5 * SLOTS, TAGS = 3, BURST = 100, LARGE = SLOT_BYTES / 4 + 1 };
    muster_group *group = gpu_open();
    int32_t *numbers = numbers_of(rank, COUNT);
    int32_t *large = gpu_alloc(LARGE * sizeof *large);
    for (int step = 0; step < COUNT + TAGS * BURST; step++) {
        int turn = step % (TAGS * BURST);
        int i = rank ? step - turn + turn % BURST * TAGS + (TAGS - 1 - turn / BURST) : step;
        muster_work *work = NULL;
        const muster_call *call = MUSTER_CALL(.tag = i % TAGS, .work = &work);
        if (i >= COUNT)
            continue;
        CHECK_OK(pass(group, numbers + i, call));
        muster_work_release(work);
        if (i % 41 != 40)
            continue;
        CHECK_OK(rank ? muster_recv(group, large, LARGE, MUSTER_I32, 0, call)
                      : muster_send(group, large, LARGE, MUSTER_I32, 1, call));
        muster_work_release(work);
    }
    CHECK_OK(muster_group_close(group));
    check_all_came(numbers, COUNT);
}

/* The first send is received last, after more sends than a lane has room for. The gate keeps them
 * all unfinished until it has been matched. */
SHARED_TEST(a_send_that_is_taken_last_lets_later_ones_finish, 2) {
    enum { COUNT = 5 * SLOTS };
    muster_group *group = gpu_open();
    int32_t *numbers = numbers_of(rank, COUNT);
    mu_stream *stream = gpu_stream();
    muster_work *work = NULL;
    int token = 0;
    CHECK_OK(pass(group, numbers, NULL));
    CHECK_OK(muster_group_flush(group));
    _Atomic uint32_t *gate = rank == 0 ? gpu_gate(stream) : NULL;
    for (int step = 0; step < COUNT; step++) {
        int i = (step + rank) % COUNT;
        CHECK_OK(
            pass(group, numbers + i, MUSTER_CALL(.stream = stream, .tag = i > 0, .work = &work)));
        if (rank == 0 && i == 0)
            CHECK_OK(muster_work_wait_queued(work, MUSTER_FOREVER));
        muster_work_release(work);
    }
    const muster_call *on_host = MUSTER_CALL(.flags = MUSTER_HOST_BUFFERS);
    for (int sender = 0; sender < 2; sender++)
        CHECK_OK(rank == sender ? muster_send(group, &token, 1, MUSTER_I32, 1 - rank, on_host)
                                : muster_recv(group, &token, 1, MUSTER_I32, sender, on_host));
    if (gate)
        *gate = 1;
    CHECK_OK(muster_group_close(group));
    check_all_came(numbers, COUNT);
}

SERIAL_TEST(a_close_after_a_buffered_send_does_not_lose_it, 2) {
    muster_group *group = gpu_open();
    int32_t *number = numbers_of(rank, 1);
    if (rank == 0)
        CHECK_OK(pass(group, number, NULL));
    job_sync();
    if (rank == 1) {
        test_sleep_ms(50);
        CHECK_OK(pass(group, number, NULL));
    }
    CHECK_OK(muster_group_close(group));
    check_all_came(number, 1);
}

SERIAL_TEST(a_send_that_nobody_receives_is_never_done, 2) {
    muster_group *group = gpu_open();
    if (rank == 0)
        CHECK_OK(pass(group, gpu_number(1), NULL));
    job_sync();
    if (rank == 0)
        CHECK_ERROR(muster_group_close(group), MUSTER_ERR_PEER_LOST, "rank 1", "send");
    else
        CHECK_OK(muster_group_close(group));
}

/* The send is on the sender's stream, which never gets there. */
SERIAL_TEST(a_receive_that_waits_for_a_killed_senders_slot_is_released_and_fails, 2) {
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(0);
    mu_stream *stream = gpu_stream();
    CHECK_OK(pass(group, number, NULL));
    CHECK_OK(muster_group_flush(group));
    if (rank == 0)
        gpu_gate(stream);
    CHECK_OK(pass(group, number, MUSTER_CALL(.stream = stream)));
    CHECK_EQ(driver.cuStreamQuery(stream), MU_CUDA_NOT_READY);
    job_sync();
    if (rank == 0)
        job_raise(SIGKILL);
    CU(cuStreamSynchronize, stream);
    CHECK_ERROR(muster_group_close(group), MUSTER_ERR_PEER_LOST, "rank 0");
}

SHARED_TEST(a_receive_that_is_captured_alone_is_a_mismatch, 2) {
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(0);
    mu_stream *stream = gpu_stream();
    mu_cuda_graph *graph = NULL;
    if (rank == 1)
        CU(cuStreamBeginCapture_v2, stream, MU_CUDA_CAPTURE_MODE_RELAXED);
    pass(group, number, MUSTER_CALL(.stream = stream));
    if (rank == 1 && driver.cuStreamEndCapture(stream, &graph) == MU_CUDA_SUCCESS)
        CU(cuGraphDestroy, graph);
    CHECK_ERROR(muster_group_close(group), MUSTER_ERR_MISMATCH, "rank 1 captures",
                "rank 0 does not");
}
