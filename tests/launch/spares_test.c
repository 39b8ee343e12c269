/* `muster run --spares`. */
#include "command.h"

#include <signal.h>
#include <string.h>

#define AFTER(file) "until [ -e " file " ]; do sleep 0.01; done; "

TEST(a_spare_is_a_replacement_numbered_after_the_ranks) {
    const char *output = command_run(
        "$muster run -n 2 --spares 1 --label sh -c 'echo $RANK $WORLD_SIZE $LOCAL_RANK "
        "$LOCAL_WORLD_SIZE $MUSTER_RESTART_COUNT $MUSTER_SPARE; touch $RANK; " AFTER("2") "'",
        0);
    CHECK_TEXT(output, "[rank 1] 1 2 1 2 0 0\n", "[rank 2] 2 2 2 2 1 1\n");
    CHECK_TEXT(command_run("$muster run -n 4000 --spares 97 true", 2), "more than 4096");
}

TEST(an_unused_spare_ends_with_the_job_even_if_it_ignores_the_signal) {
    const char *output = command_run(
        "$muster run -n 2 --spares 1 --grace 600 sh -c 'trap \"\" TERM; touch $RANK; " AFTER(
            "2") "exec $rank'",
        0);
    CHECK_TEXT(output, "rank 1 of 2: sum 3");
    CHECK(!strstr(output, "muster run:"));
}

TEST(a_spare_waits_past_its_deadline) {
    const char *output = command_run("$muster run -n 1 --spares 1 sh -c '[ $RANK = 0 ] || "
                                     "MUSTER_TIMEOUT_MS=20 exec $rank; sleep 0.5'",
                                     0);
    CHECK(!*output);
}

TEST(a_spare_takes_the_place_of_a_lost_rank_and_may_outlast_the_others) {
    CHECK_TEXT(command_run("$muster run -n 3 --spares 2 $rank linger", 0), "rank 2 of 3: sum 6",
               "the replacement has finished");
}

TEST(a_rank_that_gives_up_is_forgiven_only_if_a_spare_has_joined) {
    CHECK_TEXT(command_run("$muster run -n 2 --spares 1 $rank quit", 0), "exited with status 3");
    command_run("$muster run -n 2 --spares 1 sh -c '$rank; [ $RANK != 0 ] || exit 3'", 3);
}

TEST(once_admitted_its_failure_is_the_jobs) {
    command_run("$muster run -n 2 --spares 1 sh -c '[ $RANK = 2 ] || exec $rank heal; "
                "$rank; exit 7'",
                7);
}

TEST(before_that_it_neither_fails_the_job_nor_saves_it) {
    command running = command_start(
        "$muster run -n 1 --spares 1 sh -c '[ $RANK = 0 ] || exit 7; " AFTER("seen") "'");
    command_await(&running, "spare rank 1 (pid", 1);
    command_run("touch seen", 0);
    command_expect(running, 0);
    command_run("$muster run -n 1 --spares 1 sh -c '[ $RANK = 0 ] || exec touch done; " AFTER(
                    "done") "kill -9 $$'",
                128 + SIGKILL);
}

TEST(nor_does_it_count_when_the_job_is_stopped) {
    command running = command_start(
        "exec $muster run -n 1 --spares 1 sh -c '[ $RANK = 1 ] || trap \"exit 0\" TERM; "
        "echo ready; while :; do sleep 0.05; done'");
    command_await(&running, "ready", 2);
    kill(running.pid, SIGTERM);
    command_expect(running, 0);
}

TEST(under_restarts_the_replacement_of_a_lost_rank_is_the_next_spare) {
    CHECK_TEXT(
        command_run("$muster run -n 2 --spares 1 --restarts 1 sh -c 'case $RANK$MUSTER_SPARE in "
                    "01) echo next spare on $LOCAL_RANK; touch next; exec sleep 600;; "
                    "21) " AFTER("next") "esac; exec $rank heal'",
                    0),
        "next spare on 0", "rank 1 of 2: sum 3");
}

TEST(a_spare_serves_other_machines_and_each_has_its_own_number) {
    command first =
        command_start_node(0, 3,
                           "-n 1 --spares 1 sh -c 'echo is $RANK; touch $RANK; [ $RANK = 0 ] || "
                           "exec sleep 600; " AFTER("3") AFTER("4") "exec $rank heal'");
    command second = command_start_node(1, 3, "-n 1 --keep-going $rank heal");
    command third = command_start_node(
        2, 3, "-n 1 --spares 1 sh -c 'echo is $RANK; touch $RANK; exec $rank heal'");
    CHECK_TEXT(command_expect(first, 0), "is 3");
    CHECK_TEXT(command_expect(second, 0), "rank 0 of 3: sum 6");
    CHECK_TEXT(command_expect(third, 0), "is 4", "rank 2 of 3: sum 6");
}

TEST(a_spare_that_opens_a_group_is_told_to_join) {
    CHECK_TEXT(command_run("RANK=2 WORLD_SIZE=2 MUSTER_SPARE=1 $rank", 1), "is a spare",
               "muster_group_join");
}

TEST(a_spare_takes_no_cores_from_the_ranks) {
    command_run("list='grep Cpus_allowed_list /proc/self/status'; $list >all; export list; "
                "$muster run -n 1 --spares 1 --bind sh -c '$list >$RANK; touch done$RANK; " AFTER(
                    "done1") "' && cmp all 0 && cmp all 1",
                0);
}
