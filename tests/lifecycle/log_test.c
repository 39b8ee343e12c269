/* The log reaches stderr, and nothing waits for a stderr that nobody reads. */
#include "base/log.h"
#include "base/text.h"
#include "support/job.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct capture {
    FILE *lines;
    int real_stderr;
} capture;

static capture capture_stderr(bool full) {
    int ends[2];
    CHECK(pipe(ends) == 0 && fcntl(ends[1], F_SETFL, O_NONBLOCK) == 0);
    while (full && write(ends[1], "\n\n\n\n\n\n\n\n", 8) > 0) {
    }
    CHECK(fcntl(ends[1], F_SETFL, 0) == 0);
    capture taken = {fdopen(ends[0], "r"), dup(STDERR_FILENO)};
    CHECK(taken.lines && dup2(ends[1], STDERR_FILENO) >= 0);
    close(ends[1]);
    return taken;
}

static void restore_stderr(capture taken) {
    CHECK(dup2(taken.real_stderr, STDERR_FILENO) >= 0);
}

/* Passes over empty lines. Gives "" at the end. */
static const char *next_line(capture taken) {
    static char line[4096];
    while (fgets(line, sizeof line, taken.lines)) {
        if (line[0] != '\n')
            return line;
    }
    return "";
}

/* The warning about the slow barrier comes first, and cannot be written. */
RANKS_TEST(a_full_stderr_stops_no_deadline, 2) {
    muster_group *group = job_open(NULL);
    if (rank == 0) {
        capture taken = capture_stderr(true);
        muster_status status = muster_barrier(group, MUSTER_CALL(.timeout_ms = 600));
        mu_log(MUSTER_LOG_WARN, "the last line");
        while (!strstr(next_line(taken), "the last line")) {
        }
        restore_stderr(taken);
        CHECK_ERROR(status, MUSTER_ERR_TIMEOUT, "rank 1");
    }
    job_sync();
    muster_group_close(group);
}

TEST(lines_beyond_the_queue_are_counted_and_the_rest_keep_their_order) {
    enum { LINES = 20000 };
    char expected[64];
    int kept = 0;
    capture taken = capture_stderr(true);
    for (int i = 0; i < LINES; i++)
        mu_log(MUSTER_LOG_WARN, "line %d", i);
    const char *line = NULL;
    do {
        snprintf(expected, sizeof expected, "muster warning: line %d\n", kept++);
        line = next_line(taken);
    } while (strcmp(line, expected) == 0);
    restore_stderr(taken);
    snprintf(expected, sizeof expected, "%d lines were dropped", LINES - (kept - 1));
    CHECK_TEXT(line, expected);
}

static void check_last_words(void (*program)(void), int expected_status) {
    int status = 0;
    capture taken = capture_stderr(false);
    pid_t child = fork();
    if (child == 0)
        program();
    restore_stderr(taken);
    CHECK(waitpid(child, &status, 0) == child && status == expected_status);
    CHECK_TEXT(next_line(taken), "muster warning: last words");
}

static void log_and_exit(void) {
    mu_log(MUSTER_LOG_WARN, "last words");
    exit(EXIT_SUCCESS);
}

static void fail_and_die(void) {
    muster_group *group = job_open(NULL);
    CHECK_OK(muster_group_abort(group, NULL));
    mu_log(MUSTER_LOG_WARN, "last words");
    CHECK_STATUS(muster_barrier(group, NULL), MUSTER_ERR_ABORTED);
    raise(SIGKILL);
}

TEST(lines_come_out_when_the_program_ends_at_once) {
    check_last_words(log_and_exit, 0);
    check_last_words(fail_and_die, SIGKILL);
}

static char trace[4096];

static void keep_line(muster_log_level level, const char *line, void *text) {
    if (level == MUSTER_LOG_DEBUG)
        mu_text_add(text, "%s\n", line);
}

static void make_some_calls(const char *level) {
    mu_text text = MU_TEXT(trace);
    float data[3] = {0};
    setenv("MUSTER_LOG", level, 1);
    muster_set_log(keep_line, &text);
    muster_group *group = job_open(MUSTER_OPTIONS(.name = "a\nb"));
    muster_group *survivors = NULL;
    muster_work *work = NULL;
    CHECK_OK(muster_reduce(group, data, data, 3, MUSTER_F32, MUSTER_MAX, 0, NULL));
    CHECK_OK(muster_recv(group, data, 2, MUSTER_F32, 0, MUSTER_CALL(.tag = 7, .work = &work)));
    CHECK_STATUS(muster_send(group, data, 1, MUSTER_F32, 5, NULL), MUSTER_ERR_INVALID);
    CHECK_OK(muster_group_abort(group, NULL));
    CHECK_OK(muster_group_shrink(group, 1, &survivors));
    muster_group_close(survivors);
    muster_work_release(work);
    muster_group_close(group);
    muster_set_log(NULL, NULL);
}

TEST(the_debug_level_traces_each_call) {
    make_some_calls("info");
    CHECK_EQ(strlen(trace), 0);
    make_some_calls("debug");
    CHECK_TEXT(trace, "rank 0: open on group \"a\\nb\": done after ",
               "reduce #1 on group \"a\\nb\": posted, 3 x f32, max, root 0, host buffers\n",
               "reduce #1 on group \"a\\nb\": done after ",
               "recv #1 from rank 0 (tag 7) on group \"a\\nb\": posted, 2 x f32, host buffers\n",
               "recv #1 from rank 0 (tag 7) on group \"a\\nb\": failed after ",
               "refused: send on group \"a\\nb\", rank 0: the peer is rank 5",
               "shrink on group \"a\\nb\": done, to size 1\n", "group \"a\\nb\" has closed\n");
}
