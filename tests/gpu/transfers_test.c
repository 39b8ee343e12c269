/* Sends and receives of device memory. */
#include "harness.h"

#include <pthread.h>
#include <stdlib.h>

/* More than NCCL's buffers hold, so that a send needs its receive. */
static size_t large(void) {
    return gpu_is_real() ? 64 * MU_MIB : MU_MIB;
}

static muster_status transfer(muster_group *group, bool sends, void *data, size_t count,
                              muster_dtype dtype, const muster_call *call) {
    int peer = 1 - muster_group_rank(group);
    return sends ? muster_send(group, data, count, dtype, peer, call)
                 : muster_recv(group, data, count, dtype, peer, call);
}

static muster_work *post(muster_group *group, bool sends, void *data, size_t bytes) {
    muster_work *work = NULL;
    CHECK_OK(transfer(group, sends, data, bytes, MUSTER_U8, MUSTER_CALL(.work = &work)));
    return work;
}

static muster_group *open_connected(int rank) {
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(0);
    CHECK_OK(gpu_finish(post(group, rank == 0, number, 1)));
    CHECK_OK(gpu_finish(post(group, rank == 1, number, 1)));
    job_sync();
    return group;
}

/* A sender's part may be over before the verdict, and then it hears by a later call. */
static muster_status outcome(muster_group *group, muster_status posted) {
    if (posted == MUSTER_OK && muster_group_rank(group) == 1)
        return muster_group_flush(group);
    muster_barrier(group, NULL);
    return muster_group_flush(group);
}

static void receive_three_into(int rank, size_t count, const char *receiver_passed) {
    muster_group *group = open_connected(rank);
    int32_t values[6] = {1, 2, 3, 4, 5, 6};
    int32_t *data = gpu_copy_of(rank == 0 ? (int32_t[6]){0} : values, sizeof values);
    muster_status posted = transfer(group, rank == 0, data, rank ? count : 3, MUSTER_I32, NULL);
    CHECK_ERROR(outcome(group, posted), MUSTER_ERR_MISMATCH, "rank 0", "rank 1", "3 x i32",
                receiver_passed);
    muster_group_close(group);
    gpu_download(values, data, sizeof values);
    for (size_t i = count; rank == 1 && i < MU_LENGTH(values); i++)
        CHECK_EQ(values[i], i + 1);
}

GPU_TEST(a_shorter_buffer_is_a_mismatch_and_is_not_overrun, 2) {
    receive_three_into(rank, 2, "2 x i32");
}

GPU_TEST(a_longer_buffer_is_a_mismatch, 2) {
    receive_three_into(rank, 5, "5 x i32");
}

GPU_TEST_ONCE(another_dtype_is_a_mismatch, 2) {
    muster_group *group = gpu_open();
    muster_status posted =
        transfer(group, rank == 0, gpu_number(7), 1, rank ? MUSTER_F32 : MUSTER_I32, NULL);
    CHECK_ERROR(outcome(group, posted), MUSTER_ERR_MISMATCH, "i32", "f32");
    muster_group_close(group);
}

GPU_TEST_ONCE(tags_out_of_order_are_an_error_and_never_swapped, 2) {
    muster_group *group = gpu_open();
    muster_work *work = NULL;
    muster_status posted = transfer(group, rank == 0, gpu_number(7), 1, MUSTER_I32,
                                    MUSTER_CALL(.tag = 1 + rank, .work = &work));
    CHECK_ERROR(outcome(group, posted), MUSTER_ERR_MISMATCH, "tag");
    if (rank == 1)
        CHECK_STATUS(muster_work_wait(work, 0), MUSTER_ERR_MISMATCH);
    muster_work_release(work);
    muster_group_close(group);
}

typedef struct errand {
    muster_group *group;
    void *data;
    mu_stream *stream;
    muster_work **work;
} errand;

static void *send_from_a_thread(void *arg) {
    const errand *e = arg;
    mu_context *current = NULL;
    CHECK_OK(muster_send(e->group, e->data, 4096, MUSTER_U8, 1,
                         MUSTER_CALL(.stream = e->stream, .work = e->work)));
    CU(cuCtxGetCurrent, &current);
    CHECK(current == NULL);
    return NULL;
}

