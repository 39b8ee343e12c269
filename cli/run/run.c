/* `muster run` is two processes, so that either can clean up when the other is killed: this front,
 * which the user sees and signals, and the supervisor. Both adopt the ranks' orphans. */
#include "commands.h"
#include "run/supervisor.h"
#include "run/system.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* A signal that the caller ignores, as nohup does, stays ignored. */
static void block_signals(run_signals *signals) {
    static const int forwarded[] = {SIGINT,  SIGTERM, SIGHUP,  SIGQUIT,
                                    SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT};
    sigemptyset(&signals->handled);
    for (size_t i = 0; i < sizeof forwarded / sizeof forwarded[0]; i++) {
        struct sigaction action;
        if (sigaction(forwarded[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(&signals->handled, forwarded[i]);
    }
    signal(SIGCHLD, SIG_DFL);
    sigaddset(&signals->handled, SIGCHLD);
    sigprocmask(SIG_BLOCK, &signals->handled, &signals->original_mask);
}

/* Otherwise a socket could take the number of a closed standard stream. */
static void fill_standard_streams(void) {
    int fd = open("/dev/null", O_RDWR);
    while (fd >= 0 && fd <= STDERR_FILENO)
        fd = open("/dev/null", O_RDWR);
    if (fd >= 0)
        close(fd);
}

static int follow(pid_t supervisor, const sigset_t *handled) {
    int status = 0;
    while (waitpid(supervisor, &status, WNOHANG) == 0) {
        int number = sigwaitinfo(handled, NULL);
        if (number > 0 && number != SIGCHLD)
            kill(supervisor, number);
        if (number == SIGTSTP)
            raise(SIGSTOP);
    }
    if (WIFEXITED(status))
        return WEXITSTATUS(status);
    run_kill_descendants(getsid(0));
    if (!sigismember(handled, WTERMSIG(status)))
        run_say("the supervisor died of signal %d (%s), and the ranks with it", WTERMSIG(status),
                strsignal(WTERMSIG(status)));
    return RUN_SIGNAL_STATUS + WTERMSIG(status);
}

int cli_run(int argc, char **argv) {
    run_options options;
    run_signals signals;
    int status = run_parse_options(argc, argv, &options);
    if (status != RUN_GO_ON)
        return status;
    fill_standard_streams();
    block_signals(&signals);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    fflush(NULL);
    pid_t front = getpid();
    pid_t supervisor = fork();
    if (supervisor == 0)
        exit(run_supervise(&options, &signals, front));
    if (supervisor < 0)
        run_say("cannot start the supervisor: %m");
    status = supervisor < 0 ? EXIT_FAILURE : follow(supervisor, &signals.handled);
    prctl(PR_SET_CHILD_SUBREAPER, 0);
    sigprocmask(SIG_SETMASK, &signals.original_mask, NULL);
    return status;
}
