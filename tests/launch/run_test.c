/* `muster run` on one machine. */
#include "base/compiler.h"
#include "command.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* Ranks with a child, a child in another session and an orphan, all of which keep the output. */
#define FAMILY "sleep 600 & setsid sleep 600 & (setsid sleep 600 &); echo parent $PPID ready; "

static command start_ready(const char *script, int ranks) {
    command running = command_start(script);
    command_await(&running, "ready\n", ranks);
    return running;
}

TEST(a_program_forms_its_group_and_can_be_run_again_on_the_same_store) {
    CHECK_TEXT(command_run("$muster run -n 3 -- sh -c '$rank && $rank | sed s/^/again,/'", 0),
               "rank 0 of 3: sum 6", "again,rank 2 of 3: sum 6");
    CHECK_TEXT(command_run("MUSTER_TOKEN=x $muster run -n 2 --rendezvous localhost:0 $rank", 0),
               "rank 1 of 2: sum 3");
    CHECK_TEXT(command_run("$muster run -n 1 $rank", 0), "rank 0 of 1: sum 1");
    CHECK_TEXT(command_run("$rank", 0), "rank 0 of 1: sum 1");
}

TEST(ranks_get_torchruns_variables_and_their_arguments_unchanged) {
    CHECK_TEXT(command_run("$muster run -n 2 --label --share-gpu env", 0), "[rank 1] RANK=1\n",
               "[rank 1] LOCAL_RANK=1\n", "[rank 0] WORLD_SIZE=2\n", "] LOCAL_WORLD_SIZE=2\n",
               "] MASTER_ADDR=127.0.0.1\n", "] TORCHELASTIC_USE_AGENT_STORE=True\n",
               "] MUSTER_RESTART_COUNT=0\n", "[rank 0] NCCL_HOSTID=muster-rank-0\n",
               "[rank 1] NCCL_HOSTID=muster-rank-1\n");
    CHECK_TEXT(command_run("$muster run -n 1 printf '<%s>' -n 'a b' '$HOME' '' --label", 0),
               "<-n><a b><$HOME><><--label>");
}

TEST(ranks_inherit_the_callers_limits_and_only_rank_0_its_input) {
    CHECK_TEXT(command_run("ulimit -Sn 200; echo typed | $muster run -n 2 --label sh -c "
                           "'echo got $(cat) $(ulimit -Sn)'",
                           0),
               "[rank 0] got typed 200\n", "[rank 1] got 200\n");
    CHECK_TEXT(command_run("$muster run -n 1 grep SigBlk /proc/self/status", 0),
               "0000000000000000");
}

TEST(labelled_lines_stay_whole_and_on_their_stream) {
    command running = command_start("$muster run -n 3 --label sh -c 'for i in $(seq 200); do "
                                    "printf a$RANK; printf b; echo c; done; printf end >&2' 2>err; "
                                    "sed s/^/E/ err");
    CHECK_EQ(command_finish(&running), 0);
    CHECK_EQ(command_count(&running, "[rank 1] a1bc\n"), 200);
    CHECK_EQ(command_count(&running, "\n"), 603);
    CHECK_TEXT(running.output, "E[rank 2] end\n");
    CHECK_TEXT(
        command_run("$muster run -n 2 --label head -c 200000 /dev/zero | tr -cd '\\0' | wc -c", 0),
        "400000");
}

TEST(a_reader_that_leaves_ends_the_job) {
    CHECK_TEXT(command_run("$muster run -n 2 --label yes | head -1", 0), "] y\n", "Broken pipe");
}

TEST(labelled_output_that_is_lost_is_a_failure) {
    command running = command_start("$muster run -n 3 --label echo result >/dev/full");
    CHECK_EQ(command_finish(&running), 1);
    CHECK_EQ(command_count(&running, "cannot write the ranks' output: No space left"), 1);
    command_run("$muster run -n 1 --label sh -c 'printf unfinished >&2' 2>/dev/full", 1);
    command_run(
        "$muster run -n 2 --label --restarts 5 sh -c '[ $RANK = 0 ] || exec yes' >/dev/full", 1);
    CHECK_TEXT(command_run("ulimit -f 1; $muster run -n 1 --label seq 1000 >file", 1),
               "File too large");
    /* The rank's write to the launcher succeeds, though the launcher's pipe has no reader. */
    int ends[2];
    CHECK(!pipe(ends) && !close(ends[0]) && dup2(ends[1], 9) == 9);
    CHECK_TEXT(command_run("$muster run -n 1 --label echo result >&9", 128 + SIGPIPE),
               "Broken pipe");
}

