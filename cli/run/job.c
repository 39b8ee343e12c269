#include "run/job.h"

#include "run/system.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

enum {
    TICK_MS = 100,
    /* The ranks get this long to notice a failure and report it in their own words. */
    LAST_WORDS_MS = 1000,
    /* A killed rank's peers can notice and exit before the kernel has finished with it. */
    OVERTAKING_MS = 100,
};

void run_job_signal(const run_job *job, int signal_number) {
    for (int i = 0; i < job->options->ranks; i++) {
        /* A rank may have left its process group. */
        if (job->ranks[i].pid > 0 && kill(-job->ranks[i].pid, signal_number))
            kill(job->ranks[i].pid, signal_number);
    }
}

void run_job_stop(run_job *job, int signal_number) {
    run_job_signal(job, signal_number);
    run_job_signal(job, SIGCONT); /* a stopped process acts on nothing but SIGKILL */
    if (!job->is_stopping)
        job->stopping_since = run_now_ms();
    job->is_stopping = true;
}

static void note_failure(run_job *job, const run_failure *failure, bool is_a_kill) {
    int64_t now = run_now_ms();
    bool was_overtaken = is_a_kill && !job->failure_is_a_kill && !job->is_failure_told &&
                         now - job->failed_at < OVERTAKING_MS;
    if (job->failure.status != 0 && !was_overtaken)
        return;
    job->failure = *failure;
    job->failure_is_a_kill = is_a_kill;
    job->failed_at = now;
}

static void tell_failure(run_job *job) {
    if (job->failure.status == 0 || job->is_failure_told)
        return;
    job->is_failure_told = true;
    if (job->stop_signal || !job->options->keep_going)
        run_cluster_tell_failure(&job->cluster, &job->failure);
    run_say("%s", job->failure.text);
}

static bool start_rank(run_job *job, int local_rank) {
    run_rank *rank = &job->ranks[local_rank];
    pid_t pid = run_spawn(&job->spawner, local_rank, rank->restart_count);
    if (pid < 0) {
        run_failure failure = {.status = EXIT_FAILURE};
        snprintf(failure.text, sizeof failure.text, "cannot start rank %d: %s",
                 job->cluster.first_rank + local_rank, strerror(errno));
        note_failure(job, &failure, false);
        return false;
    }
    rank->pid = pid;
    rank->is_member = rank->restart_count == 0;
    job->running++;
    return true;
}

void run_job_start(run_job *job) {
    for (int i = 0; i < job->options->ranks && !job->is_stopping; i++) {
        if (!start_rank(job, i))
            run_job_stop(job, SIGTERM);
    }
}

/* Whether no rank is left, on any machine, that a replacement could join. */
static bool is_over(run_job *job) {
    bool has_member = false;
    for (int i = 0; i < job->options->ranks && !has_member; i++)
        has_member = job->ranks[i].pid > 0 && job->ranks[i].is_member;
    for (int i = 0; i < job->options->ranks && !has_member; i++) {
        run_rank *rank = &job->ranks[i];
        if (rank->pid > 0)
            has_member = rank->is_member = run_cluster_has_joined(
                &job->cluster, job->cluster.first_rank + i, rank->restart_count);
    }
    return run_cluster_is_idle(&job->cluster, !has_member);
}

static run_failure describe(const run_job *job, int local_rank, const siginfo_t *end) {
    int rank = job->cluster.first_rank + local_rank;
    int exec_failure = job->spawner.exec_failures[local_rank];
    run_failure failure = {.status = end->si_status};
    if (exec_failure) {
        snprintf(failure.text, sizeof failure.text, "cannot run \"%.160s\": %s",
                 job->options->program[0], strerror(exec_failure));
    } else if (end->si_code == CLD_EXITED) {
        snprintf(failure.text, sizeof failure.text, "rank %d (pid %d) exited with status %d", rank,
                 end->si_pid, end->si_status);
    } else {
        failure.status += RUN_SIGNAL_STATUS;
        snprintf(failure.text, sizeof failure.text, "rank %d (pid %d) died of signal %d (%s)", rank,
                 end->si_pid, end->si_status, strsignal(end->si_status));
    }
    return failure;
}

