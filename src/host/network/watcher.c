#include "host/network/watcher.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/socket.h"

#include <sys/epoll.h>

/* What a caller leaves behind in UCX waits for at most two of these. */
#define LOOK_EVERY (2 * MU_MS)
enum { MOST_EVENTS = 16 };

static void watch_all(void *arg);

/* A forked child needs no fresh one: while this is in use, it may not start UCX. */
static struct {
    mu_lock membership; /* held while a watch is added or removed, and the thread starts or ends */
    mu_lock lock;
    mu_list watches;
    int epoll_fd;
    int wake_fd;
    _Atomic bool sleeps_until_woken;
    mu_job job;
} watcher = {.membership.level = MU_LOCK_OUTER,
             .lock.level = MU_LOCK_SERVICE,
             .watches = {&watcher.watches, &watcher.watches},
             .epoll_fd = -1,
             .wake_fd = -1,
             .job = {.kind = MU_THREAD_NETWORK, .run = watch_all}};

static bool set_interest(int operation, int fd, uint32_t events) {
    struct epoll_event event = {.events = events, .data.fd = fd};
    return epoll_ctl(watcher.epoll_fd, operation, fd, &event) == 0;
}

void mu_watcher_note_armed(mu_watch *watch) {
    watch->polls_seen = watch->polls;
    watch->armed = true;
    set_interest(EPOLL_CTL_MOD, watch->fd, EPOLLIN | EPOLLONESHOT);
}

void mu_watcher_disarm(mu_watch *watch) {
    watch->armed = false;
    if (watcher.sleeps_until_woken && atomic_exchange(&watcher.sleeps_until_woken, false))
        mu_event_signal(watcher.wake_fd);
}

/* ---- The thread. All with the watcher's lock. ---- */

/* A thread that sleeps on the group polls when it wakes, and arms before it sleeps again. */
static void take_event(mu_watch *watch, int64_t now) {
    watch->armed = false;
    bool has_sleeper = mu_ledger_has_sleeper(watch->ledger);
    if (has_sleeper)
        mu_ledger_wake(watch->ledger);
    watch->next_look_ns = has_sleeper ? now + LOOK_EVERY : now;
}

/* With nothing pending, a poll touches none of the program's memory. */
static bool attend_here(mu_watch *watch) {
    mu_ledger *ledger = watch->ledger;
    if (!mu_lock_try(&ledger->lock))
        return false;
    bool is_idle = mu_list_empty(&ledger->pending);
    if (is_idle)
        watch->attend(watch->arg);
    mu_ledger_unlock(ledger);
    return is_idle;
}

static void look_in_on(mu_watch *watch, int64_t now) {
    unsigned polls = watch->polls;
    if (atomic_exchange(&watch->polls_seen, polls) == polls && !attend_here(watch))
        mu_job_schedule(watch->job);
    watch->next_look_ns = now + LOOK_EVERY;
}

static bool has_event(const struct epoll_event *events, int count, int fd) {
    for (int i = 0; i < count; i++) {
        if (events[i].data.fd == fd)
            return true;
    }
    return false;
}

static void serve(const struct epoll_event *events, int count) {
    int64_t now = mu_now();
    if (has_event(events, count, watcher.wake_fd))
        mu_event_clear(watcher.wake_fd);
    MU_LIST_EACH(node, &watcher.watches) {
        mu_watch *watch = MU_CONTAINER(node, mu_watch, link);
        if (has_event(events, count, watch->fd))
            take_event(watch, now);
        if (!watch->armed && now >= watch->next_look_ns)
            look_in_on(watch, now);
    }
}

/* The flag is set before the watches are read, and mu_watcher_disarm goes the other way round, so
 * one of the two sees the other. */
static int choose_timeout_ms(void) {
    watcher.sleeps_until_woken = true;
    MU_LIST_EACH(node, &watcher.watches) {
        if (!MU_CONTAINER(node, mu_watch, link)->armed) {
            watcher.sleeps_until_woken = false;
            return LOOK_EVERY / MU_MS;
        }
    }
    return -1;
}

static void watch_all(void *arg) {
    (void)arg;
    struct epoll_event events[MOST_EVENTS];
    mu_lock_limit_thread(MU_LOCK_SERVICE);
    mu_lock_take(&watcher.lock);
    while (!mu_list_empty(&watcher.watches)) {
        int timeout_ms = choose_timeout_ms();
        mu_lock_drop(&watcher.lock);
        int count = epoll_wait(watcher.epoll_fd, events, MOST_EVENTS, timeout_ms);
        watcher.sleeps_until_woken = false;
        mu_lock_take(&watcher.lock);
        serve(events, count);
    }
    mu_lock_drop(&watcher.lock);
}

/* ---- Adding and removing. All with the membership lock. ---- */

static muster_status open_descriptors(void) {
    watcher.epoll_fd = mu_fd_track(epoll_create1(EPOLL_CLOEXEC));
    watcher.wake_fd = watcher.epoll_fd < 0 ? -1 : mu_event_open();
    if (watcher.wake_fd < 0 || !set_interest(EPOLL_CTL_ADD, watcher.wake_fd, EPOLLIN))
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot watch UCX");
    return MUSTER_OK;
}

static void stop_if_unused(void) {
    if (!mu_list_empty(&watcher.watches))
        return;
    if (mu_job_is_active(&watcher.job))
        mu_event_signal(watcher.wake_fd);
    mu_job_wait(&watcher.job, MU_NEVER);
    mu_fd_close(&watcher.wake_fd);
    mu_fd_close(&watcher.epoll_fd);
}

static muster_status add(mu_watch *watch) {
    bool is_first = mu_list_empty(&watcher.watches);
    MU_TRY(mu_pool_prepare(MU_THREAD_NETWORK));
    if (is_first)
        MU_TRY(open_descriptors());
    if (!set_interest(EPOLL_CTL_ADD, watch->fd, EPOLLONESHOT))
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot watch UCX");
    mu_lock_take(&watcher.lock);
    mu_list_append(&watcher.watches, &watch->link);
    mu_lock_drop(&watcher.lock);
    if (is_first)
        mu_job_schedule(&watcher.job);
    else
        mu_event_signal(watcher.wake_fd);
    return MUSTER_OK;
}

muster_status mu_watcher_add(mu_watch *watch) {
    mu_lock_take(&watcher.membership);
    muster_status status = add(watch);
    stop_if_unused();
    mu_lock_drop(&watcher.membership);
    return status;
}

void mu_watcher_remove(mu_watch *watch) {
    mu_lock_take(&watcher.membership);
    mu_lock_take(&watcher.lock);
    mu_list_remove(&watch->link);
    mu_lock_drop(&watcher.lock);
    set_interest(EPOLL_CTL_DEL, watch->fd, 0);
    stop_if_unused();
    mu_lock_drop(&watcher.membership);
}
