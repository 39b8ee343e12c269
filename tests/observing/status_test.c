/* `muster status` on ranks of the test's own. */
#include "observing/programs.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char *pid_word(pid_t pid) {
    static char word[16];
    snprintf(word, sizeof word, "%d", (int)pid);
    return word;
}

/* Ranks get where they are going in their own time, so this asks until they have. */
static const char *status_once(int times, const char *piece, int rank) {
    while (occurrences(MUSTER(0, "status", "--json", "--pid", pid_word(job_pid(rank))), piece) !=
           times)
        test_sleep_ms(20);
    return program_output();
}

RANKS_TEST(it_shows_whom_a_hung_job_waits_for, 3) {
    muster_group *group = job_open(MUSTER_OPTIONS(.name = "d\"p\n"));
    float data[4] = {0};
    CHECK_OK(muster_barrier(group, NULL));
    if (rank == 1) {
        const char *json = status_once(2, "\"waits_for\": \"rank 1\"", 0);
        CHECK_TEXT(json, "{\"groups\": [", "\"name\": \"d\\\"p\\", "\"size\": 3",
                   pid_word(job_pid(2)));
        CHECK_EQ(occurrences(json, "\"state\": \"waiting\", \"operation\": \"all_reduce #2\""), 2);
        CHECK_EQ(occurrences(json, "\"state\": \"idle\", \"operation\": \"barrier #1\""), 1);
        const char *table = MUSTER(0, "status", "--pid", pid_word(getpid()));
        CHECK_TEXT(table, "group \"d\\\"p\\", "size 3", "rank 2", "last in barrier #1");
        CHECK_EQ(occurrences(table, "in all_reduce #2 for "), 2);
        CHECK_EQ(occurrences(table, "waits for rank 1\n"), 2);
    }
    CHECK_OK(muster_all_reduce(group, data, data, 4, MUSTER_F32, MUSTER_SUM, NULL));
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(it_lists_each_group_of_a_process_and_what_broke_one, 2) {
    muster_group *first = job_open(MUSTER_OPTIONS(.name = "first"));
    muster_group *second = job_open(MUSTER_OPTIONS(.name = "second"));
    job_sync();
    if (rank == 0) {
        muster_group_abort(second, "out of \033[31m cheese");
        const char *json = status_once(2, "\"state\": \"idle\"", 0);
        CHECK_TEXT(json, "\"name\": \"first\"", "\"name\": \"second\"", "\"state\": \"failed\"",
                   "]},\n{\"id\"");
        const char *table = MUSTER(0, "status", "-p", pid_word(getpid()));
        CHECK_TEXT(table, "group \"first\"", "group \"second\"", "error: ", "cheese");
        CHECK(!strchr(table, '\033'));
    }
    job_sync();
    muster_group_close(second);
    CHECK_OK(muster_group_close(first));
}

RANKS_TEST(it_answers_while_a_rank_is_frozen, 3) {
    muster_group *group = job_open(NULL);
    job_sync();
    if (rank == 2)
        job_raise(SIGSTOP);
    if (rank == 0) {
        const char *json = status_once(2, "\"state\": \"idle\"", 0);
        CHECK_TEXT(json, "\"state\": \"silent\"", pid_word(job_pid(2)));
    }
    job_sync();
    muster_group_abort(group, NULL);
    muster_group_close(group);
}

TEST(a_process_without_groups_is_said_to_be_so) {
    run_program(WORDS(MUSTER_PROGRAM, "status", "--pid", pid_word(getpid())));
    CHECK_TEXT(program_output(), "no ", "group");
}

TEST(bad_arguments_are_named) {
    CHECK_TEXT(MUSTER(2, "status", "--pid", "12x"), "process id", "\"12x\"");
    CHECK_TEXT(MUSTER(2, "status", "--pid", "0"), "process id");
    CHECK_TEXT(MUSTER(2, "status", "--pid", "99999999999"), "process id");
    CHECK_TEXT(MUSTER(2, "status", "extra"), "\"extra\"");
    CHECK_TEXT(MUSTER(2, "status", "--jsno"), "--jsno", "usage");
    CHECK_TEXT(MUSTER(0, "status", "--help"), "--json");
}
