/* Starting one rank. */
#ifndef CLI_RUN_SPAWN_H
#define CLI_RUN_SPAWN_H

#include "run/cluster.h"
#include "run/cores.h"
#include "run/relay.h"
#include "run/reports.h"

#include <signal.h>
#include <sys/resource.h>

typedef struct run_spawner {
    const run_options *options;
    const run_cluster *cluster;
    run_relay relay;
    run_reports reports;
    run_cores cores;
    sigset_t signal_mask; /* for the ranks, which get both as the launcher got them */
    struct rlimit descriptors;
    int *exec_failures; /* an errno for each rank, shared with the children until they exec */
} run_spawner;

/* Also raises this process's limit on descriptors, since the store needs one for each rank. */
bool run_spawner_open(run_spawner *spawner, const run_options *options, const run_cluster *cluster,
                      const sigset_t *signal_mask);
/* The rank leads a process group of its own. Gives -1 and errno on failure. */
pid_t run_spawn(run_spawner *spawner, int local_rank, int restart_count);

#endif
