#include "run/job.h"

#include "run/eviction.h"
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

static void signal_rank(const run_rank *rank, int signal_number) {
    /* A rank may have left its process group. */
    if (rank->pid > 0 && kill(-rank->pid, signal_number))
        kill(rank->pid, signal_number);
}

static bool has_joined(run_job *job, int local_rank) {
    run_rank *rank = &job->ranks[local_rank];
    if (!rank->is_member && !job->peers.is_cut_off) {
        rank->is_member = run_cluster_has_joined(
            &job->cluster, run_cluster_rank(&job->cluster, local_rank), rank->restart_count);
        job->vacancies -= rank->is_member;
    }
    return rank->is_member;
}

/* In a job with spares, a replacement waits behind them and so is one too. */
static bool is_idle_spare(run_job *job, int local_rank) {
    return job->cluster.has_spares && job->ranks[local_rank].pid > 0 &&
           !has_joined(job, local_rank);
}

void run_job_signal(const run_job *job, int signal_number) {
    for (int i = 0; i < run_count_processes(job->options); i++)
        signal_rank(&job->ranks[i], signal_number);
}

void run_job_suspend(run_job *job) {
    job->is_suspended = true;
    run_job_signal(job, SIGSTOP);
}

void run_job_resume(run_job *job) {
    run_job_signal(job, SIGCONT);
    job->is_suspended = false;
    run_eviction_restart(job);
}

void run_job_stop(run_job *job, int signal_number) {
    run_job_signal(job, signal_number);
    run_job_signal(job, SIGCONT); /* a stopped process acts on nothing but SIGKILL */
    if (job->is_stopping)
        return;
    job->stopping_since = run_now_ms();
    job->is_stopping = true;
    /* They have nothing to save, and one that handles the signal would wait on. */
    for (int i = 0; i < run_count_processes(job->options); i++) {
        if (is_idle_spare(job, i))
            signal_rank(&job->ranks[i], SIGKILL);
    }
}

static void note_failure(run_job *job, const run_failure *failure, bool is_a_kill) {
    int64_t now = run_now_ms();
    bool was_overtaken = is_a_kill && !job->failure_is_a_kill && !job->has_lost_output &&
                         !job->is_failure_told && now - job->failed_at < OVERTAKING_MS;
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
    run_peers_tell_failure(&job->peers, &job->failure);
    run_say("%s", job->failure.text);
}

/* A rank whose output has nowhere to go dies of SIGPIPE, so this is checked before it is blamed. */
static void check_output(run_job *job) {
    int error = job->spawner.relay.write_error;
    if (error == 0 || job->has_lost_output)
        return;
    job->has_lost_output = true;
    run_failure failure = {.status = error == EPIPE ? RUN_SIGNAL_STATUS + SIGPIPE : EXIT_FAILURE};
    snprintf(failure.text, sizeof failure.text, "cannot write the ranks' output: %s",
             strerror(error));
    if (job->failure.status != 0)
        run_say("%s", failure.text);
    note_failure(job, &failure, false);
}

static bool start_rank(run_job *job, int local_rank) {
    run_rank *rank = &job->ranks[local_rank];
    pid_t pid = run_spawn(&job->spawner, local_rank, rank->restart_count);
    if (pid < 0) {
        run_failure failure = {.status = EXIT_FAILURE};
        snprintf(failure.text, sizeof failure.text, "cannot start rank %d: %s",
                 run_cluster_rank(&job->cluster, local_rank), strerror(errno));
        note_failure(job, &failure, false);
        return false;
    }
    rank->pid = pid;
    rank->is_member = rank->restart_count == 0;
    job->running++;
    return true;
}

void run_job_start(run_job *job) {
    for (int i = 0; i < run_count_processes(job->options) && !job->is_stopping; i++) {
        job->ranks[i].restart_count = i >= job->options->ranks;
        if (!start_rank(job, i))
            run_job_stop(job, SIGTERM);
    }
}

static bool is_member(run_job *job, int local_rank) {
    run_rank *rank = &job->ranks[local_rank];
    /* With --keep-going a rank that is put out counts until it is killed, which is soon. */
    if (rank->pid == 0 || (rank->suspect.put_out_at != 0 && !job->options->keep_going))
        return false;
    return has_joined(job, local_rank);
}

/* Whether no rank is left, on any machine, that still takes part in the job. */
static bool is_over(run_job *job) {
    bool has_member = false;
    for (int i = 0; i < run_count_processes(job->options); i++)
        has_member |= is_member(job, i);
    return run_peers_are_idle(&job->peers, !has_member);
}