static void check_labelled(const char *written, const char *expected) {
    char script[128];
    snprintf(script, sizeof script, "$muster run -n 1 --label printf '%s'", written);
    const char *output = command_run(script, 0);
    if (strcmp(output, expected) != 0)
        FAIL("%s became %s", written, output);
}

TEST(each_drawing_of_a_progress_bar_is_labelled) {
    check_labelled("a\\rb\\rc\\n", "[rank 0] a\r[rank 0] b\r[rank 0] c\n");
    check_labelled("\\ra\\r\\rb", "[rank 0] a\r\r[rank 0] b\n");
    check_labelled("a\\r", "[rank 0] a\r\n");
    check_labelled("a\\r\\n\\r\\n\\nb\\n", "[rank 0] a\r\n[rank 0] \r\n[rank 0] \n[rank 0] b\n");
}

TEST(a_progress_bar_shows_at_once_and_keeps_clear_of_other_lines) {
    command running = command_start(
        "$muster run -n 2 --label sh -c 'after() { until [ -e $1 ]; do sleep 0.01; done; }; "
        "if [ $RANK = 0 ]; then printf \"\\rone\" >&2; after 2; printf \"\\rtwo\" >&2; after 3; "
        "echo , done >&2; else after 1; echo news; fi'");
    command_await(&running, "one", 1);
    command_run("touch 1", 0);
    command_await(&running, "news", 1);
    command_run("touch 2", 0);
    command_await(&running, "two", 1);
    command_run("touch 3", 0);
    CHECK_TEXT(command_expect(running, 0), "[rank 0] one\n[rank 1] news\n[rank 0] two, done\n");
}

TEST(the_first_failure_is_reported_and_stops_the_rest) {
    const char *output =
        command_run("$muster run -n 3 sh -c '" FAMILY "[ $RANK = 1 ] && exit 7; kill -STOP $$'", 7);
    CHECK_TEXT(output, "muster run: rank 1 (pid ", "exited with status 7");
    CHECK(!strstr(output, "rank 0") && !strstr(output, "rank 2"));
    CHECK_TEXT(command_run("$muster run -n 2 --grace 0 sh -c "
                           "'trap \"\" TERM; [ $RANK = 0 ] && kill -KILL $$; sleep 600'",
                           128 + SIGKILL),
               "rank 0 (pid ", "died of signal 9");
}

TEST(a_program_that_cannot_be_run_is_reported_once) {
    command running = command_start("$muster run -n 3 --restarts 5 './no\nsuch'");
    CHECK_EQ(command_finish(&running), 127);
    CHECK_TEXT(running.output, "cannot run \"./no\\nsuch\": No such file");
    CHECK_EQ(command_count(&running, "\n"), 1);
    CHECK_TEXT(command_run("touch data; $muster run -n 1 ./data", 126), "Permission denied");
}

TEST(signals_are_forwarded) {
    command running = start_ready("exec $muster run -n 2 sh -c 'trap \"echo saved\" USR1; "
                                  "trap \"echo bye; exit 0\" TERM; echo ready; "
                                  "while :; do sleep 0.05; done' 2>/dev/null",
                                  2);
    kill(running.pid, SIGUSR1);
    command_await(&running, "saved", 2);
    kill(running.pid, SIGTERM);
    CHECK_EQ(command_finish(&running), 0);
    CHECK_EQ(command_count(&running, "bye"), 2);
}

TEST(a_second_interrupt_kills_ranks_that_ignore_the_first) {
    command running = start_ready(
        "exec $muster run -n 2 --grace 600 sh -c 'trap \"\" INT; echo ready; sleep 600'", 2);
    siginfo_t end = {0};
    while (end.si_pid == 0) {
        kill(running.pid, SIGINT);
        test_sleep_ms(50);
        CHECK(!waitid(P_PID, running.pid, &end, WEXITED | WNOHANG | WNOWAIT));
    }
    CHECK_EQ(command_finish(&running), 128 + SIGINT);
}

static void await_waking(pid_t pid) {
    char script[96];
    snprintf(script, sizeof script,
             "while grep -q '^State:.T' /proc/%d/status; do sleep 0.01; done", pid);
    command_run(script, 0);
}

TEST(suspending_the_launcher_suspends_the_ranks) {
    command running =
        start_ready("exec $muster run -n 1 sh -c 'echo pid $$ ready; exec sleep 600'", 1);
    kill(running.pid, SIGTSTP);
    command_await_stop(command_number_after(&running, "pid "));
    command_await_stop(running.pid);
    kill(running.pid, SIGCONT);
    await_waking(command_number_after(&running, "pid "));
    kill(running.pid, SIGTERM);
    CHECK_EQ(command_finish(&running), 128 + SIGTERM);
}

