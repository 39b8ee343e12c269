/* One thread that keeps the UCX workers of all groups moving.
 *
 * UCX moves only when it is polled, and wakes nobody. A worker that nobody polls is armed: the
 * thread then waits on its descriptor. While callers poll a worker, the thread only looks in on it
 * now and then, as waking for each message would cost more than the message. It never waits for a
 * group's lock, and never touches a program's buffer, so no group can hold it up. */
#ifndef MU_HOST_NETWORK_WATCHER_H
#define MU_HOST_NETWORK_WATCHER_H

#include "op/ledger.h"

typedef struct mu_watch {
    mu_ledger *ledger;
    int fd; /* readable when the armed worker has something to do */
    /* With the ledger's lock: polls until nothing moves, and then arms. */
    void (*attend)(void *arg);
    void *arg;
    mu_job *job; /* does the same on a thread that may block */

    /* The watcher's. They start as zero. */
    _Atomic unsigned polls;
    _Atomic unsigned polls_seen;
    _Atomic bool armed;
    int64_t next_look_ns;
    mu_list link;
} mu_watch;

/* These two block. A new watch is not armed. */
muster_status mu_watcher_add(mu_watch *watch);
void mu_watcher_remove(mu_watch *watch);

/* The rest are called with the ledger's lock. */

/* After arming the worker. */
void mu_watcher_note_armed(mu_watch *watch);
void mu_watcher_disarm(mu_watch *watch);

/* UCX need not raise an event for work that it was given after it was armed. */
static inline void mu_watcher_note_work(mu_watch *watch) {
    if (watch->armed)
        mu_watcher_disarm(watch);
}

static inline void mu_watcher_note_poll(mu_watch *watch) {
    unsigned polls = atomic_load_explicit(&watch->polls, memory_order_relaxed);
    atomic_store_explicit(&watch->polls, polls + 1, memory_order_relaxed);
}

#endif
