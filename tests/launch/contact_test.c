/* Launchers of one job that lose each other. Each job spends seconds waiting, so a test runs
 * several at once. */
#include "command.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct job {
    command nodes[2];
    pid_t supervisors[2];
} job;

/* Each rank runs `then` once `file` exists. */
static job start_job(const char *file, const char *options, const char *then) {
    job started;
    char rest[256];
    command_reserve_port();
    snprintf(rest, sizeof rest,
             "-n 1 %s sh -c 'echo parent $PPID ready; until [ -e %s ]; do sleep 0.1; done; %s'",
             options, file, then);
    for (int node = 0; node < 2; node++)
        started.nodes[node] = command_start_node(node, 2, rest);
    for (int node = 0; node < 2; node++) {
        command_await(&started.nodes[node], "ready\n", 1);
        started.supervisors[node] = command_number_after(&started.nodes[node], "parent ");
    }
    return started;
}

TEST(launchers_outlast_a_pause_and_hear_of_a_failure_during_or_after_it) {
    setenv("MUSTER_LIVENESS_MS", "600000", 1);
    const char *fail = "[ $RANK = 1 ] && exit 7; sleep 600";
    const char *fail_at_once = "exit $((RANK * 7))";
    job jobs[] = {start_job("go", "", fail), start_job("go", "", fail),
                  start_job("paused", "", fail_at_once), start_job("paused", "", fail_at_once),
                  start_job("paused", "", "true")};
    for (int i = 0; i < 5; i++)
        kill(jobs[i].supervisors[i % 2], SIGSTOP);
    command_run("touch paused", 0);
    for (int i = 0; i < 5; i++)
        command_await(&jobs[i].nodes[!(i % 2)], "lost contact with the launcher of node", 1);
    for (int i = 0; i < 5; i++)
        kill(jobs[i].supervisors[i % 2], SIGCONT);
    for (int i = 0; i < 2; i++)
        command_await(&jobs[i].nodes[!(i % 2)], "regained contact", 1);
    command_run("touch go", 0);
    for (int i = 0; i < 4; i++) {
        CHECK_TEXT(command_expect(jobs[i].nodes[0], 7), "on node 1, rank 1 (pid ");
        command_expect(jobs[i].nodes[1], 7);
    }
    command_expect(jobs[4].nodes[0], 0);
    command_expect(jobs[4].nodes[1], 0);
}

TEST(a_launcher_that_stays_silent_is_a_failure_unless_the_job_keeps_going) {
    setenv("MUSTER_LIVENESS_MS", "2000", 1);
    const char *wait = "[ $RANK = 0 ] || sleep 600";
    job jobs[] = {start_job("go", "", "sleep 600"), start_job("go", "", wait),
                  start_job("go", "--keep-going", "true"), start_job("go", "--keep-going", "true")};
    for (int i = 0; i < 4; i++) {
        kill(jobs[i].supervisors[i % 2], SIGKILL);
        command_expect(jobs[i].nodes[i % 2], 128 + SIGKILL);
    }
    command_run("touch go", 0);
    CHECK_TEXT(command_expect(jobs[0].nodes[1], 1),
               "the launcher of node 0 is dead, frozen or cut");
    CHECK_TEXT(command_expect(jobs[1].nodes[0], 1),
               "the launcher of node 1 is dead, frozen or cut");
    CHECK_TEXT(command_expect(jobs[2].nodes[1], 0), "going on without the launcher of node 0");
    CHECK_TEXT(command_expect(jobs[3].nodes[0], 0), "going on without the launcher of node 1");
}

TEST(a_launcher_that_tries_again_does_not_disturb_the_next_job_at_that_address) {
    setenv("MUSTER_LIVENESS_MS", "2000", 1);
    job old = start_job("go", "", "exit 7");
    kill(old.supervisors[0], SIGKILL);
    command_expect(old.nodes[0], 128 + SIGKILL);
    const char *rest = "-n 1 sh -c 'touch go; until [ -e end ]; do sleep 0.05; done'";
    command next[] = {command_start_node(0, 2, rest), command_start_node(1, 2, rest)};
    command_expect(old.nodes[1], 7);
    command_run("touch end", 0);
    command_expect(next[0], 0);
    command_expect(next[1], 0);
}