static void send_behind_a_fill(muster_group *group, uint64_t seed, bool with_handle) {
    muster_work *work = NULL;
    errand e = {group, gpu_filled(4096, 0), gpu_stream(), with_handle ? &work : NULL};
    void *fresh = gpu_filled(4096, seed);
    _Atomic uint32_t *gate = gpu_gate(e.stream);
    CU(cuMemcpyAsync, e.data, fresh, 4096, e.stream);
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, send_from_a_thread, &e) && !pthread_join(thread, NULL));
    test_sleep_ms(10);
    *gate = 1;
    CHECK_OK(muster_group_flush(group));
    muster_work_release(work);
}

GPU_TEST(a_second_thread_sends_what_the_named_stream_fills, 2) {
    muster_group *group = open_connected(rank);
    void *data = gpu_alloc(4096);
    for (uint64_t seed = 1; seed <= 2; seed++) {
        if (rank == 0)
            send_behind_a_fill(group, seed, seed == 2);
        else
            CHECK_OK(muster_recv(group, data, 4096, MUSTER_U8, 0, NULL));
        CHECK(rank == 0 || gpu_holds(data, 4096, seed));
    }
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(both_send_first_and_either_finish_or_hear_of_the_cycle, 2) {
    muster_group *group = open_connected(rank);
    void *out = gpu_filled(large(), rank);
    void *in = gpu_alloc(large());
    CHECK_OK(transfer(group, true, out, 4, MUSTER_U8, NULL));
    CHECK_OK(transfer(group, false, in, 4, MUSTER_U8, NULL));
    CHECK_OK(muster_group_flush(group));
    CHECK(gpu_holds(in, 4, 1 - rank));
    job_sync();
    transfer(group, true, out, large(), MUSTER_U8, MUSTER_CALL(.timeout_ms = 1000));
    transfer(group, false, in, large(), MUSTER_U8, NULL);
    CHECK_ERROR(muster_group_flush(group), MUSTER_ERR_TIMEOUT, "cycle", "rank 0", "rank 1");
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_TIMEOUT);
    CU(cuStreamSynchronize, NULL);
}

GPU_TEST(a_batch_among_all_pairs_completes, 4) {
    muster_group *group = gpu_open();
    size_t bytes = large() / 4;
    muster_transfer batch[8];
    void *out = gpu_filled(bytes, rank);
    for (int peer = 0; peer < 4; peer++) {
        batch[peer] = (muster_transfer){MUSTER_SEND, out, bytes, MUSTER_U8, peer, 0};
        batch[4 + peer] =
            (muster_transfer){MUSTER_RECV, gpu_alloc(bytes), bytes, MUSTER_U8, peer, 0};
    }
    for (int round = 0; round < 2; round++) {
        CHECK_OK(muster_batch(group, batch, MU_LENGTH(batch), NULL));
        for (int peer = 0; peer < 4; peer++) {
            CHECK(gpu_holds(batch[4 + peer].data, bytes, peer));
            gpu_fill(batch[4 + peer].data, bytes, 99);
        }
    }
    CHECK_OK(muster_group_close(group));
}

/* Each rank posts both before the other has posted anything. */
GPU_TEST(posts_at_first_contact_do_not_block, 2) {
    muster_group *group = NULL;
    void *out = gpu_filled(large(), rank);
    void *in = gpu_alloc(large());
    if (rank == 1)
        job_sync();
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.device = "cuda"), &group));
    muster_work *send = post(group, true, out, large());
    muster_work *receive = post(group, false, in, large());
    if (rank == 0)
        job_sync();
    CHECK_OK(gpu_finish(send));
    CHECK_OK(gpu_finish(receive));
    CHECK(gpu_holds(in, large(), 1 - rank));
    CHECK_OK(muster_group_close(group));
}

