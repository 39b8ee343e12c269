/* A job on the stand-ins' node of 8 GPUs with an NVSwitch: its results, and what it uses beside raw
 * NCCL. The first tests hold the stand-ins themselves to what such a node does. */
#include "harness.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB ((int64_t)MU_MIB)
/* From this size on, a transfer takes all of its blocks. */
#define LARGE MU_MIB

enum { GPUS = 8 };

#define NODE_TEST(name, size) GPU_TEST_WITH(run_on_node, name, size)

static void run_on_node(int size, void (*body)(int rank)) {
    static int runs;
    char path[512];
    snprintf(path, sizeof path, "%s/node-%d", test_folder(), runs++);
    setenv("STAND_IN_NODE", path, 1);
    setenv("STAND_IN_DEVICES", "8", 1);
    gpu_run_on_stand_ins(size, body);
}

/* ---- Raw NCCL ---- */

static struct {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator */
#define NCCL_FIELD(name, parameters) int(*name) parameters;
    MU_NCCL_CALLS(NCCL_FIELD)
} nccl;

#define NCCL(name, ...) CHECK_EQ(nccl.name(__VA_ARGS__), MU_NCCL_SUCCESS)

/* Among all ranks. Returns NCCL's result. */
static int try_raw_open(int rank, mu_nccl_comm **comm) {
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD);
#define FIND(name, parameters) memcpy(&nccl.name, &(void *){dlsym(library, #name)}, sizeof(void *));
    MU_NCCL_CALLS(FIND)
    mu_nccl_id *id = job_shared();
    job_sync();
    if (rank == 0)
        NCCL(ncclGetUniqueId, id);
    job_sync();
    return nccl.ncclCommInitRankConfig(comm, job_size(), *id, rank, NULL);
}

static mu_nccl_comm *raw_open(int rank) {
    mu_nccl_comm *comm = NULL;
    CHECK_EQ(try_raw_open(rank, &comm), MU_NCCL_SUCCESS);
    return comm;
}

static void raw_exchange(mu_nccl_comm *comm, int rank, int size) {
    char *buffers = gpu_alloc(size * sizeof(int));
    CHECK_EQ(nccl.ncclGroupStart(), MU_NCCL_SUCCESS);
    for (int peer = 0; peer < size; peer++) {
        if (peer == rank)
            continue;
        NCCL(ncclRecv, buffers + peer * sizeof(int), 1, MU_NCCL_I32, peer, comm, NULL);
        NCCL(ncclSend, buffers + rank * sizeof(int), 1, MU_NCCL_I32, peer, comm, NULL);
    }
    CHECK_EQ(nccl.ncclGroupEnd(), MU_NCCL_SUCCESS);
    gpu_free(buffers);
}

/* ---- The node ---- */

typedef struct usage {
    int64_t device_bytes; /* of this rank's GPU */
    int64_t multicast_slots;
    int64_t shm_bytes;
} usage;

static usage read_usage(int rank) {
    job_sync();
    const stand_in_node *node = controls->node;
    usage now = {node->device_bytes[rank], node->multicast_slots, node->shm_bytes};
    job_sync();
    return now;
}

static void check_nothing_is_used(int rank) {
    /* A slow teardown finishes in the background. */
    while (controls->communicators > 0)
        test_sleep_ms(1);
    usage left = read_usage(rank);
    CHECK(left.device_bytes == 0 && left.multicast_slots == 0 && left.shm_bytes == 0);
}

NODE_TEST(seven_peers_cost_raw_nccl_32_channels_each, GPUS) {
    mu_nccl_comm *comm = raw_open(rank);
    usage bare = read_usage(rank);
    raw_exchange(comm, rank, GPUS);
    usage used = read_usage(rank);
    CHECK_EQ(used.device_bytes - bare.device_bytes, 7 * 32 * (10 + 2) * MIB);
    CHECK(used.multicast_slots == 1 && used.shm_bytes == 0);
    CHECK_EQ(gpu_used_bytes(), used.device_bytes);
    NCCL(ncclCommDestroy, comm);
    check_nothing_is_used(rank);
}

NODE_TEST(running_out_of_multicast_slots_is_fatal_to_new_nccl, 2) {
    if (rank == 0)
        controls->node->multicast_slots = STAND_IN_MULTICAST_SLOTS;
    mu_nccl_comm *comm = raw_open(rank);
    NCCL(ncclCommDestroy, comm);
    setenv("STAND_IN_NCCL_VERSION", "22902", 1);
    CHECK_EQ(try_raw_open(rank, &comm), rank == 0 ? MU_NCCL_CUDA_FAILED : MU_NCCL_SUCCESS);
    NCCL(ncclCommAbort, comm);
    job_sync();
    CHECK_EQ(controls->node->multicast_refusals, 2);
}

