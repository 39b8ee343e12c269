/* Ranks that the job has put out, and that do not end. Each job spends seconds waiting, so a test
 * runs several at once. */
#include "base/socket.h"
#include "command.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KILLED_AS_FROZEN "killing rank 2 (pid ", "which the job has put out and which is frozen"

TEST(a_frozen_rank_is_killed_and_replaced) {
    setenv("MUSTER_LIVENESS_MS", "2000", 1);
    command shrunk = command_start("$muster run -n 3 --keep-going $unresponsive freezes shrink");
    command left = command_start("$muster run -n 3 --keep-going $unresponsive freezes leave");
    command grown = command_start("$muster run -n 3 --restarts 1 $unresponsive freezes grow");
    command hidden = command_start("$muster run -n 3 --keep-going $unresponsive hides shrink");
    command wrapped = command_start(
        "$muster run -n 3 --keep-going sh -c 'setsid -w $unresponsive freezes shrink; exit $?'");
    command strict = command_start("$muster run -n 3 --grace 0 $unresponsive freezes shrink");
    command survivors = command_start_node(0, 2, "-n 2 --restarts 1 $unresponsive freezes grow");
    command remote = command_start_node(1, 2, "-n 1 --restarts 1 $unresponsive freezes grow");
    command_reserve_port();
    command host = command_start_node(1, 2, "-n 1 --keep-going $unresponsive freezes leave");
    command leavers = command_start_node(0, 2, "-n 2 --keep-going $unresponsive freezes leave");

    CHECK_TEXT(command_expect(shrunk, 0), KILLED_AS_FROZEN, "finished in a group of 2");
    CHECK_TEXT(command_expect(left, 0), KILLED_AS_FROZEN);
    CHECK_TEXT(command_expect(grown, 0), KILLED_AS_FROZEN, "finished in a group of 3");
    CHECK_TEXT(command_expect(hidden, 0), KILLED_AS_FROZEN, "finished in a group of 2");
    CHECK_TEXT(command_expect(wrapped, 0), KILLED_AS_FROZEN, "finished in a group of 2");
    CHECK_TEXT(command_expect(strict, 128 + SIGKILL), KILLED_AS_FROZEN, "finished in a group of 2");
    CHECK_TEXT(command_expect(remote, 0), KILLED_AS_FROZEN, "finished in a group of 3");
    CHECK_TEXT(command_expect(survivors, 0), "finished in a group of 3");
    CHECK_TEXT(command_expect(host, 0), KILLED_AS_FROZEN);
    command_expect(leavers, 0);
}

TEST(a_rank_that_a_shrink_left_out_is_killed_unless_it_works_on_in_another_group) {
    command hung =
        command_start("$muster run -n 3 --restarts 1 --grace 0 $unresponsive hangs grow");
    command stray = command_start("$muster run -n 3 --keep-going --grace 0 $unresponsive strays -");
    CHECK_TEXT(command_expect(hung, 0), "killing rank 2 (pid ", "which does not end",
               "finished in a group of 3");
    CHECK_EQ(command_finish(&stray), 0);
    CHECK_EQ(command_count(&stray, "finished in a group of 2"), 2);
    CHECK_EQ(command_count(&stray, "finished in a group of 3"), 3);
}

TEST(a_stopped_rank_that_the_job_has_not_put_out_is_left_alone) {
    command running = command_start("MUSTER_LIVENESS_MS=600000 $muster run -n 3 --keep-going "
                                    "--grace 0 $unresponsive freezes shrink");
    command_await(&running, "freezes\n", 1);
    command_await_stop(command_number_after(&running, "process "));
    test_sleep_ms(500);
    kill(command_number_after(&running, "process "), SIGCONT);
    CHECK_EQ(command_finish(&running), 0);
    CHECK_EQ(command_count(&running, "finished in a group of 3"), 3);
}

/* The test reports a healthy rank, as a peer that is cut off might. */
TEST(an_accused_rank_is_left_alone_while_it_runs_and_while_the_job_is_suspended) {
    command running = command_start("exec $muster run -n 1 --keep-going --grace 0 sh -c 'echo $$ "
                                    "$MUSTER_LAUNCHER_SOCKET ready; "
                                    "exec sleep 600'");
    char name[64];
    char report[320];
    command_await(&running, " ready\n", 1);
    pid_t rank = command_number_after(&running, "");
    CHECK_EQ(sscanf(running.output, "%*s %63s", name), 1);
    int length = snprintf(report, sizeof report, "%d ", rank);
    CHECK(!gethostname(report + length, sizeof report - length));
    kill(running.pid, SIGTSTP);
    command_await_stop(rank);
    command_await_stop(running.pid);
    int fd = mu_unix_connect(name);
    CHECK(fd >= 0 && write(fd, report, strlen(report)) > 0);
    test_sleep_ms(500);
    kill(running.pid, SIGCONT);
    test_sleep_ms(500);
    kill(running.pid, SIGTERM);
    CHECK(!strstr(command_expect(running, 128 + SIGTERM), "killing"));
}
