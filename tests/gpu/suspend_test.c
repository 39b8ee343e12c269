/* Suspended groups: what they give back, what works meanwhile, and that they work again. */
#include "harness.h"

#include <stdlib.h>

#define LARGE (3 * MU_MIB)
#define NCCL_THAT_SUSPENDS "22907"

/* Once for each way in which a communicator is given back. */
static void run_over_nccl(int size, void (*body)(int rank)) {
    static const char *const flavours[][2] = {{"22501", "auto"},
                                              {"22809", "auto"},
                                              {NCCL_THAT_SUSPENDS, "auto"},
                                              {NCCL_THAT_SUSPENDS, "nonblocking"}};
    for (size_t i = 0; i < (gpu_is_real() ? 1 : MU_LENGTH(flavours)); i++) {
        if (!gpu_is_real())
            gpu_set_flavour(flavours[i][0], flavours[i][1]);
        gpu_run(size, body);
    }
}

static void run_on_stand_ins(int size, void (*body)(int rank)) {
    if (gpu_is_real())
        test_skip("it counts what the stand-in for NCCL does");
    gpu_set_flavour(NCCL_THAT_SUSPENDS, "auto");
    gpu_run(size, body);
}

#define PAUSING_TEST(name, size) GPU_TEST_WITH(run_on_stand_ins, name, size)
#define ON_BOTH_TRANSPORTS(name, size)        \
    static void name(int rank);               \
    TEST(name##_over_nccl) {                  \
        run_over_nccl(size, name);            \
    }                                         \
    TEST(name##_over_ipc) {                   \
        gpu_run_sharing_serially(size, name); \
    }                                         \
    static void name(__attribute__((unused)) int rank)

static void pass_around(muster_group *group, char *in, char *out, size_t bytes, uint64_t seed) {
    int rank = muster_group_rank(group);
    int size = muster_group_size(group);
    int previous = (rank + size - 1) % size;
    muster_transfer ring[] = {{MUSTER_SEND, in, bytes, MUSTER_U8, (rank + 1) % size, 0},
                              {MUSTER_RECV, out, bytes, MUSTER_U8, previous, 0}};
    gpu_fill(in, bytes, seed + rank);
    CHECK_OK(muster_batch(group, ring, MU_LENGTH(ring), NULL));
    CHECK_OK(muster_group_flush(group));
    CHECK(gpu_holds(out, bytes, seed + previous));
}

static void suspend_and_resume(muster_group *group) {
    CHECK_OK(muster_group_suspend(group, NULL));
    CHECK_OK(muster_group_resume(group, NULL));
}

ON_BOTH_TRANSPORTS(a_group_works_again, 3) {
    char *direct = gpu_alloc(LARGE);
    char *pooled = gpu_alloc_pooled(LARGE);
    muster_group *group = gpu_open();
    suspend_and_resume(group);
    for (int round = 0; round < 2; round++) {
        pass_around(group, direct, pooled, 8, 10 * round);
        pass_around(group, direct, pooled, MU_MIB + 1, 10 * round + 1);
        pass_around(group, pooled, direct, MU_MIB + 1, 10 * round + 2);
        gpu_check_sum(group);
        if (round == 0)
            suspend_and_resume(group);
    }
    CHECK_OK(muster_group_close(group));
}

/* A real driver keeps half a megabyte for each stream that the process has had at once. */
static void grow_pool_of_streams(void) {
    mu_stream *streams[64];
    for (size_t i = 0; i < MU_LENGTH(streams); i++)
        CU(cuStreamCreateWithPriority, &streams[i], MU_CUDA_STREAM_NON_BLOCKING, 0);
    for (size_t i = 0; i < MU_LENGTH(streams); i++)
        CU(cuStreamDestroy_v2, streams[i]);
}

/* The ranks open them in different orders. A real NCCL keeps some memory for the process, so that
 * is taken before the count starts. */
