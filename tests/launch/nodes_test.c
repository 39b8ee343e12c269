/* Jobs with several launchers, and launchers that are only their variables. */
#include "command.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

static command start_node(int node, int nodes, const char *rest) {
    char script[512];
    if (!getenv("port"))
        command_reserve_port();
    snprintf(script, sizeof script,
             "exec $muster run --nnodes %d --node-rank %d --rendezvous 127.0.0.1:$port %s", nodes,
             node, rest);
    return command_start(script);
}

static const char *finish(command running, int status) {
    int actual = command_finish(&running);
    if (actual != status)
        FAIL("status %d, not %d: %s", actual, status, running.output);
    return running.output;
}

TEST(machines_may_have_different_numbers_of_ranks_and_start_in_any_order) {
    command last = start_node(2, 3, "-n 1 $rank");
    command middle = start_node(1, 3, "-n 3 sh -c 'echo local $LOCAL_RANK is $RANK; $rank'");
    command first = start_node(0, 3, "-n 2 $rank");
    CHECK_TEXT(finish(first, 0), "rank 1 of 6: sum 21");
    CHECK_TEXT(finish(middle, 0), "local 0 is 2", "rank 4 of 6: sum 21");
    CHECK_TEXT(finish(last, 0), "rank 5 of 6: sum 21");
}

TEST(a_failure_on_one_machine_stops_the_others) {
    command first = start_node(0, 2, "-n 1 sleep 600");
    command second = start_node(1, 2, "-n 1 sh -c 'exit 9'");
    CHECK_TEXT(finish(second, 9), "rank 1 (pid ");
    CHECK_TEXT(finish(first, 9), "on node 1, rank 1 (pid ");
}

TEST(a_killed_launcher_stops_the_other_machines) {
    for (int victim = 0; victim < 2; victim++) {
        command nodes[] = {start_node(0, 2, "-n 1 sh -c 'echo ready; sleep 600'"),
                           start_node(1, 2, "-n 1 sh -c 'echo ready; sleep 600'")};
        command_await(&nodes[0], "ready", 1);
        command_await(&nodes[1], "ready", 1);
        kill(nodes[victim].pid, SIGKILL);
        CHECK_TEXT(finish(nodes[!victim], 128 + SIGKILL), "stopped by signal 9");
        finish(nodes[victim], 128 + SIGKILL);
    }
}

TEST(machine_0_keeps_the_store_for_the_others) {
    command first = start_node(0, 2, "-n 1 true");
    command second =
        start_node(1, 2, "-n 2 sh -c 'sleep 0.3; RANK=$LOCAL_RANK WORLD_SIZE=2 $rank'");
    CHECK_TEXT(finish(second, 0), "rank 1 of 2: sum 3");
    finish(first, 0);
}

TEST(a_machine_replaces_its_only_rank) {
    command first = start_node(0, 2, "-n 1 --restarts 1 $rank heal");
    command second = start_node(1, 2, "-n 2 --restarts 1 $rank heal");
    CHECK_TEXT(finish(first, 0), "rank 2 of 3: sum 6", "the replacement has finished");
    CHECK_TEXT(finish(second, 0), "rank 0 of 3: sum 6");
}

TEST(launchers_that_disagree_all_say_so) {
    command first = start_node(0, 2, "-n 1 true");
    CHECK_TEXT(finish(start_node(1, 3, "-n 1 true"), 1), "node 0 has --nnodes 2, node 1 has");
    CHECK_TEXT(finish(first, 1), "node 0 has --nnodes 2, node 1 has");
    command all[] = {start_node(0, 3, "-n 1 true"), start_node(1, 3, "-n 1 true"),
                     start_node(1, 3, "-n 1 true")};
    for (int i = 0; i < 3; i++)
        CHECK_TEXT(finish(all[i], 1), "--node-rank 1 is taken twice");
}

TEST(a_launcher_lists_the_machines_that_never_came_and_can_be_interrupted) {
    command interrupted = start_node(1, 2, "-n 1 true");
    test_sleep_ms(50);
    kill(interrupted.pid, SIGINT);
    finish(interrupted, 128 + SIGINT);
    setenv("MUSTER_TIMEOUT_MS", "200", 1);
    CHECK_TEXT(finish(start_node(0, 3, "-n 1 true"), 1), "timed out waiting for node 1, 2");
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
