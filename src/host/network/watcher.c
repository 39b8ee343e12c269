/* UCX moves only when it is polled, and rings no bell. While callers poll it, this thread naps, as
 * waking for each message would cost more than the message. When they sleep or go away, it waits on
 * UCX's descriptor and polls in their place. */
#include "base/clock.h"
#include "base/error.h"
#include "host/network/remote_state.h"

#include <poll.h>

/* What a caller leaves behind in UCX waits for at most two of these. */
enum { NAP_MS = 2 };

static unsigned count_polls(const mu_watcher *watcher) {
    return atomic_load_explicit(&watcher->polls, memory_order_relaxed);
}

static bool has_sleeper(const mu_ledger *ledger) {
    const mu_bell *bell = ledger->bell;
    return bell->word & 1;
}

void mu_watcher_summon(mu_watcher *watcher) {
    if (!atomic_exchange(&watcher->summoned, true))
        mu_event_signal(watcher->wake_fd);
}

void mu_watcher_note_poll(mu_remote *remote, bool moved) {
    mu_watcher *watcher = &remote->watcher;
    atomic_store_explicit(&watcher->polls, count_polls(watcher) + 1, memory_order_relaxed);
    if (moved)
        mu_watcher_note_work(watcher);
    else if (!watcher->watching && has_sleeper(remote->ledger))
        mu_watcher_summon(watcher);
}

/* UCX need not raise an event for work that it was given after it was armed. */
void mu_watcher_note_work(mu_watcher *watcher) {
    if (!watcher->watching)
        return;
    watcher->watching = false;
    mu_event_signal(watcher->wake_fd);
}

/* Returns whether UCX's descriptor is what ended the wait. */
static bool wait_for(mu_watcher *watcher, int ucx_fd, int timeout_ms) {
    struct pollfd fds[] = {{.fd = watcher->wake_fd, .events = POLLIN},
                           {.fd = ucx_fd, .events = POLLIN}};
    poll(fds, MU_LENGTH(fds), timeout_ms);
    if (fds[0].revents)
        mu_event_clear(watcher->wake_fd);
    return fds[1].revents;
}

static void nap_while_others_poll(mu_watcher *watcher, unsigned seen) {
    while (!watcher->summoned && count_polls(watcher) != seen) {
        seen = count_polls(watcher);
        wait_for(watcher, -1, NAP_MS);
    }
}

/* With the lock. Returns the descriptor to wait on, or -1 to look again. */
static int attend(mu_remote *remote) {
    mu_ledger *ledger = remote->ledger;
    bool moved = ledger->host.poll(ledger->host.self);
    remote->watcher.summoned = false;
    if (moved)
        mu_ledger_wake(ledger);
    if (moved || remote->halted)
        return -1;
    int fd = remote->ucx ? mu_ucx_arm(remote->ucx) : remote->watcher.wake_fd;
    remote->watcher.watching = fd >= 0;
    return fd;
}

/* Returns false once the wire has halted. */
static bool take_turn(mu_remote *remote) {
    mu_ledger *ledger = remote->ledger;
    mu_watcher *watcher = &remote->watcher;
    char symptom[sizeof remote->symptom];
    mu_ledger_lock(ledger);
    /* So that its own poll does not summon it. */
    watcher->watching = false;
    watcher->summoned = true;
    int fd = remote->halted ? -1 : attend(remote);
    bool halted = remote->halted;
    unsigned seen = count_polls(watcher);
    memcpy(symptom, remote->symptom, strlen(remote->symptom) + 1);
    mu_ledger_unlock(ledger);
    if (halted)
        return false;
    if (symptom[0])
        mu_ledger_suspect(ledger, MUSTER_ERR_PEER_LOST, "%s", symptom);
    if (fd >= 0 && wait_for(watcher, fd, -1)) {
        watcher->watching = false;
        /* Whoever polled last may have gone to sleep since, trusting this thread to watch. */
        if (has_sleeper(ledger))
            return true;
    }
    nap_while_others_poll(watcher, seen);
    return true;
}

static void *run(void *arg) {
    mu_remote *remote = arg;
    if (!remote->tried_ucx)
        mu_remote_start_ucx(remote);
    while (take_turn(remote)) {
    }
    mu_ledger_release(remote->ledger);
    return NULL;
}

void mu_watcher_start(mu_remote *remote) {
    if (remote->watcher.thread.started)
        return;
    if (mu_thread_start(&remote->watcher.thread, "muster-network", run, remote) == MUSTER_OK)
        mu_ledger_retain(remote->ledger);
    else
        mu_remote_fault(remote, "%s", muster_last_error());
}