ON_BOTH_TRANSPORTS(twenty_suspended_groups_hold_under_a_tenth, 2) {
    enum { GROUPS = 20 };
    muster_group *groups[GROUPS];
    char *data = gpu_alloc_pooled(2 * MU_KIB);
    muster_group *world = gpu_open();
    CHECK_OK(muster_all_reduce(world, data, data, 1, MUSTER_U8, MUSTER_MAX, NULL));
    CHECK_OK(muster_group_suspend(world, NULL));
    grow_pool_of_streams();
    job_sync();
    size_t before = gpu_used_bytes();
    job_sync();
    for (int i = 0; i < GROUPS; i++) {
        int index = rank ? GROUPS - 1 - i : i;
        char name[] = {(char)('a' + index), '\0'};
        CHECK_OK(muster_group_open(MUSTER_OPTIONS(.device = gpu_device(), .name = name),
                                   &groups[index]));
    }
    for (int i = 0; i < GROUPS; i++)
        CHECK_OK(muster_all_reduce(groups[i], data, data, 1, MUSTER_U8, MUSTER_MAX, NULL));
    CHECK_OK(muster_flush_all(MUSTER_FOREVER));
    size_t held = gpu_used_bytes() - before;
    CHECK(held >= GROUPS * MU_MIB);
    CHECK_OK(muster_suspend_all());
    CHECK(gpu_used_bytes() < before + held / 10);
    CHECK(!controls || controls->mappings == 0);
    CHECK_OK(muster_resume_all());
    for (int i = 0; i < GROUPS; i++) {
        gpu_check_sum(groups[i]);
        CHECK_OK(muster_group_close(groups[i]));
    }
    CHECK_OK(muster_group_close(world));
}

/* Rank 1's receive is posted, and its stream held, when the ranks call. A pending receive into host
 * memory does not count. */
GPU_TEST_ONCE(a_suspend_waits_for_earlier_device_operations, 2) {
    muster_group *group = gpu_open();
    int32_t *number = gpu_number(7 - 7 * rank);
    int32_t note = 5;
    mu_stream *stream = gpu_stream();
    muster_work *works[3] = {NULL};
    pass_around(group, gpu_alloc(1), gpu_alloc(1), 1, 0);
    _Atomic uint32_t *gate = gpu_gate(stream);
    const muster_call *call = MUSTER_CALL(.stream = stream, .work = &works[0]);
    CHECK_OK(rank ? muster_recv(group, number, 1, MUSTER_I32, 0, call)
                  : muster_send(group, number, 1, MUSTER_I32, 1, call));
    CHECK_OK(muster_recv(group, &note, 1, MUSTER_I32, 1 - rank,
                         MUSTER_CALL(.flags = MUSTER_HOST_BUFFERS, .work = &works[1])));
    CHECK_OK(muster_group_suspend(group, MUSTER_CALL(.work = &works[2])));
    CHECK_STATUS(muster_work_wait(works[2], 20), MUSTER_PENDING);
    CHECK_ERROR(muster_barrier(group, NULL), MUSTER_ERR_INVALID, "is suspended");
    CHECK_ERROR(muster_group_resume(group, NULL), MUSTER_ERR_INVALID, "its pending suspend");
    *gate = 1;
    CHECK_OK(gpu_finish(works[2]));
    CHECK_OK(muster_work_wait(works[0], 0));
    CHECK_EQ(gpu_read_number(number), 7);
    CHECK_OK(muster_send(group, &rank, 1, MUSTER_I32, 1 - rank,
                         MUSTER_CALL(.flags = MUSTER_HOST_BUFFERS)));
    CHECK_OK(gpu_finish(works[1]));
    CHECK_EQ(note, 1 - rank);
    muster_work_release(works[0]);
    CHECK_OK(muster_group_close(group));
}

static void check_host_sum(muster_group *group) {
    int32_t sum = 1;
    CHECK_OK(muster_all_reduce(group, &sum, &sum, 1, MUSTER_I32, MUSTER_SUM,
                               MUSTER_CALL(.flags = MUSTER_HOST_BUFFERS)));
    CHECK_EQ(sum, muster_group_size(group));
}

