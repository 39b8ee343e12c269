/* What the files of the health layer share. Under the control lock, unless a comment says more. */
#ifndef MU_HEALTH_STATE_H
#define MU_HEALTH_STATE_H

#include "control/control.h"
#include "health/health.h"
#include "health/plane.h"

typedef struct mu_subscription {
    mu_topic_handler *handler;
    void *arg;
} mu_subscription;

struct mu_health {
    mu_ledger *ledger;
    mu_plane *plane; /* NULL unless the group is started and not stopped; then `control` is void */
    mu_control control;
    mu_peer_info *peers; /* fixed, and so readable without the lock, once `met` */
    _Atomic bool met;
    mu_event_count callers; /* wakes the calls that block */
    int failure_fd;
    int failure_fd_users;
    mu_subscription subscriptions[MU_TOPIC_COUNT];

    mu_tree_handler *abort_tree;
    void *abort_tree_arg;

    mu_job worker; /* does all that has to wait for the ledger's lock */
    mu_job dumper;
    bool has_recorded_failure; /* these two are the worker's alone */
    bool has_aborted_tree;
    _Atomic uint32_t dumped;
};

static inline mu_health *mu_health_at(mu_list *in_node) {
    return MU_CONTAINER(mu_control_at(in_node), mu_health, control);
}

/* Takes the lock and reads the clock. Gives NULL, with the lock, unless the group runs. */
static inline mu_control *mu_health_lock(mu_health *health) {
    mu_plane_lock();
    if (!health->plane)
        return NULL;
    mu_plane_read_clock(health->plane);
    return &health->control;
}

/* Lets the node act on what it was given, and drops the lock. */
static inline void mu_health_unlock(mu_health *health) {
    if (health->plane)
        mu_plane_step(health->plane);
    mu_plane_unlock();
}

/* Between those two: waits until `is_over`, or until the deadline on the system's clock. False if
 * the group has stopped. */
bool mu_health_wait(mu_health *health, bool (*is_over)(const mu_control *, const void *arg),
                    const void *arg, int64_t deadline);

muster_lateness mu_lateness_of(const mu_control *control, int rank);

/* ---- bridge.c: between the state machines and the ledger ---- */

void mu_bridge_init(mu_health *health);
/* Returns whether the node has to take another step. */
bool mu_bridge_take_news(mu_health *health);
/* The first `bytes` of the plane's list. */
void mu_bridge_take_deaths(mu_plane *plane, size_t bytes);
/* Without any lock. Fails the ledger now, if the control plane has a verdict. */
void mu_bridge_apply_verdict(mu_health *health);
/* Without any lock. The error of a call that the group's failure or closing has cut short. */
muster_status mu_bridge_report(mu_health *health);

/* ---- ledger_view.c; with the ledger's lock ---- */

mu_calls mu_calls_of(mu_ledger *ledger);
mu_pending mu_pending_of(const mu_op *op, int64_t now);

#endif
