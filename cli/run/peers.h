/* What the launchers of a running job tell each other through the store.
 *
 * Each one writes its state ten times a second. Node 0 reads them all and writes the state of the
 * whole job as its own, which the others read. A launcher whose state stops changing is silent, and
 * after a time lost. Every request can be repeated, so one that fails is made again in the next
 * round. A thread does all this, so that a slow store never holds up the supervision of the ranks.
 *
 * With one machine there is no thread, and the functions answer for that machine alone. */
#ifndef CLI_RUN_PEERS_H
#define CLI_RUN_PEERS_H

#include "run/cluster.h"
#include "run/reports.h"

#include <pthread.h>
#include <stdatomic.h>

/* A failure that one thread writes once, and another reads. */
typedef struct run_shared_failure {
    run_failure failure;
    atomic_bool is_set;
} run_shared_failure;

typedef struct run_peers {
    const run_cluster *cluster;
    pthread_t thread;
    bool is_started;
    struct run_peer *watched; /* by node rank */

    /* From the supervisor to the thread. */
    atomic_bool is_idle;
    atomic_bool has_success;
    atomic_bool is_finished;
    atomic_bool must_stop;
    run_shared_failure own_failure;
    int outgoing_reports[2]; /* a pipe, as are the two below */

    /* From the thread to the supervisor. */
    atomic_bool is_cut_off;
    atomic_bool others_are_idle;
    atomic_bool others_have_success;
    atomic_bool is_done;
    run_shared_failure first_failure;
    int incoming_reports[2];
    int notices[2];
} run_peers;

bool run_peers_start(run_peers *peers, const run_cluster *cluster);
/* Prints which launchers have fallen silent or come back since the last call. */
void run_peers_print_notices(run_peers *peers);
/* Only the first call counts. */
void run_peers_tell_failure(run_peers *peers, const run_failure *failure);
/* Gives the first failure that any launcher has told of, if there is one. */
bool run_peers_hear_failure(run_peers *peers, run_failure *failure);
void run_peers_tell_report(run_peers *peers, const run_report *report);
/* Gives the next report that any launcher has told of, if there is one. */
bool run_peers_hear_report(run_peers *peers, run_report *report);
/* Says whether this machine is without members of the job, and gives whether all are. */
bool run_peers_are_idle(run_peers *peers, bool is_idle_here);
/* Once this machine's ranks have ended, waits until the job's outcome is known, or for `most_ms`
 * (-1: no limit). Node 0 also waits for the others to leave. Gives whether a rank has succeeded on
 * any machine. */
bool run_peers_finish(run_peers *peers, bool has_success, int64_t most_ms);

#endif
