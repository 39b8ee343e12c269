/* No stream gets past a failed operation before the failure hooks have run. */
#include "harness.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

/* A stream that did not wait for a hook would have long gone on by the end of this. */
enum { SLOW_HOOK_MS = 400 };

typedef struct witness {
    _Atomic int calls;
    _Atomic int spoils_streams;
    int delay_ms;
} witness;

static witness *witness_of(int rank) {
    return (witness *)job_shared() + rank;
}

static void note_failure(const muster_failure *failure, void *arg) {
    witness *own = arg;
    test_sleep_ms(own->delay_ms);
    own->spoils_streams = failure->spoils_streams;
    own->calls++;
}

static void watch(muster_group *group, int rank, int delay_ms) {
    witness_of(rank)->delay_ms = delay_ms;
    CHECK_OK(muster_group_on_failure(group, note_failure, witness_of(rank)));
}

static muster_group *open_guarded(void) {
    muster_group *group =
        job_open(MUSTER_OPTIONS(.device = gpu_device(), .flags = MUSTER_GUARD_STREAMS));
    gpu_check_sum(group);
    return group;
}

static muster_status add_up(muster_group *group, int32_t *number, muster_op op) {
    return muster_all_reduce(group, number, number, 1, MUSTER_I32, op, NULL);
}

/* Rank 1's stream is held up, so the others' kernels wait. Rank 3, whose hook is slow, has no link
 * of its own to rank 0. */
static void abort_under_waiting_kernels(int rank) {
    muster_group *group = open_guarded();
    int32_t *number = gpu_number(1);
    watch(group, rank, rank == 3 ? SLOW_HOOK_MS : 0);
    _Atomic uint32_t *gate = rank == 1 ? gpu_gate(NULL) : NULL;
    CHECK_OK(add_up(group, number, MUSTER_SUM));
    job_sync();
    if (rank == 0)
        muster_group_abort(group, "enough");
    if (!gate)
        CU(cuStreamSynchronize, NULL);
    for (int peer = 0; peer < job_size() && !gate; peer++)
        CHECK(witness_of(peer)->calls == 1 && witness_of(peer)->spoils_streams);
    job_sync();
    if (gate)
        *gate = 1;
    muster_group_close(group);
    CHECK_EQ(witness_of(rank)->calls, 1);
}

TEST(every_hook_runs_before_any_kernel_is_aborted) {
    gpu_run(4, abort_under_waiting_kernels);
}

TEST(every_hook_runs_first_on_a_shared_gpu) {
    gpu_run_sharing(4, abort_under_waiting_kernels);
}

TEST(every_hook_runs_first_across_machines) {
    gpu_run_on_machines(gpu_is_real() ? 4 : 9, abort_under_waiting_kernels);
}

/* A call that was refused, or whose stream has gone on, must have been preceded by the hook. */
static void check_no_garbage_unannounced(muster_group *group, int rank, muster_status posted) {
    CU(cuStreamSynchronize, NULL);
    CHECK(posted == MUSTER_ERR_MISMATCH || witness_of(rank)->calls == 1);
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_MISMATCH);
}

/* NCCL would run these kernels to their ends. */
static void reduce_differently(int rank) {
    muster_group *group = open_guarded();
    int32_t *number = gpu_number(1);
    CHECK_OK(add_up(group, number, MUSTER_SUM));
    CHECK_OK(add_up(group, number, MUSTER_MAX));
    CHECK_OK(muster_group_flush(group));
    watch(group, rank, SLOW_HOOK_MS);
    job_sync();
    check_no_garbage_unannounced(group, rank,
                                 add_up(group, number, rank ? MUSTER_MAX : MUSTER_SUM));
}

static muster_status transfer(muster_group *group, int rank, int32_t *number, muster_dtype dtype) {
    muster_work *work = NULL;
    if (rank == 0)
        return muster_send(group, number, 1, dtype, 1, NULL);
    MU_TRY(muster_recv(group, number, 1, MUSTER_I32, 0, MUSTER_CALL(.work = &work)));
    muster_status status = muster_work_wait_stream(work, NULL);
    muster_work_release(work);
    return status;
}

