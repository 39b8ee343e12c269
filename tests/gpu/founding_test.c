/* The founding bug: NCCL reports success before the kernel is on the stream. */
#include "harness.h"

#include <stdio.h>
#include <stdlib.h>

enum { BYTES = 256, RANKS = 4, PAIRS = RANKS * (RANKS - 1) };

/* ---- The control: NCCL alone, used as its documentation says ---- */

static mu_nccl nccl;

static void poll_if_asked(mu_nccl_comm *comm, int result) {
    for (; result == MU_NCCL_IN_PROGRESS; test_sleep_ms(1))
        CHECK_EQ(nccl.ncclCommGetAsyncError(comm, &result), MU_NCCL_SUCCESS);
    CHECK_EQ(result, MU_NCCL_SUCCESS);
}

static mu_nccl_comm *connect_raw(int rank) {
    mu_nccl_id *id = job_shared();
    mu_nccl_comm *comm = NULL;
    mu_nccl_config config = mu_nccl_make_config(false, 0, 0);
    if (rank == 0)
        CHECK_EQ(nccl.ncclGetUniqueId(id), MU_NCCL_SUCCESS);
    job_sync();
    int result = nccl.ncclCommInitRankConfig(&comm, 2, *id, rank, &config);
    poll_if_asked(comm, result);
    return comm;
}

static void load_nccl(void) {
    mu_settings settings;
    CHECK_OK(mu_settings_read(&settings));
    CHECK_OK(mu_nccl_load(&nccl, &settings));
}

static void receive_raw(int rank) {
    load_nccl();
    mu_nccl_comm *comm = connect_raw(rank);
    mu_stream *stream = gpu_stream();
    void *data = gpu_filled(BYTES, rank);
    if (rank == 1) {
        mu_event *event = NULL;
        CU(cuEventCreate, &event, MU_CUDA_EVENT_DISABLE_TIMING);
        poll_if_asked(comm, nccl.ncclRecv(data, BYTES, MU_NCCL_U8, 0, comm, stream));
        CU(cuEventRecord, event, stream);
        CU(cuEventSynchronize, event);
        CU(cuEventDestroy_v2, event);
        /* Every call has succeeded, and the sender has not even begun. */
        CHECK(gpu_holds(data, BYTES, 1));
        printf("raw NCCL %d: the receive is over, and its buffer is stale\n", nccl.version);
    }
    job_sync();
    if (rank == 0)
        poll_if_asked(comm, nccl.ncclSend(data, BYTES, MU_NCCL_U8, 1, comm, stream));
    poll_if_asked(comm, MU_NCCL_IN_PROGRESS);
    CU(cuStreamSynchronize, stream);
    CHECK(gpu_holds(data, BYTES, 0));
    job_sync();
    nccl.ncclCommAbort(comm);
}

static void tell_version(int rank) {
    (void)rank;
    load_nccl();
    *(int *)job_shared() = nccl.version;
}

TEST(raw_nccl_reads_stale_data) {
    if (!gpu_is_real())
        gpu_set_flavour("22203", "auto");
    gpu_run(1, tell_version);
    if (*(int *)job_shared() >= MU_NCCL_VERSION(2, 24, 0))
        test_skip("this NCCL no longer has the bug; it takes 2.23 or older");
    gpu_run(2, receive_raw);
}

/* ---- muster ---- */

static void receive_and_read(muster_group *group, void *buffer, int peer, uint64_t seed,
                             uint64_t way) {
    muster_work *work = NULL;
    muster_call *call = way % 3 == 0 ? NULL : MUSTER_CALL(.work = &work);
    CHECK_OK(muster_recv(group, buffer, BYTES, MUSTER_U8, peer, call));
    if (way % 3 == 1)
        CHECK_OK(muster_work_wait(work, MUSTER_FOREVER));
    if (way % 3 == 2)
        CHECK_OK(muster_work_wait_stream(work, NULL));
    if (!gpu_holds(buffer, BYTES, seed))
        FAIL("stale data from rank %d", peer);
    muster_work_release(work);
}

/* Every rank sends to every other, then takes what came one lone receive at a time. */
static void exchange(muster_group *group, char *buffers, uint64_t round) {
    int rank = muster_group_rank(group);
    gpu_fill(buffers + rank * BYTES, BYTES, round * RANKS + rank);
    for (int step = 1; step < RANKS; step++) {
        muster_work *work = NULL;
        CHECK_OK(muster_send(group, buffers + rank * BYTES, BYTES, MUSTER_U8, (rank + step) % RANKS,
                             MUSTER_CALL(.work = &work)));
        muster_work_release(work);
    }
    /* Ranks that share a GPU take turns on it, and a kernel that waits wastes a whole turn. */
    if (gpu_is_real() && round % 32 != 0)
        job_sync();
    for (int step = 1; step < RANKS; step++) {
        int peer = (rank + step) % RANKS;
        receive_and_read(group, buffers + peer * BYTES, peer, round * RANKS + peer, round + step);
    }
    CHECK_OK(muster_group_flush(group));
}

static void transfer_many(int rank) {
    int64_t transfers = test_knob("TEST_TRANSFERS", 240);
    int64_t groups = (test_knob("TEST_FIRST_CONTACTS", 24) + PAIRS - 1) / PAIRS;
    int64_t rounds = (transfers + groups * PAIRS - 1) / (groups * PAIRS);
    char *buffers = gpu_filled(RANKS * BYTES, UINT64_MAX);
    muster_group *parent = job_open(MUSTER_OPTIONS(.name = "keeps the store"));
    for (int64_t i = 0; i < groups; i++) {
        char name[32];
        snprintf(name, sizeof name, "group %d", (int)i);
        muster_group *group = job_open(MUSTER_OPTIONS(.name = name, .device = "cuda"));
        for (int64_t round = 0; round < rounds; round++)
            exchange(group, buffers, i * rounds + round);
        CHECK_OK(muster_group_close(group));
    }
    CHECK_OK(muster_group_close(parent));
    if (rank == 0 && gpu_is_real())
        printf("%d transfers with %d first contacts: none stale\n", (int)(groups * rounds * PAIRS),
               (int)groups * PAIRS);
}

TEST(muster_reads_no_stale_data) {
    test_allow_seconds(900);
    gpu_run_each_flavour(RANKS, transfer_many);
}

/* Long delays, so that a missing poll cannot get by on luck. */
TEST(muster_reads_no_stale_data_when_launches_are_late) {
    if (gpu_is_real())
        test_skip("only the stand-in's delays can be set");
    gpu_set_flavour("22809", "nonblocking");
    setenv("STAND_IN_DELAY_US", "5000", 1);
    gpu_run(RANKS, transfer_many);
}
