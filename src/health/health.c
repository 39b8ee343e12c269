/* A group's part in the control plane from start to stop, and its messages. */
#include "base/error.h"
#include "base/fork.h"
#include "health/state.h"

#include <stdlib.h>

/* A rank that closes waits this long for its peers to acknowledge that. */
#define PARTING_TIME (200 * MU_MS)
#define TIME_FOR_JOBS (2 * MU_SECOND)

muster_status mu_health_create(mu_ledger *ledger, mu_health **health) {
    mu_health *self = *health = calloc(1, sizeof *self);
    if (!self)
        return mu_out_of_memory();
    self->ledger = ledger;
    self->failure_fd = -1;
    self->peers = calloc(ledger->size, sizeof *self->peers);
    if (!self->peers)
        return mu_out_of_memory();
    MU_TRY(mu_health_hold_failure_fd(self));
    mu_bridge_init(self);
    return MUSTER_OK;
}

muster_status mu_health_start(mu_health *health) {
    const mu_ledger *ledger = health->ledger;
    mu_plane *plane = NULL;
    MU_TRY(mu_pool_prepare(MU_THREAD_WORKER));
    MU_TRY(mu_plane_enter(&plane));
    mu_plane_lock();
    health->plane = plane;
    health->control = (mu_control){.node = &plane->node,
                                   .rank = ledger->rank,
                                   .size = ledger->size,
                                   .liveness_ns = mu_ms_to_ns(ledger->settings.liveness_ms),
                                   .peers = health->peers};
    mu_control_init(&health->control);
    mu_plane_unlock();
    return MUSTER_OK;
}

bool mu_health_wait(mu_health *health, bool (*is_over)(const mu_control *, const void *arg),
                    const void *arg, int64_t deadline) {
    while (health->plane) {
        mu_plane_step(health->plane);
        if (is_over(&health->control, arg) || mu_now() >= deadline)
            return true;
        uint32_t ticket = mu_event_count_prepare(&health->callers);
        mu_plane_unlock();
        mu_event_count_wait(&health->callers, ticket, deadline);
        mu_health_lock(health);
    }
    return false;
}

static bool is_drained(const mu_control *control, const void *unused) {
    (void)unused;
    return mu_links_are_drained(control);
}

void mu_health_stop(mu_health *health) {
    mu_plane *plane = health ? health->plane : NULL;
    if (!plane)
        return;
    mu_ledger_lock(health->ledger);
    uint64_t collectives = health->ledger->collectives_posted;
    mu_ledger_unlock(health->ledger);
    mu_health_lock(health);
    mu_control_close(&health->control, collectives);
    mu_health_wait(health, is_drained, NULL, mu_now() + PARTING_TIME);
    mu_control_free(&health->control);
    health->plane = NULL;
    mu_event_count_notify(&health->callers);
    mu_plane_step(plane);
    mu_plane_unlock();
    int64_t deadline = mu_now() + TIME_FOR_JOBS;
    mu_job_wait(&health->worker, deadline);
    mu_job_wait(&health->dumper, deadline);
    mu_plane_leave(plane);
}

void mu_health_destroy(mu_health *health) {
    if (!health)
        return;
    mu_fd_close(&health->failure_fd);
    free(health->peers);
    free(health);
}

/* ---- The failure's descriptor ---- */

int mu_health_failure_fd(const mu_health *health) {
    return health->failure_fd;
}

muster_status mu_health_hold_failure_fd(mu_health *health) {
    mu_plane_lock();
    if (health->failure_fd < 0)
        health->failure_fd = mu_event_open();
    muster_status status = health->failure_fd < 0
                               ? mu_error_errno(MUSTER_ERR_SYSTEM, "cannot create an eventfd")
                               : MUSTER_OK;
    health->failure_fd_users += status == MUSTER_OK;
    if (status == MUSTER_OK && mu_ledger_failure(health->ledger))
        mu_event_signal(health->failure_fd);
    mu_plane_unlock();
    return status;
}

void mu_health_release_failure_fd(mu_health *health) {
    mu_plane_lock();
    if (--health->failure_fd_users == 0)
        mu_fd_close(&health->failure_fd);
    mu_plane_unlock();
}

/* ---- The ranks ---- */

const mu_peer_info *mu_health_peer(const mu_health *health, int rank) {
    return &health->peers[rank];
}

mu_peer_info mu_health_own_info(mu_health *health) {
    mu_plane_lock();
    mu_peer_info own = health->peers[health->ledger->rank];
    mu_plane_unlock();
    return own;
}

void mu_health_set_job_ranks(mu_health *health, const int *job_ranks) {
    mu_plane_lock();
    health->control.job_ranks = job_ranks;
    mu_plane_unlock();
}

bool mu_health_is_gone(const mu_health *health, int rank) {
    mu_plane_lock();
    bool is_gone = !health->plane || mu_members_is_gone(&health->control, rank);
    mu_plane_unlock();
    return is_gone;
}

bool mu_health_is_any_gone(const mu_health *health) {
    return health->control.members.any_gone;
}

void mu_health_set_informed(mu_health *health, int level) {
    mu_control *control = mu_health_lock(health);
    if (control)
        mu_informed_raise(control, level);
    mu_health_unlock(health);
}

int mu_health_least_informed(const mu_health *health) {
    mu_plane_lock();
    int least = health->plane ? mu_informed_least(&health->control) : MU_FULLY_INFORMED;
    mu_plane_unlock();
    return least;
}

void mu_health_abort_tree(mu_health *health, const mu_verdict *cause) {
    mu_control *control = mu_health_lock(health);
    if (control)
        mu_control_abort_tree(control, cause);
    mu_health_unlock(health);
}

void mu_health_on_tree_abort(mu_health *health, mu_tree_handler *handler, void *arg) {
    health->abort_tree = handler;
    health->abort_tree_arg = arg;
}

/* ---- Stragglers ---- */

int mu_health_straggler(const mu_health *health) {
    mu_plane_lock();
    int straggler = health->plane ? health->control.stragglers.tally.straggler : -1;
    mu_plane_unlock();
    return straggler;
}

muster_lateness mu_lateness_of(const mu_control *control, int rank) {
    const mu_tally *tally = &control->stragglers.tally;
    if (!tally->ranks)
        return (muster_lateness){0};
    return (muster_lateness){tally->compared, tally->ranks[rank].times_last,
                             tally->ranks[rank].cost_ns,
                             rank == tally->straggler ? tally->share : 0};
}

muster_lateness mu_health_lateness(const mu_health *health, int rank) {
    mu_plane_lock();
    muster_lateness lateness =
        health->plane ? mu_lateness_of(&health->control, rank) : (muster_lateness){0};
    mu_plane_unlock();
    return lateness;
}

/* ---- Topics ---- */

void mu_health_subscribe(mu_health *health, mu_topic topic, mu_topic_handler *handler, void *arg) {
    mu_control *control = mu_health_lock(health);
    health->subscriptions[topic] = (mu_subscription){handler, arg};
    if (control && !mu_list_empty(&control->mailbox.topics[topic]))
        control->news |= MU_NEWS_FOR_BACKENDS;
    mu_health_unlock(health);
}

void mu_health_send(mu_health *health, int peer, mu_topic topic, const void *data, size_t length) {
    mu_control *control = mu_health_lock(health);
    if (control)
        mu_mailbox_send(control, peer, topic, data, length);
    mu_health_unlock(health);
}
