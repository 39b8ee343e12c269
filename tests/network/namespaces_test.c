/* Groups on machines that share nothing but a network. */
#include "base/clock.h"
#include "base/compiler.h"
#include "collectives/sums.h"
#include "model/model.h"
#include "network/machines.h"
#include "network/namespaces.h"

#include <stdio.h>
#include <string.h>

static const char placement[] = "aabcc";
static const char *master;
static const char *ucx_devices;
static void (*prepare)(char machine);
static void (*rank_body)(muster_group *group, int rank);

static void be_rank(int rank) {
    namespaces_enter(placement[rank]);
    setenv("MASTER_ADDR", master, 1);
    rank_body(job_open(NULL), rank);
}

static void run(const char *address, void (*body)(muster_group *group, int rank)) {
    machines_need_ucx();
    namespaces_create('c');
    for (char machine = 'a'; prepare && machine <= 'c'; machine++)
        prepare(machine);
    unsetenv("UCX_NET_DEVICES");
    if (ucx_devices)
        setenv("UCX_NET_DEVICES", ucx_devices, 1);
    master = address;
    rank_body = body;
    job_run((int)strlen(placement), be_rank);
}

static void follow_model(muster_group *group, int rank) {
    for (int peer = 0; peer < job_size(); peer++) {
        if (peer != rank)
            CHECK_TEXT(muster_group_transport(group, peer),
                       placement[peer] == placement[rank] ? "shm" : "ucx");
    }
    model_run_on(group, &(model_target){.any_order = true}, 60);
    CHECK_OK(muster_group_close(group));
}

TEST(sequence_over_ipv4) {
    run(NAMESPACES_FIRST_V4, follow_model);
}

TEST(sequence_over_ipv6) {
    run(NAMESPACES_FIRST_V6, follow_model);
}

static const char *data_interface = "eth1";

static void check_data_takes_the_interface(muster_group *group, int rank) {
    (void)rank;
    check_sum(group, MU_MIB);
    CHECK_OK(muster_group_close(group));
    CHECK(namespaces_bytes_sent(data_interface) > 2 * MU_MIB);
    CHECK(namespaces_bytes_sent("eth0") < MU_MIB / 4);
}

TEST(muster_interface_steers_the_data) {
    setenv("MUSTER_INTERFACE", "eth1", 1);
    run(NAMESPACES_FIRST_V4, check_data_takes_the_interface);
}

TEST(the_interface_may_have_only_ipv6) {
    setenv("MUSTER_INTERFACE", data_interface = "eth2", 1);
    run(NAMESPACES_FIRST_V4, check_data_takes_the_interface);
}

/* As in pods of an IPv6 cluster. */
TEST(an_ipv6_job_passes_over_the_interfaces_ipv4_address) {
    prepare = namespaces_add_useless_ipv4;
    setenv("MUSTER_INTERFACE", data_interface = "eth2", 1);
    run(NAMESPACES_FIRST_V6, check_data_takes_the_interface);
}

/* From 1.16 on, UCX passes over bridges unless it is told otherwise. */
TEST(the_interface_may_be_a_bridge) {
    prepare = namespaces_bridge;
    setenv("MUSTER_INTERFACE", "br0", 1);
    run(NAMESPACES_FIRST_V4, check_data_takes_the_interface);
}

enum { LIVENESS_MS = 2000, MAJORITY = 3 };

/* Only liveness can end the call, since its deadline lies beyond the test's. */
static void sum_until_cut(muster_group *group, int rank) {
    enum { COUNT = 1 << 20 };
    _Atomic int64_t *cut_ns = job_shared();
    float *data = test_alloc(COUNT * sizeof *data);
    muster_status status = MUSTER_OK;
    for (int round = 0; status == MUSTER_OK; round++) {
        if (rank == 2 && round == 3) {
            namespaces_cut('c');
            *cut_ns = mu_now();
        }
        status = muster_all_reduce(group, data, data, COUNT, MUSTER_F32, MUSTER_SUM, NULL);
    }
    CHECK_ERROR(status, MUSTER_ERR_PEER_LOST, "is frozen or cut off");
    if (rank == 2)
        printf("the error came %.2f s after the cut, with a liveness limit of %.2f s\n",
               (double)(mu_now() - *cut_ns) / MU_SECOND, LIVENESS_MS / 1000.0);
    free(data);
}

static void survive_partition(muster_group *group, int rank) {
    muster_group *survivors = NULL;
    sum_until_cut(group, rank);
    muster_status status = muster_group_shrink(group, MAJORITY, &survivors);
    if (placement[rank] == 'c') {
        CHECK_STATUS(status, MUSTER_ERR_PEER_LOST);
    } else {
        CHECK_OK(status);
        CHECK_EQ(muster_group_size(survivors), MAJORITY);
        check_sum(survivors, 100000);
        CHECK_OK(muster_group_close(survivors));
    }
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_PEER_LOST);
}

TEST(after_a_cut_only_the_majority_goes_on) {
    setenv("MUSTER_LIVENESS_MS", "2000", 1);
    run(NAMESPACES_FIRST_V4, survive_partition);
}

/* TCP would try again about 7 s into the outage, and then not until after the limit of 12 s. */
static void sit_out_an_outage(muster_group *group, int rank) {
    job_sync();
    if (rank == 0) {
        namespaces_cut('b');
        test_sleep_ms(8500);
        namespaces_heal('b');
        test_sleep_ms(4500);
    }
    job_sync();
    check_sum(group, 1);
    CHECK_OK(muster_group_close(group));
}

TEST(an_outage_shorter_than_the_liveness_limit_loses_nobody) {
    setenv("MUSTER_LIVENESS_MS", "12000", 1);
    run(NAMESPACES_FIRST_V4, sit_out_an_outage);
}

/* The control links are on eth1 and stay whole, and UCX's first connection gets no answer. */
static void send_into_the_void(muster_group *group, int rank) {
    const muster_call *briefly = MUSTER_CALL(.timeout_ms = 1000);
    float value = 0;
    if (rank == 0)
        namespaces_cut('c');
    job_sync();
    muster_status status =
        muster_all_reduce(group, &value, &value, 1, MUSTER_F32, MUSTER_SUM, briefly);
    CHECK(status == MUSTER_ERR_TIMEOUT || status == MUSTER_ERR_PEER_LOST);
    CHECK_STATUS(muster_group_close(group), status);
}

TEST(a_cut_of_the_data_path_alone_ends_at_the_deadline) {
    setenv("MUSTER_INTERFACE", "eth1", 1);
    ucx_devices = "eth0";
    run(NAMESPACES_FIRST_V4, send_into_the_void);
}
