/* Jobs with several launchers, and launchers that are only their variables. */
#include "command.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

TEST(machines_may_have_different_numbers_of_ranks_and_start_in_any_order) {
    command last = command_start_node(2, 3, "-n 1 $rank");
    command middle =
        command_start_node(1, 3, "-n 3 sh -c 'echo local $LOCAL_RANK is $RANK; $rank'");
    command first = command_start_node(0, 3, "-n 2 $rank");
    CHECK_TEXT(command_expect(first, 0), "rank 1 of 6: sum 21");
    CHECK_TEXT(command_expect(middle, 0), "local 0 is 2", "rank 4 of 6: sum 21");
    CHECK_TEXT(command_expect(last, 0), "rank 5 of 6: sum 21");
}

TEST(a_failure_on_one_machine_stops_the_others) {
    command first = command_start_node(0, 2, "-n 1 sleep 600");
    command second = command_start_node(1, 2, "-n 1 sh -c 'exit 9'");
    CHECK_TEXT(command_expect(second, 9), "rank 1 (pid ");
    CHECK_TEXT(command_expect(first, 9), "on node 1, rank 1 (pid ");
}

TEST(a_killed_launcher_stops_the_other_machines) {
    for (int victim = 0; victim < 2; victim++) {
        command nodes[] = {command_start_node(0, 2, "-n 1 sh -c 'echo ready; sleep 600'"),
                           command_start_node(1, 2, "-n 1 sh -c 'echo ready; sleep 600'")};
        command_await(&nodes[0], "ready", 1);
        command_await(&nodes[1], "ready", 1);
        kill(nodes[victim].pid, SIGKILL);
        CHECK_TEXT(command_expect(nodes[!victim], 128 + SIGKILL), "stopped by signal 9");
        command_expect(nodes[victim], 128 + SIGKILL);
    }
}

TEST(machine_0_keeps_the_store_for_the_others) {
    command first = command_start_node(0, 2, "-n 1 true");
    command second =
        command_start_node(1, 2, "-n 2 sh -c 'sleep 0.3; RANK=$LOCAL_RANK WORLD_SIZE=2 $rank'");
    CHECK_TEXT(command_expect(second, 0), "rank 1 of 2: sum 3");
    command_expect(first, 0);
}

TEST(no_machine_succeeds_when_another_fails) {
    static const char *const options[] = {"", "--keep-going"};
    char rest[2][128];
    for (int i = 0; i < 4; i++) {
        int failing = i % 2;
        snprintf(rest[!failing], sizeof rest[0], "-n 1 %s true", options[i / 2]);
        snprintf(rest[failing], sizeof rest[0], "-n 1 %s sh -c 'sleep 0.2; exit 7'",
                 options[i / 2]);
        command nodes[] = {command_start_node(0, 2, rest[0]), command_start_node(1, 2, rest[1])};
        CHECK_TEXT(command_expect(nodes[!failing], 7), "on node ", "exited with status 7");
        command_expect(nodes[failing], 7);
    }
}

TEST(a_machine_replaces_its_only_rank) {
    command first = command_start_node(0, 2, "-n 1 --restarts 1 $rank heal");
    command second = command_start_node(1, 2, "-n 2 --restarts 1 $rank heal");
    CHECK_TEXT(command_expect(first, 0), "rank 2 of 3: sum 6", "the replacement has finished");
    CHECK_TEXT(command_expect(second, 0), "rank 0 of 3: sum 6");
}

TEST(launchers_that_disagree_all_say_so) {
    command first = command_start_node(0, 2, "-n 1 true");
    CHECK_TEXT(command_expect(command_start_node(1, 3, "-n 1 true"), 1),
               "node 0 has --nnodes 2, node 1 has");
    CHECK_TEXT(command_expect(first, 1), "node 0 has --nnodes 2, node 1 has");
    command all[] = {command_start_node(0, 3, "-n 1 true"), command_start_node(1, 3, "-n 1 true"),
                     command_start_node(1, 3, "-n 1 true")};
    for (int i = 0; i < 3; i++)
        CHECK_TEXT(command_expect(all[i], 1), "--node-rank 1 is taken twice");
}

TEST(a_launcher_lists_the_machines_that_never_came_and_can_be_interrupted) {
    command interrupted = command_start_node(1, 2, "-n 1 true");
    test_sleep_ms(50);
    kill(interrupted.pid, SIGINT);
    command_expect(interrupted, 128 + SIGINT);
    setenv("MUSTER_TIMEOUT_MS", "200", 1);
    CHECK_TEXT(command_expect(command_start_node(0, 3, "-n 1 true"), 1),
               "timed out waiting for node 1, 2");
}

TEST(a_slurm_step_needs_no_address) {
    command_reserve_port();
    CHECK_TEXT(command_run("export SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_NTASKS=2 "
                           "SLURM_STEP_TASKS_PER_NODE=2; "
                           "SLURM_PROCID=1 $rank & SLURM_PROCID=0 $rank; wait; "
                           "export SLURM_STEP_TASKS_PER_NODE='1(x2)' MASTER_PORT=$port "
                           "SLURM_STEP_NODELIST='127.0.0.[1-2]'; "
                           "SLURM_PROCID=1 $rank | sed s/^/apart,/ & SLURM_PROCID=0 $rank; wait",
                           0),
               "rank 1 of 2: sum 3\n", "apart,rank 1 of 2: sum 3\n");
}
