/* `muster check` from the outside. */
#include "command.h"

#include "network/namespaces.h"
#include "trace/json.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK_SMALL "muster check --size 128K"

TEST(a_machine_without_a_gpu_passes) {
    CHECK_TEXT(run_command(0, "STAND_IN_DEVICES=0 " CHECK_SMALL " -n 3"), "cuda       absent",
               "3 ranks", "shm from rank 0 to ranks 1-2", "send to rank 2 over shm",
               "at 128 KiB, data verified", "6 links over shm within a machine",
               "to and from 2 peers", "12 groups at once", "an abort reached rank 0",
               "gpu        not tested", "no problem found");
}

TEST(gpus_are_tested_under_a_launcher) {
    CHECK_TEXT(run_command(0, "muster run -n 2 -- " CHECK_SMALL), "2.28.9",
               "gpu        send to rank 1", "gpu        all_reduce", "gpu        2 links over nccl",
               "gpu        128 KiB to and from 1 peer", "gpu        12 groups",
               "gpu        a graph", "gpu        an abort", "no problem found");
}

TEST(too_few_gpus_are_no_fault) {
    CHECK_TEXT(run_command(0, "STAND_IN_DEVICES=2 " CHECK_SMALL " -n 3"), "--share-gpu");
}

TEST(a_lone_gpu_is_shared) {
    CHECK_TEXT(run_command(0, "STAND_IN_DEVICES=1 " CHECK_SMALL " -n 2"), "gpu        all_reduce",
               "no problem found");
}

TEST(a_gpu_that_was_asked_for_must_be_there) {
    CHECK_TEXT(run_command(1, "STAND_IN_DEVICES=0 " CHECK_SMALL " --device cuda"),
               "PROBLEM    on rank 0: there is no usable GPU", "nvidia-smi", "FAILED");
}

TEST(one_ranks_missing_nccl_is_named_with_its_cure) {
    const char *report =
        run_command(1, "muster run -n 2 -- sh -c '[ $RANK = 0 ] || "
                       "export MUSTER_NCCL_LIBRARY=/absent; exec " CHECK_SMALL "'");
    CHECK_TEXT(report, "on rank 1: there is a GPU but no usable NCCL", "MUSTER_NCCL_LIBRARY");
    CHECK_EQ(count_pieces(report, "PROBLEM"), 1);
}

#define ON_TWO_MACHINES(setup)                                                                    \
    "muster run -n 4 -- sh -c 'export MUSTER_HOST_ID=$((RANK / 2)); " setup "; exec " CHECK_SMALL \
    "'"

static void require_ucx(void) {
    char text[256];
    if (muster_probe("ucx", text, sizeof text) != MUSTER_OK)
        test_skip("UCX is not installed");
}

TEST(each_transport_is_listed_and_timed) {
    require_ucx();
    CHECK_TEXT(run_command(0, ON_TWO_MACHINES("export STAND_IN_DEVICES=0")),
               "ucx from rank 0 to ranks 2-3", "to rank 1 over shm", "to rank 3 over ucx");
}

TEST(the_machine_that_lacks_ucx_is_named) {
    require_ucx();
    const char *report =
        run_command(0, "STAND_IN_DEVICES=0 " ON_TWO_MACHINES(
                           "[ $RANK -lt 2 ] || export MUSTER_UCX_LIBRARY=/absent"));
    CHECK_TEXT(report, "WARNING    on rank 2: without UCX", "cure       install UCX",
               "tcp from rank 0 to ranks 2-3", "8 links over tcp between machines",
               "no problem found, but");
    CHECK_EQ(count_pieces(report, ": without UCX"), 1);
}

/* Shows stderr only if the command ends with another status. */
static json run_for_json(int status, const char *line) {
    char script[1024];
    setenv("FOLDER", test_folder(), 1);
    snprintf(script, sizeof script,
             "%s 2>\"$FOLDER/stderr\"; s=$?; [ $s = %d ] || cat \"$FOLDER/stderr\"; exit $s", line,
             status);
    const char *text = run_command(status, script);
    json report;
    const char *fault = json_check(text, strlen(text), &report);
    if (fault)
        FAIL("%s in:\n%s", fault, text);
    return report;
}

static int64_t integer_of(json object, const char *key) {
    int64_t value = 0;
    CHECK(json_to_integer(json_member(object, key), 0, INT32_MAX, &value));
    return value;
}

static bool has(json object, const char *key, const char *wanted) {
    char text[2048];
    json value = json_member(object, key);
    if (json_is_string(value))
        return json_to_text(value, text, sizeof text) && strstr(text, wanted);
    return value.start && !strncmp(value.start, wanted, strlen(wanted));
}

/* The rank that reported it, or -1. */
static int find_finding(json report, const char *level, const char *text) {
    json findings = json_member(report, "findings");
    for (json item = {0}; (item = json_next(findings, item)).start;) {
        if (has(item, "level", level) && has(item, "text", text))
            return (int)integer_of(item, "rank");
    }
    return -1;
}