ON_BOTH_TRANSPORTS(a_suspended_group_takes_host_calls_has_children_and_closes, 2) {
    int32_t *number = gpu_number(0);
    muster_group *group = gpu_open();
    muster_group *child = NULL;
    muster_work *work = NULL;
    gpu_check_sum(group);
    CHECK(!muster_group_is_suspended(group));
    CHECK_OK(muster_group_suspend(group, MUSTER_CALL(.work = &work)));
    CHECK_OK(muster_group_split(group, 0, 0, &child));
    CHECK_OK(gpu_finish(work));
    CHECK(muster_group_is_suspended(group) && !muster_group_is_suspended(child));
    CHECK_ERROR(muster_send(group, number, 1, MUSTER_I32, 1 - rank, NULL), MUSTER_ERR_INVALID,
                "is suspended");
    CHECK_ERROR(muster_buffer_register(group, number, 4), MUSTER_ERR_INVALID, "is suspended");
    check_host_sum(group);
    CHECK_OK(muster_group_suspend(group, NULL));
    CHECK_OK(muster_group_close(group));
    gpu_check_sum(child);
    CHECK_OK(muster_group_close(child));
    CHECK(!controls || (controls->communicators == 0 && controls->mappings == 0));
}

/* Each rank must decide alike whether the child's communicator is split from the parent's. */
PAUSING_TEST(a_split_follows_a_pending_resume, 2) {
    muster_group *group = gpu_open();
    muster_group *child = NULL;
    muster_work *work = NULL;
    CHECK_OK(muster_group_suspend(group, NULL));
    CHECK_OK(muster_group_resume(group, MUSTER_CALL(.work = &work)));
    if (rank == 0)
        CHECK_OK(muster_work_wait(work, MUSTER_FOREVER));
    CHECK_OK(muster_group_split(group, 0, 0, &child));
    gpu_check_sum(child);
    CHECK_EQ(controls->splits, 1);
    CHECK_OK(gpu_finish(work));
    CHECK_OK(muster_group_close(child));
    CHECK_OK(muster_group_close(group));
}

static void expect_communicators(int paused) {
    int32_t *number = gpu_number(0);
    int objects = controls->live_objects;
    muster_group *group = gpu_open();
    CHECK_OK(muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_SUM, NULL));
    CHECK_OK(muster_group_suspend(group, NULL));
    CHECK_EQ(controls->suspended, paused);
    CHECK_EQ(controls->communicators, paused);
    CHECK_OK(muster_group_resume(group, NULL));
    CHECK_EQ(controls->suspended, 0);
    CHECK_OK(muster_all_reduce(group, number, number, 1, MUSTER_I32, MUSTER_SUM, NULL));
    CHECK_OK(muster_group_close(group));
    CHECK_EQ(controls->live_objects, objects);
}

PAUSING_TEST(nccls_own_calls_are_used_unless_a_rank_would_keep_too_much, 2) {
    static const char *const obstacles[][2] = {{"NCCL_DISABLE_MEM_MANAGER", "1"},
                                               {"NCCL_COMM_SPLIT_SHARE_RESOURCES", "1"},
                                               {"NCCL_CUMEM_ENABLE", "0"},
                                               {"NCCL_HOSTID", "far"}};
    expect_communicators(2);
    for (size_t i = 0; i < MU_LENGTH(obstacles); i++) {
        if (rank == 1)
            setenv(obstacles[i][0], obstacles[i][1], 1);
        expect_communicators(0);
        unsetenv(obstacles[i][0]);
    }
}

PAUSING_TEST(registered_buffers_are_registered_again, 2) {
    muster_group *group = gpu_open();
    int32_t *kept = gpu_number(1);
    int32_t *dropped = gpu_number(1);
    gpu_check_sum(group);
    CHECK_OK(muster_buffer_register(group, kept, 4));
    CHECK_OK(muster_buffer_register(group, dropped, 4));
    CHECK_OK(muster_group_suspend(group, NULL));
    CHECK_EQ(controls->registrations, 0);
    CHECK_OK(muster_buffer_deregister(group, dropped));
    gpu_free(dropped);
    CHECK_OK(muster_group_resume(group, NULL));
    CHECK_EQ(controls->registrations, 1);
    CHECK_OK(muster_all_reduce(group, kept, kept, 1, MUSTER_I32, MUSTER_SUM, NULL));
    CHECK_OK(muster_group_suspend(group, NULL));
    CHECK_EQ(gpu_read_number(kept), 2);
    if (rank == 1)
        gpu_free(kept);
    CHECK_ERROR(muster_group_resume(group, NULL), MUSTER_ERR_DEVICE, "rank 1", "was freed");
    muster_group_close(group);
}