/* Losing a rank is what such a job is made for. A rank that gives up is a failure all the same,
 * unless it is replaced. */
static void go_on_without(run_job *job, int local_rank, const run_failure *failure, bool died) {
    bool replaces = job->restarts_used < job->options->restarts && !is_over(job);
    run_say("%s%s", failure->text, replaces ? "; starting a replacement" : "");
    if (replaces) {
        job->restarts_used++;
        job->ranks[local_rank].restart_count++;
        start_rank(job, local_rank);
    }
    if (job->first_forgiven.status == 0)
        job->first_forgiven = *failure;
    if (!replaces && !died && job->failure.status == 0) {
        job->failure = *failure;
        job->is_failure_told = true;
    }
}

static void on_end(run_job *job, int local_rank, const siginfo_t *end) {
    bool died = end->si_code != CLD_EXITED;
    job->ranks[local_rank].pid = 0;
    job->running--;
    if (!died && end->si_status == 0) {
        job->has_success |= !job->is_stopping;
        return;
    }
    kill(-end->si_pid, SIGKILL); /* its helpers must not hold on to the GPU */
    run_failure failure = describe(job, local_rank, end);
    if (job->is_stopping) {
        failure.status = RUN_SIGNAL_STATUS + job->stop_signal;
        snprintf(failure.text, sizeof failure.text, "the job was stopped by signal %d (%s)",
                 job->stop_signal, strsignal(job->stop_signal));
        if (job->stop_signal)
            note_failure(job, &failure, false);
    } else if (job->options->keep_going && !job->spawner.exec_failures[local_rank]) {
        go_on_without(job, local_rank, &failure, died);
    } else {
        /* An abort is often a peer's answer to the real failure. */
        note_failure(job, &failure, died && end->si_status != SIGABRT);
    }
}

/* The child is reaped last, so that its pid still names its process group. */
static bool reap_one(run_job *job, idtype_t kind, pid_t pid) {
    siginfo_t end = {0};
    if (waitid(kind, (id_t)pid, &end, WEXITED | WNOHANG | WNOWAIT) || end.si_pid == 0)
        return false;
    for (int i = 0; i < job->options->ranks; i++) {
        if (job->ranks[i].pid == end.si_pid)
            on_end(job, i, &end);
    }
    waitpid(end.si_pid, NULL, 0);
    return true;
}

void run_job_reap(run_job *job, pid_t first) {
    if (first > 0)
        reap_one(job, P_PID, first);
    while (reap_one(job, P_ALL, 0))
        continue;
}

static void watch_over(run_job *job) {
    run_failure remote;
    bool is_fatal = job->failure.status != 0 && !job->options->keep_going;
    if (is_fatal && run_now_ms() - job->failed_at >= LAST_WORDS_MS) {
        run_job_stop(job, SIGTERM);
        tell_failure(job);
    } else if (run_cluster_hear_failure(&job->cluster, &remote) && !job->options->keep_going) {
        note_failure(job, &remote, false);
    } else if (job->options->keep_going && is_over(job)) {
        run_job_stop(job, SIGTERM);
        run_say("the job is over; stopping the replacements that have not joined it");
    }
}

int run_job_tick(run_job *job) {
    if (!job->is_stopping)
        watch_over(job);
    if (job->is_stopping &&
        run_now_ms() - job->stopping_since >= job->options->grace_seconds * INT64_C(1000))
        run_job_signal(job, SIGKILL);
    bool is_quiet = !job->is_stopping && job->failure.status == 0 && job->restarts_used == 0;
    return is_quiet && job->options->nodes == 1 ? -1 : TICK_MS;
}

int run_job_conclude(run_job *job) {
    tell_failure(job);
    run_cluster_finish(&job->cluster, job->stop_signal ? LAST_WORDS_MS : -1, &job->failure);
    tell_failure(job);
    return job->failure.status != 0 || job->has_success ? job->failure.status
                                                        : job->first_forgiven.status;
}
