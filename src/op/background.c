#include "op/background.h"

#include "base/error.h"
#include "op/ledger.h"

#define LOOK_EVERY (200 * MU_US)
enum { LOOKS_BEFORE_SLEEP = 100 };
/* A caller wakes the dispatcher just before it stops counting as a driver, which can be too early.
 */
#define LONGEST_SLEEP (50 * MU_MS)

static void dispatch(void *arg);

static struct dispatcher {
    mu_lock lock;
    mu_list groups;
    mu_event_count wakeups;
    mu_job job; /* runs while there are groups */
} dispatcher;

static void reset(void) {
    dispatcher = (struct dispatcher){.job = {.kind = MU_THREAD_DISPATCH, .run = dispatch}};
    mu_list_init(&dispatcher.groups);
}

static void initialise(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
}

static bool needs_thread(const mu_ledger *ledger) {
    return ledger->progress.unattended > 0 && ledger->progress.drivers == 0 &&
           !ledger->background.stopping;
}

/* ---- A group's thread ---- */

static bool needs_no_host_progress(const void *ledger) {
    return !needs_thread(ledger) || !mu_progress_has_unattended_host_work(ledger);
}

static void drive_group(void *arg) {
    mu_ledger *ledger = arg;
    while (needs_thread(ledger)) {
        if (mu_progress_has_unattended_host_work(ledger))
            mu_progress_stand_in(ledger, needs_no_host_progress);
        else
            mu_progress_check_device(ledger);
    }
    if (ledger->progress.unattended > 0)
        mu_background_wake();
}

/* ---- The dispatcher ---- */

static mu_ledger *ledger_at(mu_list *node) {
    return MU_CONTAINER(node, mu_ledger, background.link);
}

/* False if there is no group to look at. */
static bool hand_out_threads(void) {
    mu_lock_take(&dispatcher.lock);
    MU_LIST_EACH(node, &dispatcher.groups) {
        mu_ledger *ledger = ledger_at(node);
        if (needs_thread(ledger) && !mu_job_has_thread(&ledger->background.job))
            mu_job_schedule(&ledger->background.job);
    }
    bool has_groups = !mu_list_empty(&dispatcher.groups);
    mu_lock_drop(&dispatcher.lock);
    return has_groups;
}

/* This clears `listed` and then reads the count. A post goes the other way round, so one of the two
 * sees the other. */
static void drop_idle_groups(void) {
    mu_lock_take(&dispatcher.lock);
    MU_LIST_EACH(node, &dispatcher.groups) {
        mu_ledger *ledger = ledger_at(node);
        ledger->background.listed = false;
        if (ledger->progress.unattended > 0)
            ledger->background.listed = true;
        else
            mu_list_remove(node);
    }
    mu_lock_drop(&dispatcher.lock);
}

/* Returns whether it was woken. */
static bool sleep_until_woken(void) {
    uint32_t ticket = mu_event_count_prepare(&dispatcher.wakeups);
    if (!hand_out_threads())
        return true;
    mu_event_count_wait(&dispatcher.wakeups, ticket, mu_now() + LONGEST_SLEEP);
    return dispatcher.wakeups.word != ticket;
}

static void dispatch(void *arg) {
    (void)arg;
    for (;;) {
        for (int look = 0; look < LOOKS_BEFORE_SLEEP; look++) {
            if (!hand_out_threads())
                return;
            mu_sleep_until(mu_now() + LOOK_EVERY);
        }
        do
            drop_idle_groups();
        while (!sleep_until_woken());
    }
}

/* ---- For the groups ---- */

muster_status mu_background_prepare(mu_ledger *ledger) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (MU_LIKELY(ledger->background.has_threads))
        return MUSTER_OK;
    pthread_once(&once, initialise);
    MU_TRY(mu_pool_prepare(MU_THREAD_DISPATCH));
    MU_TRY(mu_pool_prepare(MU_THREAD_PROGRESS));
    ledger->background.job = mu_ledger_job(ledger, MU_THREAD_PROGRESS, drive_group, ledger);
    ledger->background.has_threads = true;
    return MUSTER_OK;
}

static MU_COLD void add_to_dispatcher(mu_background *background) {
    mu_lock_take(&dispatcher.lock);
    if (!background->listed) {
        background->listed = true;
        mu_list_append(&dispatcher.groups, &background->link);
    }
    mu_lock_drop(&dispatcher.lock);
    mu_job_schedule(&dispatcher.job);
}

void mu_background_note_post(mu_ledger *ledger) {
    /* `unattended` rose by a read-modify-write, which is the fence. */
    if (ledger->progress.unattended > 0) {
        if (MU_UNLIKELY(!ledger->background.listed) && ledger->background.has_threads)
            add_to_dispatcher(&ledger->background);
        mu_event_count_notify_fenced(&dispatcher.wakeups);
    }
    /* The group's thread may be asleep, in the belief that nothing can move. */
    mu_event_count_notify_fenced(ledger->wakeups);
}

void mu_background_wake(void) {
    mu_event_count_notify(&dispatcher.wakeups);
}

static void remove_from_dispatcher(mu_background *background) {
    mu_lock_take(&dispatcher.lock);
    if (background->listed)
        mu_list_remove(&background->link);
    background->listed = false;
    mu_lock_drop(&dispatcher.lock);
    mu_background_wake();
}

void mu_background_stop(mu_ledger *ledger, int64_t deadline) {
    mu_background *background = &ledger->background;
    mu_ledger_lock(ledger);
    background->stopping = true;
    if (background->has_threads)
        remove_from_dispatcher(background);
    background->has_threads = false;
    mu_ledger_unlock(ledger);
    mu_ledger_wake(ledger);
    mu_job_wait(&background->job, deadline);
    while (ledger->progress.drivers > 0 && mu_now() < deadline)
        mu_sleep_until(mu_now() + LOOK_EVERY);
}