NODE_TEST(the_network_takes_dev_shm_for_each_communicator, 2) {
    setenv("NCCL_HOSTID", rank ? "far" : "near", 1);
    setenv("STAND_IN_SHM_MIB", "80", 1);
    mu_nccl_comm *comms[] = {raw_open(rank), raw_open(rank)};
    raw_exchange(comms[0], rank, 2);
    CHECK_EQ(read_usage(rank).shm_bytes / MIB, 65);
    int32_t *number = gpu_number(0);
    CHECK_EQ(nccl.ncclSend(number, 1, MU_NCCL_I32, !rank, comms[1], NULL), MU_NCCL_SYSTEM_ERROR);
    job_sync();
    NCCL(ncclCommAbort, comms[0]);
    NCCL(ncclCommAbort, comms[1]);
}

NODE_TEST(waiting_receives_can_leave_no_sm_for_a_send, 2) {
    enum { RECEIVES = 9, BLOCKS_EACH = 16 };
    mu_nccl_comm *comms[RECEIVES + 1];
    char *buffer = gpu_alloc(LARGE);
    for (int i = 0; i <= RECEIVES; i++)
        raw_exchange(comms[i] = raw_open(rank), rank, 2);
    if (rank == 0) {
        for (int i = 0; i < RECEIVES; i++)
            NCCL(ncclRecv, buffer, LARGE, MU_NCCL_U8, 1, comms[i], gpu_stream());
        while (controls->blocks < RECEIVES * BLOCKS_EACH)
            test_sleep_ms(1);
        /* With an SM, so small a send would be over the moment that it began. */
        NCCL(ncclSend, buffer, 1, MU_NCCL_U8, 1, comms[RECEIVES], NULL);
        while (controls->blocks == RECEIVES * BLOCKS_EACH && driver.cuStreamQuery(NULL) != 0)
            test_sleep_ms(1);
        CHECK_EQ(driver.cuStreamQuery(NULL), MU_CUDA_NOT_READY);
    }
    job_sync();
    for (int i = 0; i < RECEIVES && rank == 1; i++)
        NCCL(ncclSend, buffer, LARGE, MU_NCCL_U8, 0, comms[i], NULL);
    CHECK_EQ(driver.cuCtxSynchronize(), MU_CUDA_SUCCESS);
    job_sync();
    for (int i = 0; i <= RECEIVES; i++)
        NCCL(ncclCommDestroy, comms[i]);
}

