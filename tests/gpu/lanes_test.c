/* MUSTER_GPU_LANES=group: transfers on the group's own communicator. */
#include "harness.h"

#include "gpu/lane.h"

#include <stdlib.h>
#include <string.h>

static muster_group *open_with_one_lane(void) {
    return job_open(MUSTER_OPTIONS(.device = gpu_device(), .gpu_lanes = "group"));
}

/* Each transfer is more than the stand-in buffers, so a send needs its receive. */
static void exchange_with_all(muster_group *group) {
    enum { BYTES = 256 * MU_KIB, MOST_RANKS = 4 };
    int rank = muster_group_rank(group);
    int size = muster_group_size(group);
    muster_transfer batch[2 * MOST_RANKS];
    for (int peer = 0; peer < size; peer++) {
        void *out = gpu_filled(BYTES, rank * size + peer);
        batch[peer] = (muster_transfer){MUSTER_RECV, gpu_alloc(BYTES), BYTES, MUSTER_U8, peer, 0};
        batch[size + peer] = (muster_transfer){MUSTER_SEND, out, BYTES, MUSTER_U8, peer, 0};
    }
    CHECK_OK(muster_batch(group, batch, 2 * size, NULL));
    for (int peer = 0; peer < size; peer++)
        CHECK(gpu_holds(batch[peer].data, BYTES, peer * size + rank));
}

GPU_TEST(a_batch_of_any_length_is_one_kernel_and_makes_no_communicator, 4) {
    mu_most_in_flight = 2;
    muster_group *group = open_with_one_lane();
    gpu_check_sum(group);
    int communicators = controls ? controls->communicators : 0;
    int kernels = controls ? controls->kernels : 0;
    exchange_with_all(group);
    exchange_with_all(group);
    CHECK(!controls || controls->communicators == communicators);
    CHECK(!controls || controls->kernels == kernels + 2);
    CHECK_OK(muster_group_close(group));
}

static void exchange_while_forming(int rank) {
    muster_group *group = NULL;
    muster_group *child = NULL;
    CHECK_OK(
        muster_group_open(MUSTER_OPTIONS(.device = gpu_device(), .gpu_lanes = "group"), &group));
    exchange_with_all(group);
    CHECK_OK(muster_group_split(group, 0, -rank, &child));
    exchange_with_all(child);
    CHECK_OK(muster_group_close(child));
    CHECK_OK(muster_group_close(group));
}

TEST(a_batch_may_be_posted_while_the_group_forms) {
    gpu_run(3, exchange_while_forming);
    gpu_run_sharing(3, exchange_while_forming);
}

static void open_with_other_lanes(int rank) {
    muster_group *group = NULL;
    setenv("MUSTER_GPU_LANES", rank == 2 ? "group" : "pair", 1);
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.device = gpu_device()), &group));
    CHECK_ERROR(muster_group_ready(group, MUSTER_FOREVER), MUSTER_ERR_MISMATCH,
                "rank 0 has \"pair\"", "rank 2 has \"group\"", "MUSTER_GPU_LANES");
    muster_group_close(group);
}

TEST(ranks_must_agree_on_their_lanes) {
    gpu_run(3, open_with_other_lanes);
    gpu_run_sharing(3, open_with_other_lanes);
}

GPU_TEST_ONCE(ranks_must_agree_on_their_kind_of_device, 3) {
    muster_group *group = NULL;
    const char *device = rank == 1 ? "cpu" : gpu_device();
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.device = device), &group));
    CHECK_ERROR(muster_group_ready(group, MUSTER_FOREVER), MUSTER_ERR_MISMATCH,
                "rank 1 opened the group on the CPU and rank 0 on a GPU");
    muster_group_close(group);
}

static int streams_made;

static bool count_streams(const char *call) {
    if (!strcmp(call, "cuStreamCreateWithPriority"))
        streams_made++;
    return false;
}

GPU_TEST_WITH(gpu_run_on_stand_ins, one_lane_needs_no_reserve_of_streams, 2) {
    controls->fails = count_streams;
    muster_group *group = open_with_one_lane();
    gpu_check_sum(group);
    CHECK_EQ(streams_made, 1);
    CHECK_OK(muster_group_close(group));
}

/* With handles, so that neither rank's call waits for the other's. */
static muster_status post_transfer(muster_group *group, int rank, int32_t *number,
                                   muster_work **work) {
    muster_call *call = MUSTER_CALL(.work = work);
    return rank == 0 ? muster_send(group, number, 1, MUSTER_I32, 1, call)
                     : muster_recv(group, number, 1, MUSTER_I32, 0, call);
}

