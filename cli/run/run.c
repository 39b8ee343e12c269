/* `muster run` is two processes, so that either can clean up when the other is killed: this front,
 * which the user sees and signals, and the supervisor. Both adopt the ranks' orphans. */
#include "commands.h"
#include "run/supervisor.h"
#include "run/system.h"
#include "run/terminal.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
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

typedef struct front {
    pid_t supervisor;
    int signal_fd;
    run_terminal terminal;
    bool is_stopping;
    bool was_interrupted;
} front;

static void suspend(front *self) {
    kill(self->supervisor, SIGTSTP);
    raise(SIGSTOP);
}

/* The kernel would stop a background job that reads the terminal, but the ranks are in a session of
 * their own, where it does not. */
static bool suspend_if_reading(front *self) {
    if (self->is_stopping || !run_terminal_is_read_in_background(&self->terminal, self->supervisor))
        return false;
    run_say("suspended, since rank 0 reads the terminal in the background");
    suspend(self);
    return true;
}

static void on_signal(front *self, int number) {
    if (number == SIGCHLD || (number == SIGCONT && suspend_if_reading(self)))
        return;
    if (number == SIGTSTP)
        suspend(self);
    else
        kill(self->supervisor, number);
    self->was_interrupted |= number == SIGINT;
    self->is_stopping |=
        number == SIGINT || number == SIGTERM || number == SIGHUP || number == SIGQUIT;
}

static int follow(front *self, const sigset_t *handled) {
    int status = 0;
    while (waitpid(self->supervisor, &status, WNOHANG) == 0) {
        struct signalfd_siginfo info;
        run_terminal_wait(&self->terminal, self->signal_fd);
        if (read(self->signal_fd, &info, sizeof info) > 0)
            on_signal(self, (int)info.ssi_signo);
        else
            suspend_if_reading(self);
    }
    if (WIFEXITED(status))
        return WEXITSTATUS(status);
    run_kill_descendants(getsid(0));
    if (!sigismember(handled, WTERMSIG(status)))
        run_say("the supervisor died of signal %d (%s), and the ranks with it", WTERMSIG(status),
                strsignal(WTERMSIG(status)));
    return RUN_SIGNAL_STATUS + WTERMSIG(status);
}

static int launch(front *self, const run_options *options, const run_signals *signals) {
    pid_t own_pid = getpid();
    self->signal_fd = signalfd(-1, &signals->handled, SFD_NONBLOCK | SFD_CLOEXEC);
    bool is_ready =
        self->signal_fd >= 0 && run_terminal_open(&self->terminal, options->node_rank == 0);
    fflush(NULL);
    self->supervisor = is_ready ? fork() : -1;
    if (self->supervisor == 0) {
        close(self->signal_fd);
        run_terminal_hand_over(&self->terminal);
        exit(run_supervise(options, signals, own_pid));
    }
    if (self->supervisor > 0)
        return follow(self, &signals->handled);
    run_say("cannot start the supervisor: %m");
    return EXIT_FAILURE;
}

int cli_run(int argc, char **argv) {
    run_options options;
    run_signals signals;
    front self = {0};
    int status = run_parse_options(argc, argv, &options);
    if (status != RUN_GO_ON)
        return status;
    fill_standard_streams();
    block_signals(&signals);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    status = launch(&self, &options, &signals);
    prctl(PR_SET_CHILD_SUBREAPER, 0);
    sigprocmask(SIG_SETMASK, &signals.original_mask, NULL);
    /* A shell goes on with its script after Ctrl-C unless the command has died of the signal. */
    if (self.was_interrupted && status != 0)
        raise(SIGINT);
    return status;
}
