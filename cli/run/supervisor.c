#include "run/supervisor.h"

#include "run/eviction.h"
#include "run/job.h"
#include "run/system.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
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

static void on_signal(run_job *job, const struct signalfd_siginfo *info) {
    int number = (int)info->ssi_signo;
    if (number == SIGCHLD) {
        run_job_reap(job, (pid_t)info->ssi_pid);
    } else if (number == SIGTSTP) {
        run_job_suspend(job);
    } else if (number == SIGCONT) {
        run_job_resume(job);
    } else if (number == SIGUSR1 || number == SIGUSR2) {
        run_job_signal(job, number);
    } else if (number == FRONT_DIED) {
        on_stop_signal(job, SIGKILL);
    } else {
        on_stop_signal(job, number);
    }
}

static void supervise(run_job *job, int signal_fd) {
    struct pollfd events[] = {{.fd = signal_fd, .events = POLLIN},
                              {.fd = job->spawner.reports.listener, .events = POLLIN}};
    run_job_start(job);
    while (job->running > 0) {
        struct signalfd_siginfo info;
        poll(events, 2, run_job_tick(job));
        if (read(signal_fd, &info, sizeof info) > 0)
            on_signal(job, &info);
    }
    run_eviction_take_reports(job); /* the last rank here may have reported one elsewhere */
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
    sigaddset(&blocked, SIGPIPE); /* a write that fails gives an error instead */
    sigaddset(&blocked, SIGXFSZ);
    /* In a session of their own, the ranks get a terminal's signals once, through the front. */
    setsid();
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_PDEATHSIG, FRONT_DIED);
    pthread_sigmask(SIG_BLOCK, &blocked, NULL);
    job.options = options;
    int signal_fd = signalfd(-1, &awaited, SFD_NONBLOCK | SFD_CLOEXEC);
    if (signal_fd < 0)
        run_say("cannot wait for signals: %m");
    if (signal_fd < 0 ||
        !run_spawner_open(&job.spawner, options, &job.cluster, &signals->original_mask))
        return EXIT_FAILURE;
    be_mortal(front);
    int status = EXIT_FAILURE;
    bool has_formed = run_cluster_form(&job.cluster, options);
    pthread_sigmask(SIG_BLOCK, &blocked, NULL);
    if (has_formed && run_peers_start(&job.peers, &job.cluster)) {
        supervise(&job, signal_fd);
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
