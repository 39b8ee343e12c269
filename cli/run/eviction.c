#include "run/eviction.h"

#include "run/system.h"

#include <unistd.h>

/* The process that uses muster may be a descendant of the rank, as under a wrapper script. */
static run_rank *rank_of(run_job *job, pid_t pid) {
    for (; pid > 1 && pid != getpid(); pid = run_read_process(pid).parent) {
        pid_t group = getpgid(pid);
        for (int i = 0; i < run_count_processes(job->options); i++) {
            if (job->ranks[i].pid > 0 && (job->ranks[i].pid == pid || job->ranks[i].pid == group))
                return &job->ranks[i];
        }
    }
    return NULL;
}

static void accuse(run_job *job, const run_report *report) {
    pid_t pid = run_report_local_pid(report);
    run_rank *rank = rank_of(job, pid);
    /* Many ranks may report the same one, and must not put off its examination. */
    if (rank && (rank->suspect.pid != pid || (rank->suspect.found_at && !rank->suspect.put_out_at)))
        run_suspect_accuse(&rank->suspect, pid);
}

void run_eviction_take_reports(run_job *job) {
    run_report report;
    while (run_reports_take(&job->spawner.reports, &report)) {
        accuse(job, &report);
        run_peers_tell_report(&job->peers, &report);
    }
    while (run_peers_hear_report(&job->peers, &report))
        accuse(job, &report);
}

/* A rank that still runs gets the grace period to end by itself. Without --keep-going its death
 * would stop the others, so it is left alone until they have ended. */
static bool is_due(const run_job *job, const run_suspect *suspect) {
    int64_t grace_ms = job->options->grace_seconds * INT64_C(1000);
    if (suspect->put_out_at == 0)
        return false;
    if (job->options->keep_going)
        return suspect->finding == RUN_FROZEN ||
               suspect->found_at - suspect->put_out_at >= grace_ms;
    return job->over_since != 0 && suspect->found_at - job->over_since >= grace_ms;
}

static void evict(run_job *job, int local_rank) {
    run_rank *rank = &job->ranks[local_rank];
    run_say("killing rank %d (pid %d), which the job has put out and which %s",
            run_cluster_rank(&job->cluster, local_rank), rank->pid,
            rank->suspect.finding == RUN_FROZEN ? "is frozen" : "does not end");
    /* The rank goes first: a wrapper that saw its child die would exit with a failure of its own.
     */
    kill(rank->pid, SIGKILL);
    kill(rank->suspect.pid, SIGKILL);
    rank->suspect = (run_suspect){0};
}

bool run_eviction_tick(run_job *job) {
    bool has_suspect = false;
    run_eviction_take_reports(job);
    if (job->is_suspended || job->is_stopping)
        return false;
    for (int i = 0; i < run_count_processes(job->options); i++) {
        run_suspect *suspect = &job->ranks[i].suspect;
        run_suspect_tick(suspect);
        if (is_due(job, suspect))
            evict(job, i);
        has_suspect |= suspect->pid != 0;
    }
    return has_suspect;
}

void run_eviction_restart(run_job *job) {
    for (int i = 0; i < run_count_processes(job->options); i++) {
        run_suspect *suspect = &job->ranks[i].suspect;
        if (suspect->pid != 0)
            run_suspect_accuse(suspect, suspect->pid);
    }
}
