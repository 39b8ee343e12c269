/* `muster run` under a shell with a terminal. */
#include "command.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define CTRL_C "\003"
#define CTRL_D "\004"
#define CTRL_Z "\032"
/* The shell reads late, so that a rank that is reading would get the line first. */
#define SHELL_READS "sleep 0.3; read line; echo shell got $line; "

static void type(int keyboard, const char *keys) {
    CHECK_EQ(write(keyboard, keys, strlen(keys)), strlen(keys));
}

/* Unlike dash, bash ends a script on Ctrl-C only if its command has died of the signal. */
TEST(ctrl_c_ends_a_loop_of_jobs) {
    int keyboard = -1;
    if (!*command_run("command -v bash || true", 0))
        test_skip("there is no bash");
    command running = command_start_on_terminal(
        "exec bash -c 'for time in 600 0; do $muster run -n 2 sh -c \"echo job $time; exec sleep "
        "$time\"; done'",
        &keyboard);
    command_await(&running, "job 600\n", 2);
    type(keyboard, CTRL_C);
    CHECK(!strstr(command_expect(running, 128 + SIGINT), "job 0"));
}

TEST(a_job_in_the_foreground_has_the_terminal_and_takes_only_what_it_reads) {
    int keyboard = -1;
    command running = command_start_on_terminal("set -m; $muster run -n 1 sh -c '[ -t 0 ] && read "
                                                "line && echo rank got $line'; " SHELL_READS,
                                                &keyboard);
    type(keyboard, "one\ntwo\n");
    CHECK_TEXT(command_expect(running, 0), "rank got one\n", "shell got two\n");
}

TEST(a_job_that_starts_in_the_background_gets_input_only_in_the_foreground) {
    int keyboard = -1;
    command running = command_start_on_terminal(
        "set -m; $muster run -n 1 sh -c 'touch ready; exec sed -u \"s/^/rank got /\"' & "
        "until [ -e ready ]; do sleep 0.01; done; " SHELL_READS "fg",
        &keyboard);
    type(keyboard, "one\ntwo\n" CTRL_D);
    CHECK_TEXT(command_expect(running, 0), "shell got one\n", "rank got two\n");
}

/* The rank runs `before` and then reads. */
static void check_move_to_background(const char *before) {
    int keyboard = -1;
    char script[512];
    snprintf(
        script, sizeof script,
        "set -m; $muster run -n 1 sh -c 'echo rank $$ ready; %s; read line; echo rank got $line'; "
        "bg; touch moved; until [ -e typed ]; do sleep 0.01; done; " SHELL_READS "fg",
        before);
    command running = command_start_on_terminal(script, &keyboard);
    command_await(&running, "ready\n", 1);
    type(keyboard, CTRL_Z);
    command_await(&running, "reads the terminal in the background", 1);
    command_await_stop(command_number_after(&running, "rank "));
    type(keyboard, "one\ntwo\n");
    command_run("touch typed", 0);
    CHECK_TEXT(command_expect(running, 0), "shell got one\n", "rank got two\n");
}

static void require_proc_files(void) {
    if (access("/proc/thread-self/children", R_OK) || access("/proc/self/syscall", R_OK))
        test_skip("/proc does not show children and system calls");
}

TEST(a_job_that_is_reading_stays_suspended_in_the_background) {
    require_proc_files();
    check_move_to_background("true");
}

TEST(a_job_that_was_moved_to_the_background_is_suspended_when_it_reads) {
    require_proc_files();
    check_move_to_background("until [ -e moved ]; do sleep 0.01; done");
}