GPU_TEST(a_pending_receive_holds_up_nothing_else, 3) {
    muster_group *group = gpu_open();
    int32_t *late = gpu_number(rank);
    int32_t *number = gpu_number(rank);
    muster_work *pending = NULL;
    if (rank == 0) {
        pending = post(group, false, late, sizeof *late);
        CHECK_OK(muster_work_wait_stream(pending, gpu_stream()));
        CHECK_OK(muster_send(group, number, 1, MUSTER_I32, 1, NULL));
        CHECK_OK(muster_recv(group, number, 1, MUSTER_I32, 2, NULL));
    } else {
        CHECK_OK(rank == 1 ? muster_recv(group, number, 1, MUSTER_I32, 0, NULL)
                           : muster_send(group, number, 1, MUSTER_I32, 0, NULL));
    }
    /* A copy that waited behind the receive could hold up the lane that rank 0 needs here. */
    if (rank == 1)
        CHECK_OK(muster_group_flush(group));
    CHECK_EQ(gpu_read_number(number), rank == 1 ? 0 : 2);
    gpu_check_sum(group);
    if (rank == 0)
        CHECK_STATUS(muster_work_wait(pending, 0), MUSTER_PENDING);
    job_sync();
    if (rank < 2)
        CHECK_OK(gpu_finish(rank == 0 ? pending : post(group, true, late, sizeof *late)));
    CHECK(rank > 0 || gpu_read_number(late) == 1);
    CHECK_OK(muster_group_close(group));
}

static void add_up_during_a_first_contact(int rank) {
    muster_group *group = gpu_open();
    int32_t *late = gpu_number(7 - rank);
    int32_t *sum = gpu_number(1);
    gpu_check_sum(group);
    muster_work *work = post(group, rank == 0, late, sizeof *late);
    if (rank == 1)
        CHECK_OK(muster_work_wait(work, MUSTER_FOREVER));
    for (int i = 0; i < 3; i++)
        CHECK_OK(muster_all_reduce(group, sum, sum, 1, MUSTER_I32, MUSTER_SUM, NULL));
    CHECK_OK(gpu_finish(work));
    CHECK_EQ(gpu_read_number(late), 7);
    CHECK_EQ(gpu_read_number(sum), 8);
    CHECK_OK(muster_group_close(group));
}

/* The second sum would wait at the head of the queue, ahead of the copies that make the lane. */
GPU_TEST_WITH(gpu_run_in_one_queue, later_calls_do_not_shut_out_a_first_contact, 2) {
    add_up_during_a_first_contact(rank);
}

/* A transfer's kernel needs more stack than a sum's, and growing the stacks waits for the sum. */
GPU_TEST_ONCE(a_first_transfer_starts_beside_a_waiting_collective, 2) {
    add_up_during_a_first_contact(rank);
}