NODE_TEST(nccl_rounds_after_every_step, 3) {
    enum { BF16_ONE = 0x3f80, BF16_256 = 0x4380, COUNT = 3 * 64 };
    uint16_t values[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = rank == 0 ? BF16_256 : BF16_ONE;
    void *buffer = gpu_copy_of(values, sizeof values);
    mu_nccl_comm *comm = raw_open(rank);
    NCCL(ncclAllReduce, buffer, buffer, COUNT, MU_NCCL_BF16, MU_NCCL_SUM, comm, NULL);
    gpu_download(values, buffer, sizeof values);
    /* 1 + 1 + 256 is the next number after 256, but 1 + 256 + 1 is 256. */
    CHECK(values[0] == BF16_256 + 1 && values[COUNT - 1] == BF16_256);
    NCCL(ncclCommDestroy, comm);
}

static void exit_well(int signal_number) {
    (void)signal_number;
    _exit(EXIT_SUCCESS);
}

NODE_TEST(a_buffer_on_another_gpu_ends_a_raw_program, 1) {
    mu_nccl_comm *comm = raw_open(rank);
    mu_context *other = NULL;
    CU(cuDevicePrimaryCtxRetain, &other, 1);
    CU(cuCtxPushCurrent_v2, other);
    int32_t *number = gpu_number(0);
    CU(cuCtxPopCurrent_v2, &other);
    signal(SIGABRT, exit_well);
    nccl.ncclAllReduce(number, number, 1, MU_NCCL_I32, MU_NCCL_SUM, comm, NULL);
    FAIL("the buffer was accepted");
}

/* ---- muster on it ---- */

/* Each rank's receives come first, as in an exchange among experts. */
static void exchange_with_all(muster_group *group, int rank) {
    muster_transfer transfers[2 * (GPUS - 1)];
    int peers = job_size() - 1;
    for (int i = 0; i < peers; i++) {
        int peer = (rank + 1 + i) % job_size();
        void *in = gpu_filled(LARGE, rank * GPUS + peer);
        transfers[i] = (muster_transfer){MUSTER_RECV, gpu_alloc(LARGE), LARGE, MUSTER_U8, peer, 0};
        transfers[peers + i] = (muster_transfer){MUSTER_SEND, in, LARGE, MUSTER_U8, peer, 0};
    }
    CHECK_OK(muster_batch(group, transfers, 2 * peers, NULL));
    CHECK_OK(muster_group_flush(group));
    for (int i = 0; i < peers; i++)
        CHECK(gpu_holds(transfers[i].data, LARGE, transfers[i].peer * GPUS + rank));
}

/* The ranks that differ from this one only in `bit`. */
static muster_group *split_along(muster_group *world, int rank, int bit) {
    muster_group *child = NULL;
    CHECK_OK(muster_group_split(world, rank & ~bit, rank, &child));
    return child;
}

enum { TP = 1, DP = 2, PP = 4 };

/* Sums along TP, goes down the pipeline and is summed again, comes back, and is summed along DP. */
static void train_a_step(muster_group *tp, muster_group *dp, muster_group *pp, int rank) {
    int32_t *value = gpu_number(1 << rank);
    if (rank & PP)
        CHECK_OK(muster_recv(pp, value, 1, MUSTER_I32, 0, NULL));
    CHECK_OK(muster_all_reduce(tp, value, value, 1, MUSTER_I32, MUSTER_SUM, NULL));
    CHECK_OK(muster_send(pp, value, 1, MUSTER_I32, !(rank & PP), NULL));
    if (!(rank & PP))
        CHECK_OK(muster_recv(pp, value, 1, MUSTER_I32, 1, NULL));
    CHECK_OK(muster_all_reduce(dp, value, value, 1, MUSTER_I32, MUSTER_SUM, NULL));
    CHECK_OK(muster_flush_all(MUSTER_FOREVER));
    CHECK_EQ(gpu_read_number(value), 2 * (1 + 2 + 4 + 8));
}

/* The same groups and calls with raw NCCL, which are all that decides what it uses. */
static usage cost_raw_job(int rank) {
    static const int axes[] = {TP, DP, PP};
    mu_nccl_comm *comms[1 + MU_LENGTH(axes)] = {raw_open(rank)};
    mu_nccl_config config = mu_nccl_make_config(true, 0, 0);
    int32_t *number = gpu_number(0);
    NCCL(ncclAllReduce, number, number, 1, MU_NCCL_I32, MU_NCCL_SUM, comms[0], NULL);
    raw_exchange(comms[0], rank, GPUS);
    for (size_t i = 0; i < MU_LENGTH(axes); i++) {
        NCCL(ncclCommSplit, comms[0], rank & ~axes[i], rank, &comms[i + 1], &config);
        if (axes[i] == PP)
            raw_exchange(comms[i + 1], rank / PP, 2);
        else
            NCCL(ncclAllReduce, number, number, 1, MU_NCCL_I32, MU_NCCL_SUM, comms[i + 1], NULL);
    }
    usage used = read_usage(rank);
    for (size_t i = 0; i < MU_LENGTH(comms); i++)
        NCCL(ncclCommDestroy, comms[i]);
    check_nothing_is_used(rank);
    return used;
}

static usage cost_job(int rank, const char *lanes) {
    muster_group *world = job_open(MUSTER_OPTIONS(.device = "cuda", .gpu_lanes = lanes));
    muster_group *tp = split_along(world, rank, TP);
    muster_group *dp = split_along(world, rank, DP);
    muster_group *pp = split_along(world, rank, PP);
    gpu_check_sum(world);
    train_a_step(tp, dp, pp, rank);
    exchange_with_all(world, rank);
    train_a_step(tp, dp, pp, rank);
    usage used = read_usage(rank);
    muster_group *groups[] = {pp, dp, tp, world};
    for (size_t i = 0; i < MU_LENGTH(groups); i++)
        CHECK_OK(muster_group_close(groups[i]));
    check_nothing_is_used(rank);
    return used;
}

static void check_job(int rank, const char *lanes, double most_memory, int most_slots) {
    usage raw = cost_raw_job(rank);
    usage used = cost_job(rank, lanes);
    if (rank == 0 && test_knob("TEST_VERBOSE", 0))
        fprintf(stderr,
                "%s: %d MiB and %d multicast slots, where raw NCCL takes %d and %d; %d blocks\n",
                lanes, (int)(used.device_bytes / MIB), (int)used.multicast_slots,
                (int)(raw.device_bytes / MIB), (int)raw.multicast_slots, controls->most_blocks);
    CHECK(used.device_bytes <= most_memory * raw.device_bytes);
    CHECK(used.multicast_slots <= most_slots && controls->node->multicast_refusals == 0);
    CHECK(controls->most_blocks <= STAND_IN_SMS);
    CHECK_EQ(used.shm_bytes, 0);
}

NODE_TEST(a_job_with_tp_dp_pp_and_all_pairs_on_group_lanes, GPUS) {
    check_job(rank, "group", 1.1, 28);
}

NODE_TEST(a_job_with_tp_dp_pp_and_all_pairs_on_pair_lanes, GPUS) {
    check_job(rank, "pair", 1, STAND_IN_MULTICAST_SLOTS);
}

/* A pod's /dev/shm holds what one communicator takes, and not two. */
NODE_TEST(group_lanes_fit_a_pod_with_the_default_dev_shm, 2) {
    setenv("NCCL_HOSTID", rank ? "far" : "near", 1);
    setenv("STAND_IN_SHM_MIB", "128", 1); /* the two pods count as one node here */
    muster_group *group = job_open(MUSTER_OPTIONS(.device = "cuda", .gpu_lanes = "group"));
    gpu_check_sum(group);
    exchange_with_all(group, rank);
    CHECK_EQ(read_usage(rank).shm_bytes / MIB, 65);
    CHECK_OK(muster_group_close(group));
}
