#include "health/children.h"

#include "base/error.h"
#include "health/state.h"

#include <stdlib.h>

static int64_t deadline_of(const mu_control *control, int64_t posted_ns, int64_t timeout_ns) {
    return MU_MIN(mu_run_clock_at(&control->node->clock, posted_ns) + timeout_ns, MU_NEVER);
}

/* ---- Shrink ---- */

static bool has_shrunk(const mu_control *control, const void *unused) {
    (void)unused;
    return control->shrink.state != MU_SHRINK_RUNNING;
}

/* Ranks that never met have no child, and their shrink fails. */
static muster_status open_for_shrink(mu_health *health, mu_local_endpoint *endpoint) {
    const mu_control *control = mu_health_lock(health);
    bool is_idle = !control || control->shrink.state == MU_SHRINK_IDLE;
    uint64_t round = control ? control->shrink.agreement.round : 0;
    bool met = control && control->met;
    mu_plane_unlock();
    if (!is_idle)
        return mu_error(MUSTER_ERR_INVALID, "an earlier shrink of it is running, or has failed");
    return met ? mu_local_endpoint_open_child(endpoint, health, MU_CHILD_OF_SHRINK, round)
               : MUSTER_OK;
}

muster_status mu_health_shrink(mu_health *health, int min_size, int64_t called_ns,
                               mu_local_endpoint *endpoint, int *ranks, int *count) {
    char reason[MU_ERROR_CAPACITY];
    mu_text text = MU_TEXT(reason);
    muster_status status = MUSTER_ERR_ABORTED;
    MU_TRY(open_for_shrink(health, endpoint));
    mu_control *control = mu_health_lock(health);
    if (control)
        mu_shrink_start(control, endpoint->plane != NULL,
                        deadline_of(control, called_ns, health->ledger->timeout_ns));
    if (control && mu_health_wait(health, has_shrunk, NULL, MU_NEVER) && !control->closed)
        status = mu_shrink_finish(control, min_size, ranks, count, &text);
    else
        mu_text_add(&text, "another thread has closed it");
    mu_plane_unlock();
    mu_bridge_apply_verdict(health);
    return status == MUSTER_OK ? status : mu_error(status, "%s", reason);
}

/* ---- Split and grow ---- */

static bool is_change_idle(const mu_control *control, const void *unused) {
    (void)unused;
    return control->change.state == MU_CHANGE_IDLE;
}

static bool is_change_over(const mu_control *control, const void *unused) {
    (void)unused;
    return mu_change_is_over(&control->change);
}

/* With the lock, which it drops. Returns whether the change has completed. */
static bool finish_change(mu_health *health) {
    bool completed = health->plane && mu_change_finish(&health->control);
    mu_health_unlock(health);
    return completed;
}

void mu_health_abandon_grow(mu_health *health) {
    mu_health_lock(health);
    finish_change(health);
}

/* `endpoint` is NULL for a rank that gets no child. */
static muster_status begin_change(mu_health *health, mu_local_endpoint *endpoint) {
    mu_control *control = mu_health_lock(health);
    bool can_begin =
        control && mu_health_wait(health, is_change_idle, NULL, MU_NEVER) && control->met;
    uint64_t number = can_begin ? mu_change_call(control) : 0;
    mu_plane_unlock();
    if (!can_begin)
        return mu_bridge_report(health);
    muster_status status =
        endpoint ? mu_local_endpoint_open_child(endpoint, health, MU_CHILD_OF_CHANGE, number)
                 : MUSTER_OK;
    if (status != MUSTER_OK)
        mu_health_abandon_grow(health);
    return status;
}

muster_status mu_health_begin_grow(mu_health *health, mu_local_endpoint *endpoint) {
    return begin_change(health, endpoint);
}

static muster_status gather_choices(mu_health *health, const mu_op *op, mu_split_choice own,
                                    mu_local_endpoint *endpoint, mu_split_choice *all) {
    MU_TRY(begin_change(health, own.color == MUSTER_NO_COLOR ? NULL : endpoint));
    mu_control *control = mu_health_lock(health);
    if (control) {
        mu_change_split(control, &own, all, deadline_of(control, op->posted_ns, op->timeout_ns));
        mu_health_wait(health, is_change_over, NULL, MU_NEVER);
    }
    return finish_change(health) ? MUSTER_OK : mu_bridge_report(health);
}

muster_status mu_health_split(mu_health *health, const mu_op *op, int color, int key,
                              mu_local_endpoint *endpoint, int *ranks, int *count) {
    int size = health->ledger->size;
    mu_split_choice *all = calloc(size, sizeof *all);
    if (!all)
        return mu_out_of_memory();
    muster_status status =
        gather_choices(health, op, (mu_split_choice){.color = color, .key = key}, endpoint, all);
    if (status == MUSTER_OK && color != MUSTER_NO_COLOR)
        *count = mu_split_members(all, size, color, ranks);
    free(all);
    return status;
}

muster_status mu_health_grow(mu_health *health, const mu_op *op, mu_peer_info *joiners,
                             int *count) {
    mu_control *control = mu_health_lock(health);
    bool fits = false;
    if (control) {
        mu_change_grow(control, deadline_of(control, op->posted_ns, op->timeout_ns));
        if (control->rank == 0)
            mu_change_name_joiners(control, joiners, *count);
        fits = mu_health_wait(health, is_change_over, NULL, MU_NEVER) &&
               control->change.joiners.length <= *count * sizeof *joiners;
    }
    *count = fits ? (int)(control->change.joiners.length / sizeof *joiners) : 0;
    if (*count > 0)
        memcpy(joiners, control->change.joiners.data, *count * sizeof *joiners);
    if (!finish_change(health))
        return mu_bridge_report(health);
    return fits ? MUSTER_OK : mu_error(MUSTER_ERR_MISMATCH, "rank 0 named too many joiners");
}

bool mu_health_await_admission(mu_health *health, int old_size, int64_t deadline) {
    mu_control *control = mu_health_lock(health);
    if (control) {
        mu_change_await_admission(control, old_size, deadline_of(control, deadline, 0));
        mu_health_wait(health, is_change_over, NULL, MU_NEVER);
    }
    return finish_change(health);
}

uint64_t mu_health_changes(const mu_health *health) {
    mu_plane_lock();
    const mu_change *change = &health->control.change;
    /* A count that began during a grow could include those that it takes in. */
    uint64_t changes = change->state == MU_CHANGE_IDLE ? change->number : UINT64_MAX;
    mu_plane_unlock();
    return changes;
}

void mu_health_tell_joiners(mu_health *health, uint64_t changes, int count) {
    mu_control *control = mu_health_lock(health);
    if (control)
        mu_change_tell_waiting(control, changes, count);
    mu_health_unlock(health);
}

int mu_health_joiners(const mu_health *health) {
    mu_plane_lock();
    int count = mu_change_waiting(&health->control.change);
    mu_plane_unlock();
    return count;
}
