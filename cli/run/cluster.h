/* The job's store, and what the launchers of its machines tell each other through it. With one
 * machine there is nobody to tell. A launcher that loses the store carries on alone. */
#ifndef CLI_RUN_CLUSTER_H
#define CLI_RUN_CLUSTER_H

#include "run/options.h"

#include <muster.h>

typedef struct run_failure {
    int status; /* 0: none */
    char text[256];
} run_failure;

typedef struct run_cluster {
    const run_options *options;
    muster_store *store;
    char host[256];
    int port;
    int first_rank; /* on this machine */
    int world_size;
    bool is_idle;
    bool is_cut_off;
} run_cluster;

/* Hosts or reaches the store, waits for all machines and numbers their ranks. */
bool run_cluster_form(run_cluster *cluster, const run_options *options);
void run_cluster_close(run_cluster *cluster);

/* Whether muster_group_join has succeeded in this replacement. */
bool run_cluster_has_joined(run_cluster *cluster, int rank, int restart_count);
/* Says whether this machine is without members of the job, and gives whether all are. */
bool run_cluster_is_idle(run_cluster *cluster, bool is_idle_here);
void run_cluster_tell_failure(run_cluster *cluster, const run_failure *failure);
/* To be called a few times a second: shows that this launcher lives, and looks for a failure. */
bool run_cluster_hear_failure(run_cluster *cluster, run_failure *failure);
/* Machine 0 keeps the store up for the others while they live, and for at most `most_ms` (-1: no
 * limit). `failure` gets what they report meanwhile. */
void run_cluster_finish(run_cluster *cluster, int most_ms, run_failure *failure);

#endif
