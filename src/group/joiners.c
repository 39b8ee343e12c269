#include "base/log.h"
#include "group/group.h"

#include <poll.h>

#define LOOK_EVERY (20 * MU_MS)
/* A job goes on without its store, so that is no error, but it is asked less often. */
#define RETRY_EVERY MU_SECOND
#define TIME_TO_ANSWER (5 * MU_SECOND)

static int64_t look(muster_group *group) {
    const mu_joiner_watch *watch = &group->joiner_watch;
    int64_t waiting = 0;
    uint64_t changes = mu_health_changes(group->health);
    mu_wait_limit limit = {.deadline = mu_now() + TIME_TO_ANSWER, .cancel_fd = watch->stop_fd};
    muster_status status = mu_rendezvous_count_applications(watch->rendezvous, limit, &waiting);
    mu_health_tell_joiners(group->health, changes, (int)MU_MIN(waiting, MU_MOST_GROWN_RANKS));
    return status == MUSTER_OK ? LOOK_EVERY : RETRY_EVERY;
}

static void *run(void *arg) {
    muster_group *group = arg;
    mu_joiner_watch *watch = &group->joiner_watch;
    while (!mu_ledger_failure(&group->ledger) &&
           !mu_socket_wait(watch->stop_fd, POLLIN, mu_now() + look(group), -1)) {
    }
    mu_ledger_release(&group->ledger);
    return NULL;
}

static muster_status start(muster_group *group) {
    mu_joiner_watch *watch = &group->joiner_watch;
    MU_TRY(mu_rendezvous_copy(group->rendezvous, &watch->rendezvous));
    watch->stop_fd = mu_event_open();
    if (watch->stop_fd < 0)
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot create an eventfd");
    mu_ledger_retain(&group->ledger);
    muster_status status = mu_thread_start(&watch->thread, "muster-joiners", run, group);
    if (status != MUSTER_OK)
        mu_ledger_release(&group->ledger);
    return status;
}

void mu_joiner_watch_stop(mu_joiner_watch *watch, int64_t deadline) {
    if (!watch->rendezvous)
        return;
    if (watch->thread.started)
        mu_event_signal(watch->stop_fd);
    if (!mu_thread_join_until(&watch->thread, deadline))
        return; /* it is stuck in a file system, and still needs these */
    mu_fd_close(&watch->stop_fd);
    mu_rendezvous_release(watch->rendezvous);
}

int muster_group_joiners(muster_group *group) {
    if (mu_group_check(group) != MUSTER_OK)
        return -1;
    MU_GROUP_KEEP(group);
    mu_ledger *ledger = &group->ledger;
    muster_status status = MUSTER_OK;
    mu_ledger_lock(ledger);
    if (ledger->rank == 0 && ledger->formed && !ledger->peers && !group->joiner_watch.rendezvous &&
        mu_group_takes_operations(group))
        status = start(group);
    mu_ledger_unlock(ledger);
    if (status != MUSTER_OK)
        mu_ledger_fail_here(ledger, status);
    return mu_health_joiners(group->health);
}
