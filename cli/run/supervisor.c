#include "run/supervisor.h"

#include "run/job.h"
#include "run/system.h"

#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#define FRONT_DIED SIGRTMIN
/* Some tools signal a process and then its group, which is not a user losing patience. */
enum { ECHO_MS = 500 };

static void on_stop_signal(run_job *job, int signal_number) {
    bool is_insisting = job->stop_signal && run_now_ms() - job->stopping_since > ECHO_MS;
    if (is_insisting || job->stop_signal != signal_number)
        run_job_stop(job, is_insisting ? SIGKILL : signal_number);
    if (!job->stop_signal)
        job->stop_signal = signal_number;
}

static void on_signal(run_job *job, const siginfo_t *info) {
    int number = info->si_signo;
    if (number == SIGCHLD) {
        run_job_reap(job, info->si_pid);
    } else if (number == SIGTSTP) {
        run_job_signal(job, SIGSTOP);
    } else if (number == SIGCONT || number == SIGUSR1 || number == SIGUSR2) {
        run_job_signal(job, number);
    } else if (number == FRONT_DIED) {
        on_stop_signal(job, SIGKILL);
    } else {
        on_stop_signal(job, number);
    }
}

static void supervise(run_job *job, const sigset_t *awaited) {
    run_job_start(job);
    while (job->running > 0) {
        siginfo_t info;
        int ms = run_job_tick(job);
        struct timespec timeout = {.tv_sec = ms / 1000, .tv_nsec = ms % 1000 * 1000000L};
        if (sigtimedwait(awaited, &info, ms < 0 ? NULL : &timeout) > 0)
            on_signal(job, &info);
    }
    run_kill_descendants(-1);
}

/* While there are no ranks to look after, a signal that ends the job just ends this process. */
static void be_mortal(pid_t front) {
    sigset_t fatal;
    sigemptyset(&fatal);
    sigaddset(&fatal, SIGINT);
    sigaddset(&fatal, SIGTERM);
    sigaddset(&fatal, SIGHUP);
    sigaddset(&fatal, SIGQUIT);
    sigaddset(&fatal, FRONT_DIED);
    pthread_sigmask(SIG_UNBLOCK, &fatal, NULL);
    if (getppid() != front)
        raise(FRONT_DIED);
}

int run_supervise(const run_options *options, const run_signals *signals, pid_t front) {
    static run_job job;
    sigset_t awaited = signals->handled;
    sigaddset(&awaited, FRONT_DIED);
    sigset_t blocked = awaited;
    sigaddset(&blocked, SIGPIPE);
    /* In a session of their own, the ranks get a terminal's signals once, through the front. */
    setsid();
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_PDEATHSIG, FRONT_DIED);
    pthread_sigmask(SIG_BLOCK, &blocked, NULL);
    job.options = options;
    if (!run_spawner_open(&job.spawner, options, &job.cluster, &signals->original_mask))
        return EXIT_FAILURE;
    be_mortal(front);
    int status = EXIT_FAILURE;
    if (run_cluster_form(&job.cluster, options)) {
        pthread_sigmask(SIG_BLOCK, &blocked, NULL);
        supervise(&job, &awaited);
        if (job.stop_signal != SIGKILL) {
            be_mortal(front);
            run_relay_finish(&job.spawner.relay);
        }
        status = run_job_conclude(&job);
    }
    if (job.stop_signal == SIGKILL) /* nobody is left to wait for a stalled relay */
        _exit(status);
    run_relay_finish(&job.spawner.relay);
    run_cluster_close(&job.cluster);
    return status;
}