TEST(nothing_outlives_a_job_that_succeeds) {
    command_run("$muster run -n 2 sh -c '" FAMILY "'", 0);
}

TEST(nothing_outlives_either_of_the_launchers_processes) {
    for (int kills_supervisor = 0; kills_supervisor < 2; kills_supervisor++) {
        command running = start_ready("exec $muster run -n 3 sh -c '" FAMILY "wait'", 3);
        kill(kills_supervisor ? command_number_after(&running, "parent ") : running.pid, SIGKILL);
        CHECK_EQ(command_finish(&running), 128 + SIGKILL);
    }
}

TEST(nothing_outlives_a_launcher_that_is_killed_while_it_starts) {
    for (int delay_ms = 0; delay_ms < 20; delay_ms++) {
        command running = command_start("exec $muster run -n 4 sh -c '" FAMILY "wait'");
        test_sleep_ms(delay_ms);
        kill(running.pid, SIGKILL);
        CHECK_EQ(command_finish(&running), 128 + SIGKILL);
    }
}

TEST(keep_going_forgives_a_death_but_not_a_rank_that_gives_up) {
#define OUTLAST_RANK_0 "until [ -s pid ] && ! kill -0 $(cat pid) 2>/dev/null; do sleep 0.01; done"
    CHECK_TEXT(command_run("$muster run -n 2 --keep-going sh -c '[ $RANK = 0 ] && echo $$ >pid && "
                           "kill -KILL $$; " OUTLAST_RANK_0 "; sleep 1.3; echo survived'",
                           0),
               "rank 0 (pid ", "survived");
    command_run("$muster run -n 2 --keep-going sh -c 'exit $((RANK * 3))'", 3);
    command_run("$muster run -n 2 --keep-going sh -c 'kill -KILL $$'", 128 + SIGKILL);
}

TEST(a_replacement_joins_the_survivors_and_may_outlast_them) {
    CHECK_TEXT(command_run("$muster run -n 3 --restarts 1 $rank linger", 0),
               "starting a replacement", "rank 0 of 3: sum 6", "rank 2 of 3: sum 6",
               "the replacement has finished");
}

TEST(restarts_are_bounded) {
    command running =
        command_start("$muster run -n 2 --restarts 2 sh -c '[ $RANK = 0 ] && "
                      "echo try $MUSTER_RESTART_COUNT && { [ $MUSTER_RESTART_COUNT = 2 ] && "
                      "echo $$ >pid; exit 5; }; " OUTLAST_RANK_0 "'");
    CHECK_EQ(command_finish(&running), 5);
    CHECK_EQ(command_count(&running, "try "), 3);
}

TEST(a_replacement_is_not_left_waiting_for_a_job_that_is_over) {
    CHECK_TEXT(
        command_run("$muster run -n 2 --restarts 1 sh -c 'case $RANK$MUSTER_RESTART_COUNT in "
                    "00) exit 1;; 01) touch replaced; exec $rank;; esac; "
                    "until [ -e replaced ]; do sleep 0.01; done'",
                    0),
        "stopping the replacements");
}

TEST(bound_ranks_get_different_processors) {
    cpu_set_t allowed;
    CHECK(!sched_getaffinity(0, sizeof allowed, &allowed));
    if (CPU_COUNT(&allowed) < 2)
        test_skip("there is only one processor");
    CHECK_TEXT(command_run("$muster run -n 2 --bind grep Cpus_allowed_list /proc/self/status | "
                           "sort -u | wc -l",
                           0),
               "2");
}

TEST(bad_command_lines_are_refused_with_the_reason) {
    static const char *const cases[][2] = {
        {"true", "-n must say"},
        {"-n 2", "no program"},
        {"-n", "a value must follow \"-n\""},
        {"-n 0 true", "from 1 to 4096, not \"0\""},
        {"-n 2x true", "not \"2x\""},
        {"-n 2 --lable true", "no option \"--lable\""},
        {"-n 2 --nnodes 2 true", "needs --node-rank and --rendezvous"},
        {"-n 2 --node-rank 1 true", "below --nnodes"},
        {"-n 2 --rendezvous file:///x true", "HOST:PORT"},
    };
    for (size_t i = 0; i < MU_LENGTH(cases); i++) {
        char script[128];
        snprintf(script, sizeof script, "$muster run %s", cases[i][0]);
        CHECK_TEXT(command_run(script, 2), cases[i][1]);
    }
    CHECK_TEXT(command_run("$muster run --help", 0), "usage: muster run", "--keep-going");
    CHECK_TEXT(command_run("MUSTER_LOG=loud $muster run -n 1 true", 1), "MUSTER_LOG must be");
}