#ifdef __SANITIZE_THREAD__
enum { GPUS = 3 }; /* a whole node would take it many seconds */
#else
enum { GPUS = 8 };
#endif

/* The other links take microseconds, and all that matters is that most of them beat its 100 ms.
 * With this NCCL, the check would fail if it used up the node's multicast slots itself. */
TEST(a_node_of_gpus_passes_and_its_slow_link_is_named) {
    setenv("GPUS", (char[]){'0' + GPUS, '\0'}, 1);
    json report = run_for_json(0, "STAND_IN_NODE=\"$FOLDER/node\" STAND_IN_NCCL_VERSION=22902 "
                                  "STAND_IN_SLOW_FROM=2 STAND_IN_SLOW_TO=1 muster check -n $GPUS "
                                  "--size 4K --json");
    json links = json_member(report, "links");
    int count = 0;
    for (json link = {0}; (link = json_next(links, link)).start; count++) {
        if (has(link, "memory", "gpu") && integer_of(link, "from") == 2 &&
            integer_of(link, "to") == 1)
            CHECK(has(link, "slow", "true"));
    }
    CHECK_EQ(count, 2 * GPUS * (GPUS - 1));
    CHECK_EQ(find_finding(report, "warning", "slow gpu link from rank 2 (host"), 0);
    CHECK(has(report, "passed", "true"));
}

TEST(unsafe_and_differing_settings_reach_the_json_as_text) {
    json report = run_for_json(
        0,
        "NCCL_LAUNCH_ORDER_IMPLICIT=1 NCCL_P2P_DISABLE=0 ODD='a\"b\\c\n' muster run -n 2 -- sh -c "
        "'[ $RANK = 0 ] || export NCCL_ALGO=\"$ODD\"; exec " CHECK_SMALL " --json'");
    CHECK_EQ(find_finding(report, "warning", "NCCL_LAUNCH_ORDER_IMPLICIT=1 forbids"), 0);
    CHECK_EQ(find_finding(report, "warning", "NCCL_ALGO is a\"b\\c\n, but on rank 0"), 1);
    CHECK_EQ(find_finding(report, "warning", "NCCL_P2P_DISABLE"), -1);
}

TEST(a_failure_is_json_too) {
    json report = run_for_json(1, "MUSTER_HOST_TRANSPORT=pigeon muster check --json");
    CHECK(has(report, "passed", "false"));
    CHECK_EQ(find_finding(report, "problem", "pigeon"), 0);
}

#define IN_TWO_PODS \
    "MUSTER_UCX_LIBRARY=/absent MUSTER_HOST_TRANSPORT=ucx muster check -n 2 --size 4K"

TEST(a_pod_without_its_rdma_devices_or_enough_dev_shm_is_told) {
    namespaces_pretend_rdma();
    CHECK_TEXT(run_command(0, "mount -t tmpfs -o size=64m none /dev/shm; " IN_TWO_PODS),
               "no RDMA port can be used", "mlx5_1 without access to /dev/infiniband/uverbs1",
               "/dev/shm has 64 MiB free", "--shm-size");
    namespaces_grant_rdma(0);
    namespaces_grant_rdma(1);
    const char *report = run_command(0, "ulimit -l 64; " IN_TWO_PODS " --device cpu");
    CHECK_TEXT(report, "rdma       mlx5_0:1 down, mlx5_1:1 400 Gb/sec up", "only 64 KiB may be");
    CHECK_EQ(count_pieces(report, "no RDMA port can"), 0);
}

/* Two ranks' communicators for the group fit, and those of the many groups do not. */
TEST(a_failure_of_nccl_in_a_later_step_fails_every_rank) {
    CHECK_TEXT(run_command(1, "STAND_IN_SHM_MIB=200 muster run -n 2 -- sh -c "
                              "'NCCL_HOSTID=$RANK exec " CHECK_SMALL "'"),
               "PROBLEM    on rank 0", "PROBLEM    on rank 1", "in group", "FAILED");
}

TEST(a_rank_that_never_comes_is_named) {
    CHECK_TEXT(run_command(1, "muster run -n 2 -- sh -c '[ $RANK = 1 ] || "
                              "exec muster check --timeout-ms 1500'"),
               "PROBLEM", "rank 1", "cure", "FAILED");
}

TEST(a_bad_setting_is_named) {
    CHECK_TEXT(run_command(1, "MUSTER_HOST_TRANSPORT=pigeon muster check"), "PROBLEM", "pigeon",
               "correct the setting");
}

TEST(bad_arguments_are_named) {
    CHECK_TEXT(run_command(2, "muster check -n"), "a value must follow \"-n\"");
    CHECK_TEXT(run_command(2, "muster check -n0"), "-n takes a number");
    CHECK_TEXT(run_command(2, "muster check --timeout-ms=0"), "above 0");
    CHECK_TEXT(run_command(2, "muster check --deep"), "no option \"--deep\"");
    CHECK_TEXT(run_command(2, "muster check --device tpu"), "\"tpu\"");
    CHECK_TEXT(run_command(2, "muster check --size 8:64"), "one size");
    CHECK_TEXT(run_command(0, "muster check --help"), "usage:");
}