/* The graph has a collective, a transfer each way, and on a shared GPU a mapping. */
static void replay_after_a_resume(int rank) {
    muster_group *group = gpu_open();
    int32_t *sum = gpu_number(1);
    char *in = gpu_filled(MU_MIB + 1, rank);
    char *out = gpu_alloc(MU_MIB + 1);
    mu_stream *stream = gpu_stream();
    muster_transfer swap[] = {{MUSTER_SEND, in, MU_MIB + 1, MUSTER_U8, 1 - rank, 0},
                              {MUSTER_RECV, out, MU_MIB + 1, MUSTER_U8, 1 - rank, 0}};
    gpu_check_sum(group);
    CU(cuStreamBeginCapture_v2, stream, MU_CUDA_CAPTURE_MODE_RELAXED);
    CHECK_OK(muster_all_reduce(group, sum, sum, 1, MUSTER_I32, MUSTER_SUM,
                               MUSTER_CALL(.stream = stream)));
    CHECK_OK(muster_batch(group, swap, MU_LENGTH(swap), MUSTER_CALL(.stream = stream)));
    mu_cuda_exec *exec = gpu_end_capture(stream);
    size_t used = gpu_used_bytes();
    CHECK_OK(muster_group_suspend(group, NULL));
    const char *version = getenv("STAND_IN_NCCL_VERSION");
    if (controls && (!version || strtol(version, NULL, 10) >= 22907))
        CHECK(gpu_used_bytes() < used);
    CHECK_OK(muster_group_resume(group, NULL));
    CU(cuGraphLaunch, exec, stream);
    CU(cuStreamSynchronize, stream);
    CHECK_OK(muster_group_flush(group));
    CHECK_EQ(gpu_read_number(sum), 2);
    CHECK(gpu_holds(out, MU_MIB + 1, 1 - rank));
    CU(cuGraphExecDestroy, exec);
    gpu_check_sum(group);
    CHECK_OK(muster_group_close(group));
}

TEST(a_graph_stays_valid_over_nccl) {
    run_over_nccl(2, replay_after_a_resume);
}

/* Not in one hardware queue: the two transfers are branches of the graph, and must run together. */
TEST(a_graph_stays_valid_over_ipc) {
    gpu_run_sharing(2, replay_after_a_resume);
}

GPU_TEST_ONCE(a_group_of_one_is_suspended_too, 1) {
    muster_group *group = gpu_open();
    pass_around(group, gpu_alloc(8), gpu_alloc(8), 8, 0);
    int objects = controls ? controls->live_objects : 0;
    CHECK_OK(muster_group_suspend(group, NULL));
    CHECK(!controls || controls->live_objects == objects - 2); /* the streams of two lanes */
    CHECK_OK(muster_group_resume(group, NULL));
    pass_around(group, gpu_alloc(8), gpu_alloc(8), 8, 1);
    CHECK_OK(muster_group_close(group));
}

TEST(ranks_on_different_machines_suspend) {
    gpu_run_on_machines(3, a_group_works_again);
}

RANKS_TEST(the_ranks_of_a_cpu_group_only_meet, 2) {
    muster_group *group = job_open(NULL);
    CHECK_ERROR(muster_group_suspend(group, MUSTER_CALL(.flags = MUSTER_IN_STREAM)),
                MUSTER_ERR_INVALID, "neither flags nor a stream");
    CHECK_ERROR(muster_group_resume(NULL, NULL), MUSTER_ERR_INVALID, "the group is NULL");
    if (rank == 0)
        CHECK_OK(muster_suspend_all());
    CHECK_OK(muster_group_suspend(group, NULL));
    CHECK(!muster_group_is_suspended(group));
    check_host_sum(group);
    CHECK_OK(muster_group_reclaim(group, 0));
    CHECK_ERROR(rank ? muster_group_resume(group, NULL) : muster_barrier(group, NULL),
                MUSTER_ERR_MISMATCH, "rank 1 called resume");
    muster_group_close(group);
}
