/* This machine's ranks: what follows when one ends, and how the job comes out. */
#ifndef CLI_RUN_JOB_H
#define CLI_RUN_JOB_H

#include "run/peers.h"
#include "run/spawn.h"
#include "run/suspect.h"

typedef struct run_rank {
    pid_t pid; /* 0: not running */
    int restart_count;
    bool is_member; /* not a replacement that has yet to join */
    run_suspect suspect;
} run_rank;

typedef struct run_job {
    const run_options *options;
    run_cluster cluster;
    run_peers peers;
    run_spawner spawner;
    run_rank ranks[RUN_MOST_RANKS];
    int running;
    int restarts_used;
    int vacancies; /* members that failed, less replacements that joined */
    bool has_success;
    bool has_lost_output;
    bool is_suspended;
    int64_t over_since; /* since when no machine has had a member of the job; 0: one has */

    run_failure failure; /* the one that decides the exit status */
    run_failure first_forgiven;
    run_failure left_to_a_spare; /* is forgiven only if no vacancy remains */
    int64_t failed_at;
    bool failure_is_a_kill;
    bool is_failure_told;

    int stop_signal; /* the first that the launcher was sent */
    bool is_stopping;
    int64_t stopping_since;
} run_job;

void run_job_start(run_job *job);
/* `first` is the child that is known to have ended first, or 0. */
void run_job_reap(run_job *job, pid_t first);
void run_job_signal(const run_job *job, int signal_number);
void run_job_suspend(run_job *job);
void run_job_resume(run_job *job);
/* Passes the signal on, and kills the ranks that outlast the grace period. */
void run_job_stop(run_job *job, int signal_number);
/* Does what is due. Gives the milliseconds until it should be called again, or -1. */
int run_job_tick(run_job *job);
/* Once the ranks have ended: reports what is unreported and gives the exit status. */
int run_job_conclude(run_job *job);

#endif
