/* Runs shell commands in the test's folder, with the tool as $muster, rank.c as $rank and
 * unresponsive.c as $unresponsive. */
#ifndef TESTS_LAUNCH_COMMAND_H
#define TESTS_LAUNCH_COMMAND_H

#include "support/test.h"

#include <sys/types.h>

typedef struct command {
    pid_t pid;
    int output_fd;
    char *output; /* stdout and stderr so far; it lasts as long as the test */
    size_t length;
} command;

command command_start(const char *script);
/* In a session whose terminal is its standard input. What is written to `keyboard` is typed. */
command command_start_on_terminal(const char *script, int *keyboard);
/* `muster run` as one machine of a job on loopback port $port, which it reserves if need be. */
command command_start_node(int node, int nodes, const char *rest);
/* Reads until the output holds `piece` this many times. */
void command_await(command *running, const char *piece, int times);
/* Reads until no process has the output open any more, so an orphan hangs the test. Gives the
 * status as a shell would. */
int command_finish(command *running);
/* The same, but checks the status and gives the output. */
const char *command_expect(command running, int status);
/* The number that follows the first `word` in the output. */
int command_number_after(const command *running, const char *word);
int command_count(const command *running, const char *piece);
/* Gives the output, after checking the exit status. */
const char *command_run(const char *script, int status);
void command_await_stop(pid_t pid);
/* Sets $port to a loopback port that is kept from other tests. */
void command_reserve_port(void);

#endif
