/* `muster check` from the outside. */
#include "command.h"

#define CHECK_SMALL "muster check --size 128K"

TEST(a_machine_without_a_gpu_passes) {
    CHECK_TEXT(run_command(0, "STAND_IN_DEVICES=0 " CHECK_SMALL " -n 3"), "cuda       absent",
               "3 ranks", "shm from rank 0 to ranks 1-2", "send to rank 2 over shm",
               "at 128 KiB, data verified", "gpu        not tested", "no problem found");
}

TEST(gpus_are_tested_under_a_launcher) {
    CHECK_TEXT(run_command(0, "muster run -n 2 -- " CHECK_SMALL), "2.28.9",
               "gpu        send to rank 1", "gpu        all_reduce", "no problem found");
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

TEST(machines_without_ucx_need_gpus) {
    CHECK_TEXT(run_command(0, ON_TWO_MACHINES("export MUSTER_UCX_LIBRARY=/absent")),
               "only GPU buffers can cross", "gpu        all_reduce");
    CHECK_TEXT(
        run_command(1, "STAND_IN_DEVICES=0 " ON_TWO_MACHINES("export MUSTER_UCX_LIBRARY=/absent")),
        "none from rank 0 to ranks 2-3", "cure       install UCX");
}

TEST(the_machine_that_lacks_ucx_is_named) {
    require_ucx();
    CHECK_TEXT(run_command(1, "STAND_IN_DEVICES=0 " ON_TWO_MACHINES(
                                  "[ $RANK -lt 2 ] || export MUSTER_UCX_LIBRARY=/absent")),
               "PROBLEM    on rank 2", "install UCX");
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
