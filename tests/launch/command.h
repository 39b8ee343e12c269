/* Runs shell commands in the test's folder, with the tool as $muster and rank.c as $rank. */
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
/* Reads until the output holds `piece` this many times. */
void command_await(command *running, const char *piece, int times);
/* Reads until no process has the output open any more, so an orphan hangs the test. Gives the
 * status as a shell would. */
int command_finish(command *running);
int command_count(const command *running, const char *piece);
/* Gives the output, after checking the exit status. */
const char *command_run(const char *script, int status);
/* Sets $port to a loopback port that is kept from other tests. */
void command_reserve_port(void);

#endif
