/* The job's store, and how the launchers of its machines meet there. */
#ifndef CLI_RUN_CLUSTER_H
#define CLI_RUN_CLUSTER_H

#include "run/options.h"

#include <muster.h>

/* Once the job runs, the longest that a request to another machine's store takes to fail. */
enum { RUN_REQUEST_MS = 1000 };

typedef struct run_failure {
    int status; /* 0: none */
    char text[256];
} run_failure;

typedef struct run_key {
    char text[80];
} run_key;

typedef struct run_cluster {
    const run_options *options;
    muster_store *store;
    muster_store *running_store; /* takes the place of `store` once the job has formed */
    char host[256];
    int port;
    int64_t job_id;
    int first_rank; /* on this machine */
    int world_size;
    int spares_before; /* those of the machines that came earlier */
    bool has_spares;   /* on any machine */
    bool is_cut_off;   /* while forming */
} run_cluster;

/* Hosts or reaches the store, waits for all machines and numbers their ranks. */
bool run_cluster_form(run_cluster *cluster, const run_options *options);
void run_cluster_close(run_cluster *cluster);
/* A process's RANK. The spares of all machines are numbered on from the last rank. */
int run_cluster_rank(const run_cluster *cluster, int local_rank);

/* A key of this job alone: a launcher that tries again may reach a later job's store at the same
 * address. */
run_key run_cluster_key(const run_cluster *cluster, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Gives MUSTER_PENDING if the key is absent. */
muster_status run_cluster_fetch(const run_cluster *cluster, run_key key, char *text,
                                size_t capacity);
muster_status run_cluster_set_if_absent(const run_cluster *cluster, run_key key, const char *text);
/* The store keeps the first failure that is written. */
muster_status run_cluster_write_failure(const run_cluster *cluster, const run_failure *failure);
/* Gives MUSTER_PENDING if there is none. */
muster_status run_cluster_read_failure(const run_cluster *cluster, run_failure *failure);
/* Whether muster_group_join has succeeded in this replacement. */
bool run_cluster_has_joined(const run_cluster *cluster, int rank, int restart_count);

#endif
