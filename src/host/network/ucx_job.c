/* All that a group does with UCX and that can block: starting its worker, and destroying it. One
 * job does both, without the ledger's lock, so they cannot overlap. */
#include "base/error.h"
#include "host/network/remote_state.h"

#include <stdio.h>

/* An error waits this long for a start that is under way, in case the program exits at once. */
#define TIME_TO_START MU_SECOND
enum { MOST_POLLS_AT_ONCE = 256 };

bool mu_remote_arm(mu_remote *remote) {
    if (!mu_ucx_arm(remote->ucx))
        return false;
    mu_watcher_note_armed(&remote->watch);
    return true;
}

/* If it gives up before the worker is armed, the watcher comes back. */
static void attend(void *arg) {
    mu_remote *remote = arg;
    mu_ledger *ledger = remote->ledger;
    for (int poll = 0; poll < MOST_POLLS_AT_ONCE && !remote->halted; poll++) {
        if (ledger->host.poll(ledger->host.self))
            mu_ledger_wake(ledger);
        else if (!remote->ucx || remote->watch.armed || mu_remote_arm(remote))
            return;
        if (ledger->lock.waiters)
            return;
    }
}

static muster_status open_watched(mu_remote *remote, mu_ucx **ucx) {
    mu_ledger *ledger = remote->ledger;
    MU_TRY(mu_ucx_open(ledger, &mu_health_peer(remote->health, ledger->rank)->address,
                       remote->events, ucx));
    remote->watch.fd = mu_ucx_event_fd(*ucx);
    muster_status status = mu_watcher_add(&remote->watch);
    if (status != MUSTER_OK) {
        mu_ucx_close(*ucx);
        *ucx = NULL;
    }
    return status;
}

/* These three are called with the lock, and may drop it meanwhile. */

static void start_ucx(mu_remote *remote) {
    mu_ledger *ledger = remote->ledger;
    mu_ucx *ucx = NULL;
    mu_ledger_unlock(ledger);
    muster_status status = open_watched(remote, &ucx);
    mu_ledger_lock(ledger);
    remote->ucx_state = MU_UCX_TRIED;
    if (status != MUSTER_OK)
        snprintf(remote->start_error, sizeof remote->start_error, "on rank %d, %s",
                 mu_ledger_own_job_rank(ledger), muster_last_error());
    *(remote->halted ? &remote->stopped_ucx : &remote->ucx) = ucx;
    for (int rank = 0; rank < ledger->size && !remote->halted; rank++) {
        if (remote->peers[rank].wanted)
            mu_handshake_start(remote, rank);
    }
}

static void report_symptom(mu_remote *remote) {
    mu_ledger_unlock(remote->ledger);
    mu_ledger_suspect(remote->ledger, MUSTER_ERR_PEER_LOST, "%s", remote->symptom);
    mu_ledger_lock(remote->ledger);
}

static void destroy_ucx(mu_remote *remote) {
    mu_ucx *ucx = remote->stopped_ucx;
    mu_ledger_unlock(remote->ledger);
    mu_watcher_remove(&remote->watch);
    mu_ucx_close(ucx);
    mu_ledger_lock(remote->ledger);
    remote->stopped_ucx = NULL;
}

static void run(void *arg) {
    mu_remote *remote = arg;
    mu_ledger_lock(remote->ledger);
    if (remote->ucx_state == MU_UCX_WANTED && !remote->halted)
        start_ucx(remote);
    attend(remote);
    if (remote->symptom[0] && !remote->halted)
        report_symptom(remote);
    if (remote->stopped_ucx)
        destroy_ucx(remote);
    mu_ledger_unlock(remote->ledger);
}

muster_status mu_ucx_job_init(mu_remote *remote) {
    remote->job = mu_ledger_job(remote->ledger, MU_THREAD_WORKER, run, remote);
    remote->watch =
        (mu_watch){.ledger = remote->ledger, .attend = attend, .arg = remote, .job = &remote->job};
    return mu_pool_prepare(MU_THREAD_WORKER);
}

void mu_ucx_job_start(mu_remote *remote) {
    if (remote->ucx_state != MU_UCX_UNUSED)
        return;
    remote->ucx_state = MU_UCX_WANTED;
    mu_job_schedule(&remote->job);
}

void mu_remote_halt(mu_remote *remote) {
    remote->halted = true;
    if (!remote->ucx)
        return;
    remote->stopped_ucx = remote->ucx;
    remote->ucx = NULL;
    mu_job_schedule(&remote->job);
}

void mu_remote_await_halt(mu_remote *remote) {
    mu_ledger_lock(remote->ledger);
    bool halted = remote->halted;
    bool may_hold_buffers = remote->stopped_ucx;
    mu_ledger_unlock(remote->ledger);
    if (halted)
        mu_job_wait(&remote->job, may_hold_buffers ? MU_NEVER : mu_now() + TIME_TO_START);
}