static run_failure describe(const run_job *job, int local_rank, const siginfo_t *end) {
    int rank = run_cluster_rank(&job->cluster, local_rank);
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

static bool replace(run_job *job, int local_rank, const char *prefix, const run_failure *failure) {
    bool replaces =
        job->restarts_used < job->options->restarts && !job->has_lost_output && !is_over(job);
    run_say("%s%s%s", prefix, failure->text, replaces ? "; starting a replacement" : "");
    if (replaces) {
        job->restarts_used++;
        job->ranks[local_rank].restart_count++;
        start_rank(job, local_rank);
    }
    return replaces;
}

/* For a failure that has been reported on this machine. */
static void hold_against_job(run_job *job, const run_failure *failure) {
    if (job->failure.status != 0)
        return;
    job->failure = *failure;
    job->is_failure_told = true;
    run_peers_tell_failure(&job->peers, failure);
}

/* Losing a rank is what such a job is made for. A rank that gives up is a failure all the same,
 * unless it is replaced. */
static void go_on_without(run_job *job, int local_rank, const run_failure *failure, bool died) {
    bool is_forgiven = replace(job, local_rank, "", failure) || died;
    job->vacancies++;
    if (job->first_forgiven.status == 0)
        job->first_forgiven = *failure;
    if (!is_forgiven && job->options->spares == 0)
        hold_against_job(job, failure);
    else if (!is_forgiven && job->left_to_a_spare.status == 0)
        job->left_to_a_spare = *failure;
}

static void on_rank_failure(run_job *job, int local_rank, const siginfo_t *end) {
    bool died = end->si_code != CLD_EXITED;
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

/* How a spare that was never needed ends says nothing about the job. */
static void on_idle_spare_failure(run_job *job, int local_rank, const siginfo_t *end) {
    run_failure failure = describe(job, local_rank, end);
    if (!job->is_stopping && !job->spawner.exec_failures[local_rank])
        replace(job, local_rank, "spare ", &failure);
}

static void on_end(run_job *job, int local_rank, const siginfo_t *end) {
    bool was_idle = is_idle_spare(job, local_rank);
    job->ranks[local_rank].pid = 0;
    job->ranks[local_rank].suspect = (run_suspect){0};
    job->running--;
    check_output(job);
    if (end->si_code == CLD_EXITED && end->si_status == 0) {
        job->has_success |= !job->is_stopping && !was_idle;
        return;
    }
    kill(-end->si_pid, SIGKILL); /* its helpers must not hold on to the GPU */
    (was_idle ? on_idle_spare_failure : on_rank_failure)(job, local_rank, end);
}

/* The child is reaped last, so that its pid still names its process group. */
static bool reap_one(run_job *job, idtype_t kind, pid_t pid) {
    siginfo_t end = {0};
    if (waitid(kind, (id_t)pid, &end, WEXITED | WNOHANG | WNOWAIT) || end.si_pid == 0)
        return false;
    for (int i = 0; i < run_count_processes(job->options); i++) {
        if (job->ranks[i].pid == end.si_pid)
            on_end(job, i, &end);
        else if (job->ranks[i].suspect.examiner == end.si_pid)
            run_suspect_on_examiner_end(&job->ranks[i].suspect,
                                        end.si_code == CLD_EXITED ? end.si_status : -1);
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
    bool keeps_going = job->options->keep_going;
    check_output(job);
    if (!keeps_going && run_peers_hear_failure(&job->peers, &remote))
        note_failure(job, &remote, false);
    if (!is_over(job))
        job->over_since = 0;
    else if (job->over_since == 0)
        job->over_since = run_now_ms();
    if (job->failure.status != 0 && run_now_ms() - job->failed_at >= LAST_WORDS_MS) {
        if (!keeps_going)
            run_job_stop(job, SIGTERM);
        tell_failure(job);
    }
    if (keeps_going && job->over_since != 0) {
        run_job_stop(job, SIGTERM);
        if (!job->cluster.has_spares)
            run_say("the job is over; stopping the replacements that have not joined it");
    }
}

int run_job_tick(run_job *job) {
    const run_options *options = job->options;
    run_peers_print_notices(&job->peers);
    if (!job->is_stopping)
        watch_over(job);
    bool has_suspect = run_eviction_tick(job);
    if (job->is_stopping &&
        run_now_ms() - job->stopping_since >= options->grace_seconds * INT64_C(1000))
        run_job_signal(job, SIGKILL);
    bool is_quiet = !job->is_stopping && job->failure.status == 0 && job->restarts_used == 0;
    return is_quiet && !has_suspect && options->nodes == 1 && !options->label ? -1 : TICK_MS;
}

/* A launcher that was told to stop must not wait for machines that were not. If its ranks ended
 * well, the others may be stopping too, and their outcome is worth the grace period. */
static int64_t longest_wait_for_peers(const run_job *job) {
    if (!job->stop_signal)
        return -1;
    bool may_succeed = job->failure.status == 0 && job->stop_signal != SIGKILL;
    return LAST_WORDS_MS + (may_succeed ? job->options->grace_seconds * INT64_C(1000) : 0);
}

int run_job_conclude(run_job *job) {
    run_failure remote;
    check_output(job);
    if (job->vacancies > 0 && job->left_to_a_spare.status != 0)
        hold_against_job(job, &job->left_to_a_spare);
    tell_failure(job);
    bool has_success = run_peers_finish(&job->peers, job->has_success, longest_wait_for_peers(job));
    if (run_peers_hear_failure(&job->peers, &remote))
        note_failure(job, &remote, false);
    tell_failure(job);
    return job->failure.status != 0 || has_success ? job->failure.status
                                                   : job->first_forgiven.status;
}