GPU_TEST_WITH(gpu_run_in_one_queue, a_first_collective_starts_beside_a_waiting_transfer, 2) {
    muster_group *group = gpu_open();
    int32_t *late = gpu_number(rank);
    int32_t *shared = gpu_number(7 + rank);
    muster_work *work = NULL;
    muster_work *pending = rank == 0 ? post(group, false, late, sizeof *late) : NULL;
    if (rank == 0)
        CHECK_OK(muster_work_wait_stream(pending, gpu_stream()));
    CHECK_OK(muster_broadcast(group, shared, 1, MUSTER_I32, 0, MUSTER_CALL(.work = &work)));
    CHECK_OK(gpu_finish(work));
    CHECK_EQ(gpu_read_number(shared), 7);
    job_sync();
    CHECK_OK(gpu_finish(rank == 0 ? pending : post(group, true, late, sizeof *late)));
    CHECK_EQ(gpu_read_number(late), 1);
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_WITH(gpu_run_in_one_queue, a_batch_may_list_all_its_sends_first, 2) {
    muster_group *group = open_connected(rank);
    muster_transfer batch[4];
    for (int i = 0; i < 4; i++)
        batch[i] = (muster_transfer){i < 2 ? MUSTER_SEND : MUSTER_RECV,
                                     gpu_filled(large(), 4 * rank + i),
                                     large(),
                                     MUSTER_U8,
                                     1 - rank,
                                     0};
    CHECK_OK(muster_batch(group, batch, MU_LENGTH(batch), NULL));
    CHECK_OK(muster_group_flush(group));
    for (int i = 0; i < 2; i++)
        CHECK(gpu_holds(batch[2 + i].data, large(), 4 * (1 - rank) + i));
    CHECK_OK(muster_group_close(group));
}

/* Enough lanes that the driver needs more streams than it starts with. */
GPU_TEST_ONCE(lanes_are_made_while_receives_wait, 2) {
    enum { GROUPS = 6 };
    muster_group *groups[GROUPS] = {gpu_open()};
    muster_work *works[GROUPS];
    mu_stream *stream = gpu_stream();
    char *data = gpu_filled(GROUPS, rank);
    for (int i = 0; i < GROUPS; i++) {
        if (i > 0)
            CHECK_OK(muster_group_split(groups[0], 0, 0, &groups[i]));
        if (rank == 1) {
            works[i] = post(groups[i], false, data + i, 1);
            CHECK_OK(muster_work_wait_stream(works[i], stream));
        }
        job_sync();
    }
    for (int i = 0; i < GROUPS; i++)
        CHECK_OK(gpu_finish(rank == 1 ? works[i] : post(groups[i], true, data + i, 1)));
    CHECK(gpu_holds(data, GROUPS, 0));
    for (int i = 0; i < GROUPS; i++)
        CHECK_OK(muster_group_close(groups[i]));
}

/* More than CUDA's launch queue holds, with no sender yet. */
GPU_TEST_ONCE(many_posts_do_not_block_and_keep_their_order, 2) {
    enum { COUNT = 1500 };
    muster_group *group = open_connected(rank);
    char *data = gpu_filled(COUNT, rank);
    if (rank == 0)
        job_sync();
    for (int i = 0; i < COUNT; i++)
        muster_work_release(post(group, rank == 0, data + i, 1));
    if (rank == 1)
        job_sync();
    CHECK_OK(muster_group_flush(group));
    CHECK(gpu_holds(data, COUNT, 0));
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(a_transfer_to_oneself_is_a_copy, 1) {
    muster_group *group = gpu_open();
    void *out = gpu_filled(1000, 1);
    void *in = gpu_filled(1000, 2);
    muster_work *work = NULL;
    int source = -1;
    CHECK_ERROR(muster_send(group, out, 1000, MUSTER_U8, 0, NULL), MUSTER_ERR_INVALID,
                "other half");
    CHECK_ERROR(muster_recv(group, in, 1000, MUSTER_U8, 0, NULL), MUSTER_ERR_INVALID, "other half");
    CHECK_OK(
        muster_recv(group, in, 1000, MUSTER_U8, 0, MUSTER_CALL(.work = &work, .source = &source)));
    CHECK_STATUS(muster_work_wait(work, 0), MUSTER_PENDING);
    CHECK_OK(muster_send(group, out, 1000, MUSTER_U8, 0, NULL));
    while (muster_work_wait(work, 0) == MUSTER_PENDING)
        test_sleep_ms(1);
    CHECK_OK(gpu_finish(work));
    CHECK(gpu_holds(in, 1000, 1));
    CHECK_EQ(source, 0);
    CHECK_OK(muster_group_close(group));
}

GPU_TEST_ONCE(host_memory_needs_its_flag, 2) {
    muster_group *group = gpu_open();
    int32_t value = rank;
    CHECK_ERROR(transfer(group, rank == 0, &value, 1, MUSTER_I32, NULL), MUSTER_ERR_INVALID,
                "MUSTER_HOST_BUFFERS");
    CHECK(muster_recv(group, gpu_number(0), 1, MUSTER_I32, MUSTER_ANY_RANK, NULL) != MUSTER_OK);
    CHECK_OK(transfer(group, rank == 0, &value, 1, MUSTER_I32,
                      MUSTER_CALL(.flags = MUSTER_HOST_BUFFERS)));
    CHECK_EQ(value, 0);
    gpu_check_sum(group);
    CHECK_OK(muster_group_close(group));
}

GPU_TEST(the_per_thread_stream_is_the_callers, 2) {
    muster_group *group = open_connected(rank);
    int32_t *number = gpu_number(10 + rank);
    CHECK_OK(transfer(group, rank == 0, number, 1, MUSTER_I32,
                      MUSTER_CALL(.stream = MU_STREAM_PER_THREAD)));
    CU(cuStreamSynchronize, MU_STREAM_PER_THREAD);
    CHECK_EQ(gpu_read_number(number), 10);
    CHECK_OK(muster_group_close(group));
}