static void send_another_type(int rank) {
    muster_group *group = open_guarded();
    int32_t *number = gpu_number(1);
    CHECK_OK(transfer(group, rank, number, MUSTER_I32));
    CHECK_OK(muster_group_flush(group));
    watch(group, rank, SLOW_HOOK_MS);
    if (rank == 0)
        job_sync();
    muster_status posted = transfer(group, rank, number, MUSTER_F32);
    if (rank == 0) {
        CHECK_STATUS(muster_group_close(group), MUSTER_ERR_MISMATCH);
        return;
    }
    job_sync();
    check_no_garbage_unannounced(group, rank, posted);
}

/* Rank 1 launches first, and expects less than it is sent. All that rank 0 receives is right. */
static void exchange_other_counts(int rank) {
    muster_group *group = open_guarded();
    int32_t *in = gpu_filled(4 * sizeof *in, rank);
    int32_t *out = gpu_alloc(4 * sizeof *out);
    size_t twos[] = {2, 2};
    size_t fewer[] = {1, 2};
    CHECK_OK(muster_all_to_all_v(group, in, twos, out, twos, MUSTER_I32, NULL));
    CHECK_OK(muster_group_flush(group));
    watch(group, rank, SLOW_HOOK_MS);
    if (rank == 0)
        job_sync();
    muster_status posted =
        muster_all_to_all_v(group, in, twos, out, rank ? fewer : twos, MUSTER_I32, NULL);
    if (rank == 1)
        job_sync();
    check_no_garbage_unannounced(group, rank, posted);
}

#define MISMATCH_TESTS(name, body)    \
    TEST(name) {                      \
        gpu_run(2, body);             \
    }                                 \
    TEST(name##_across_machines) {    \
        gpu_run_on_machines(2, body); \
    }

MISMATCH_TESTS(different_reductions_give_no_result, reduce_differently)
MISMATCH_TESTS(a_send_of_another_type_gives_no_result, send_another_type)
MISMATCH_TESTS(different_blocks_give_no_result, exchange_other_counts)

/* The receiver's launches come long after the sender's hashes of them have been overwritten. */
GPU_TEST_ONCE(a_sender_may_run_far_ahead, 2) {
    enum { TRANSFERS = 600 };
    muster_group *group = open_guarded();
    int32_t *number = gpu_number(rank + 1);
    for (int turn = 0; turn < 2; turn++) {
        for (int i = 0; i < TRANSFERS && turn == rank; i++)
            CHECK_OK(rank ? muster_recv(group, number, i + 1 == TRANSFERS, MUSTER_I32, 0, NULL)
                          : muster_send(group, number, i + 1 == TRANSFERS, MUSTER_I32, 1, NULL));
        job_sync();
    }
    CHECK_OK(muster_group_close(group));
    CHECK_EQ(gpu_read_number(number), 1);
}

static muster_group *pair_of(muster_group *world, int rank, int first) {
    muster_group *pair = NULL;
    if (rank == first || rank == first + 1) {
        CHECK_OK(muster_group_subgroup(world, (int[]){first, first + 1}, 2, &pair));
        gpu_check_sum(pair);
    }
    return pair;
}

/* Ranks 0 to 3 stand in a row, with a group for each two neighbours. A sum that rank 0 never joins
 * would travel to rank 3, which shares no group with the failed one. */
GPU_TEST_ONCE(garbage_does_not_travel_through_healthy_groups, 4) {
    muster_group *world = open_guarded();
    muster_group *left = rank > 0 ? pair_of(world, rank, rank - 1) : NULL;
    muster_group *right = rank < 3 ? pair_of(world, rank, rank) : NULL;
    int32_t *number = gpu_number(1);
    if (rank == 3)
        watch(left, rank, SLOW_HOOK_MS);
    job_sync();
    if (left)
        CHECK_OK(add_up(left, number, MUSTER_SUM));
    if (left && right)
        CHECK_OK(add_up(right, number, MUSTER_SUM));
    job_sync();
    if (rank == 0)
        muster_group_abort(right, "rank 0 gives up");
    CU(cuStreamSynchronize, NULL);
    CHECK(rank == 0 || witness_of(3)->calls == 1);
    if (rank == 3)
        CHECK_ERROR(muster_flush_all(MUSTER_FOREVER), MUSTER_ERR_ABORTED, "failed work",
                    "gives up");
    CHECK_OK(muster_group_ready(world, 0));
    job_sync();
    muster_group_close(left);
    muster_group_close(right);
    CHECK_OK(muster_group_close(world));
}