static muster_group *open_connected(int rank, int32_t *blocks) {
    muster_group *group = open_with_one_lane();
    muster_work *work = NULL;
    CHECK_OK(post_transfer(group, rank, gpu_number(0), &work));
    CHECK_OK(gpu_finish(work));
    CHECK_OK(muster_all_to_all(group, blocks, blocks + 2, 1, MUSTER_I32, NULL));
    CHECK_OK(muster_group_flush(group));
    return group;
}

/* NCCL would give rank 1's all-to-all the data of the send. It has time to finish with that before
 * the receive shows the difference. */
static void cross_a_transfer_and_an_all_to_all(int rank) {
    int32_t *blocks = gpu_copy_of((int32_t[4]){0}, 4 * sizeof(int32_t));
    muster_group *group = open_connected(rank, blocks);
    muster_work *transfer = NULL;
    muster_work *exchange = NULL;
    if (rank == 0)
        CHECK_OK(post_transfer(group, rank, gpu_number(7), &transfer));
    job_sync();
    CHECK_OK(muster_all_to_all(group, blocks, blocks + 2, 1, MUSTER_I32,
                               MUSTER_CALL(.work = &exchange)));
    if (rank == 1) {
        CHECK_STATUS(muster_work_wait(exchange, 100), MUSTER_PENDING);
        CHECK(getenv("TEST_RANKS_PER_HOST") || gpu_read_number(blocks + 2) != 7);
        post_transfer(group, rank, gpu_number(0), &transfer);
    }
    CHECK_ERROR(gpu_finish(exchange), MUSTER_ERR_MISMATCH, "rank 0", "rank 1", "all_to_all",
                "order");
    muster_work_release(transfer);
    muster_group_close(group);
}

TEST(a_transfer_never_gets_a_collectives_data) {
    gpu_run(2, cross_a_transfer_and_an_all_to_all);
}

TEST(a_transfer_never_gets_a_collectives_data_across_machines) {
    gpu_run_on_machines(2, cross_a_transfer_and_an_all_to_all);
}

/* The gather's block goes from rank 1 to rank 0, and the transfer the other way. A real NCCL need
 * not buffer the send. */
GPU_TEST_WITH(gpu_run_on_stand_ins, a_transfer_may_cross_a_collective_that_uses_another_connection,
              2) {
    int32_t *blocks = gpu_copy_of((int32_t[4]){5 + rank}, 4 * sizeof(int32_t));
    int32_t *number = gpu_number(7 - rank);
    muster_group *group = open_connected(rank, blocks);
    muster_work *work = NULL;
    if (rank == 0)
        CHECK_OK(post_transfer(group, rank, number, &work));
    CHECK_OK(muster_gather(group, blocks, blocks + 2, 1, MUSTER_I32, 0, NULL));
    if (rank == 1) {
        CHECK_OK(muster_group_flush(group));
        CHECK_OK(post_transfer(group, rank, number, &work));
    }
    CHECK_OK(gpu_finish(work));
    CHECK_OK(muster_group_close(group));
    CHECK_EQ(gpu_read_number(number), 7);
    CHECK(rank == 1 || gpu_read_number(blocks + 3) == 6);
}

/* NCCL connects a send only once the peer has come to the receive, which is queued behind its send.
 * Over sockets it takes the peer's handshake for the answer, and fails. */
GPU_TEST_ONCE(transfers_that_cross_outside_a_batch_fail_and_say_why, 2) {
    muster_group *group = open_with_one_lane();
    muster_work *works[2];
    gpu_check_sum(group);
    for (int i = 0; i < 2; i++) {
        muster_call *call = MUSTER_CALL(.work = &works[i], .timeout_ms = 300);
        CHECK_OK(i == 0 ? muster_send(group, gpu_number(1), 1, MUSTER_I32, 1 - rank, call)
                        : muster_recv(group, gpu_number(0), 1, MUSTER_I32, 1 - rank, call));
    }
    muster_work_release(works[1]);
    muster_status status = gpu_finish(works[0]);
    if (gpu_is_real() && status == MUSTER_ERR_DEVICE)
        CHECK_TEXT(muster_last_error(), "crosses", "one batch");
    else
        CHECK_ERROR(status, MUSTER_ERR_TIMEOUT, "rank 0", "rank 1", "cycle");
    muster_group_close(group);
}
