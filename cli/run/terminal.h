/* Keeps a job in the background from taking what is typed for the shell.
 *
 * The kernel sees to that only within the terminal's session, and the ranks have their own. So a
 * job that starts in the background gives rank 0 a pipe, which the front fills from the terminal
 * only while it is in the foreground. A job that starts in the foreground gives rank 0 the terminal
 * itself, as a debugger needs, and the front watches for reads once it has been moved back. */
#ifndef CLI_RUN_TERMINAL_H
#define CLI_RUN_TERMINAL_H

#include <stdbool.h>
#include <sys/types.h>

typedef struct run_terminal {
    bool is_given; /* rank 0 has the terminal itself */
    int keyboard;  /* the terminal, opened again so that reads do not block; -1: not forwarded */
    int pipe[2];
} run_terminal;

/* `is_read` says whether a rank of this machine reads standard input. Fails with errno. */
bool run_terminal_open(run_terminal *terminal, bool is_read);
/* In the supervisor: makes the pipe, if there is one, its standard input. */
void run_terminal_hand_over(run_terminal *terminal);
/* Forwards input until `fd` is readable, or it is time to look at the terminal again. */
void run_terminal_wait(run_terminal *terminal, int fd);
/* Whether the job is in the background, and a descendant of `supervisor` waits for input there. */
bool run_terminal_is_read_in_background(const run_terminal *terminal, pid_t supervisor);

#endif