/* A send spoils nothing, so the sum that is pending behind it stands. */
GPU_TEST_ONCE(a_failed_send_leaves_other_groups_alone, 2) {
    muster_group *world = open_guarded();
    muster_group *pair = pair_of(world, rank, 0);
    int32_t *number = gpu_number(1);
    int32_t *sent = gpu_number(1);
    CHECK_OK(transfer(pair, rank, sent, MUSTER_I32));
    CHECK_OK(muster_group_flush(pair));
    watch(pair, rank, 0);
    if (rank == 0) {
        CHECK_OK(transfer(pair, rank, sent, MUSTER_I32));
        CHECK_OK(add_up(world, number, MUSTER_SUM));
    }
    job_sync();
    muster_group_abort(pair, NULL);
    while (witness_of(0)->calls == 0)
        test_sleep_ms(1);
    if (rank == 1)
        CHECK_OK(add_up(world, number, MUSTER_SUM));
    CHECK_OK(muster_group_flush(world));
    CHECK(gpu_read_number(number) == 2 && !witness_of(rank)->spoils_streams);
    muster_group_close(pair);
    CHECK_OK(muster_group_close(world));
}

static void replay_without_the_peer(int rank) {
    muster_group *group = open_guarded();
    int32_t *number = gpu_number(1);
    mu_stream *stream = gpu_stream();
    muster_work *work = NULL;
    CU(cuStreamBeginCapture_v2, stream, 0);
    CHECK_OK(muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_SUM,
                               MUSTER_CALL(.stream = stream, .work = &work)));
    CHECK(muster_work_is_captured(work));
    CHECK_OK(muster_work_wait_stream(work, stream));
    mu_cuda_exec *exec = gpu_end_capture(stream);
    CHECK_OK(gpu_finish(work));
    watch(group, rank, SLOW_HOOK_MS);
    job_sync();
    if (rank == 1)
        job_raise(SIGKILL);
    CU(cuGraphLaunch, exec, stream);
    CU(cuStreamSynchronize, stream);
    CHECK(witness_of(rank)->calls == 1 && witness_of(rank)->spoils_streams);
    CU(cuGraphExecDestroy, exec);
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_PEER_LOST);
}

TEST(a_replay_waits_for_the_hook) {
    gpu_run(2, replay_without_the_peer);
}

TEST(a_replay_waits_for_the_hook_on_a_shared_gpu) {
    gpu_run_sharing(2, replay_without_the_peer);
}

static void post_in_stream(int rank) {
    muster_group *group = open_guarded();
    int32_t *number = gpu_number(1);
    muster_work *work = NULL;
    bool shares = !strcmp(muster_group_device_transport(group), "ipc");
    CHECK(shares || !strcmp(muster_group_device_transport(group), "nccl"));
    for (int round = 0; round < 2; round++) {
        bool is_late = round == 0 && rank == 1;
        if (is_late)
            job_sync();
        CHECK_OK(muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_SUM,
                                   MUSTER_CALL(.work = &work, .flags = MUSTER_IN_STREAM)));
        if (round == 0 && !is_late) {
            CHECK_STATUS(muster_work_wait_queued(work, 0), shares ? MUSTER_PENDING : MUSTER_OK);
            job_sync();
        }
        CHECK_OK(muster_work_wait_stream(work, NULL));
        muster_work_release(work);
        CHECK_EQ(gpu_read_number(number), 2 << round);
    }
    CHECK_ERROR(muster_barrier(group, MUSTER_CALL(.flags = MUSTER_IN_STREAM)), MUSTER_ERR_INVALID,
                "work handle");
    CHECK_OK(muster_group_close(group));
}

TEST(a_call_in_two_steps_runs_in_the_stream) {
    gpu_run(2, post_in_stream);
    gpu_run_sharing(2, post_in_stream);
}
