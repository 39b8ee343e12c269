#include "base/pool.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/lock.h"
#include "base/thread.h"

#include <stdlib.h>
#include <string.h>

/* A spare thread waits this long for another job. */
#define IDLE_TIME (100 * MU_MS)
/* The last user waits this long for the process's own jobs, which are about to end. */
#define TIME_TO_DRAIN (200 * MU_MS)
#define TIME_TO_EXIT (2 * MU_SECOND)

enum { JOB_IDLE, JOB_WAITS_FOR_THREAD, JOB_ON_THREAD, JOB_RUNS, JOB_RUNS_AGAIN };

static const char *const names[MU_THREAD_KIND_COUNT] = {[MU_THREAD_WORKER] = "muster-worker",
                                                        [MU_THREAD_PROGRESS] = "muster-progress",
                                                        [MU_THREAD_DISPATCH] = "muster-dispatch",
                                                        [MU_THREAD_CALLBACK] = "muster-callback",
                                                        [MU_THREAD_NETWORK] = "muster-network",
                                                        [MU_THREAD_SENTINEL] = "muster-sentinel",
                                                        [MU_THREAD_LOG] = "muster-log",
                                                        [MU_THREAD_LANE] = "muster-lane",
                                                        [MU_THREAD_IPC] = "muster-ipc"};

/* It lives on its thread's stack. */
typedef struct idle_thread {
    mu_list link;
    pthread_t id;
    mu_event_count wakeups;
    mu_job *job;
    bool dismissed; /* by somebody who will join it */
} idle_thread;

typedef struct thread_set {
    int count;
    int busy;        /* those that are not idle */
    int starting;    /* those that have yet to look at the backlog */
    mu_list idle;    /* the latest is last and is used first, so that the rest can time out */
    mu_list backlog; /* jobs that found no idle thread */
    int backlog_length;
} thread_set;

static struct {
    mu_lock lock;
    int users;
    mu_event_count finished; /* notified when a job ends, or a thread stops being busy */
    thread_set sets[MU_THREAD_KIND_COUNT];
} pool;

static _Thread_local bool is_pool_thread;

/* A forked child has none of the threads. */
static void reset(void) {
    memset(&pool, 0, sizeof pool);
    pool.lock.level = MU_LOCK_POOL;
    for (thread_set *set = pool.sets; set < pool.sets + MU_THREAD_KIND_COUNT; set++) {
        mu_list_init(&set->idle);
        mu_list_init(&set->backlog);
    }
    is_pool_thread = false;
}

static void await_workers(void);

static void initialise(void) {
    reset();
    atexit(await_workers);
    pthread_atfork(NULL, NULL, reset);
}

static void lock_pool(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, initialise);
    mu_lock_take(&pool.lock);
}

static void unlock_pool(void) {
    mu_lock_drop(&pool.lock);
}

static void sleep_unlocked(mu_event_count *wakeups, int64_t deadline) {
    uint32_t ticket = mu_event_count_prepare(wakeups);
    unlock_pool();
    mu_event_count_wait(wakeups, ticket, deadline);
    lock_pool();
}

/* At exit. A worker may be starting a library whose destructors are about to run. */
static void await_workers(void) {
    int64_t deadline = mu_now() + TIME_TO_EXIT;
    lock_pool();
    while (pool.sets[MU_THREAD_WORKER].busy > 0 && mu_now() < deadline)
        sleep_unlocked(&pool.finished, deadline);
    unlock_pool();
}

/* ---- A thread's life. All with the lock, which is dropped to run or to sleep. ---- */

static void run_job(mu_job *job) {
    mu_refcount *owner = job->owner;
    job->thread = pthread_self();
    do {
        job->state = JOB_RUNS;
        unlock_pool();
        job->run(job->arg);
        lock_pool();
    } while (job->state == JOB_RUNS_AGAIN);
    /* In one hold of the lock, so that after mu_job_wait the job's reference is gone too. */
    job->state = JOB_IDLE;
    bool is_last = owner && mu_refcount_drop(owner);
    mu_event_count_notify_fenced(&pool.finished);
    if (is_last) {
        unlock_pool();
        owner->destroy(owner);
        lock_pool();
    }
}

static mu_job *take_from_backlog(thread_set *set) {
    mu_job *job = MU_CONTAINER(set->backlog.next, mu_job, in_backlog);
    mu_list_remove(&job->in_backlog);
    set->backlog_length--;
    return job;
}

/* NULL if the thread is to end. */
static mu_job *await_job(thread_set *set, idle_thread *self) {
    if (!mu_list_empty(&set->backlog))
        return take_from_backlog(set);
    int64_t deadline = mu_now() + IDLE_TIME;
    set->busy--;
    mu_event_count_notify_fenced(&pool.finished);
    self->job = NULL;
    mu_list_append(&set->idle, &self->link);
    while (!self->job && !self->dismissed) {
        bool stays = set->count == 1 && pool.users > 0;
        if (!stays && mu_now() >= deadline) {
            mu_list_remove(&self->link);
            set->count--;
            pthread_detach(self->id);
            break;
        }
        sleep_unlocked(&self->wakeups, stays ? MU_NEVER : deadline);
    }
    return self->job;
}

static void *serve(void *arg) {
    thread_set *set = arg;
    idle_thread self = {.id = pthread_self()};
    is_pool_thread = true;
    lock_pool();
    set->starting--;
    for (mu_job *job; (job = await_job(set, &self));)
        run_job(job);
    unlock_pool();
    return NULL;
}

static bool start_thread(mu_thread_kind kind) {
    mu_thread thread;
    if (!mu_thread_try_start(&thread, names[kind], serve, &pool.sets[kind]))
        return false;
    pool.sets[kind].count++;
    pool.sets[kind].starting++;
    pool.sets[kind].busy++;
    return true;
}

/* ---- Jobs ---- */

static idle_thread *take_idle_thread(thread_set *set) {
    idle_thread *thread = MU_CONTAINER(set->idle.previous, idle_thread, link);
    mu_list_remove(&thread->link);
    return thread;
}

/* Returns the word to wake the job's thread on, or NULL if the job went to the backlog. */
static _Atomic uint32_t *assign(mu_job *job) {
    thread_set *set = &pool.sets[job->kind];
    if (job->owner)
        mu_refcount_retain(job->owner);
    if (mu_list_empty(&set->idle)) {
        job->state = JOB_WAITS_FOR_THREAD;
        mu_list_append(&set->backlog, &job->in_backlog);
        set->backlog_length++;
        return NULL;
    }
    idle_thread *thread = take_idle_thread(set);
    job->state = JOB_ON_THREAD;
    thread->job = job;
    set->busy++;
    thread->wakeups.word += 2; /* counts an event, so that a sleep about to begin does not */
    return &thread->wakeups.word;
}

bool mu_job_schedule(mu_job *job) {
    const thread_set *set = &pool.sets[job->kind];
    _Atomic uint32_t *sleeper = NULL;
    bool has_thread = true;
    lock_pool();
    if (job->state == JOB_IDLE)
        sleeper = assign(job);
    else if (job->state == JOB_RUNS)
        job->state = JOB_RUNS_AGAIN;
    if (job->state == JOB_WAITS_FOR_THREAD && set->starting < set->backlog_length)
        has_thread = start_thread(job->kind);
    unlock_pool();
    /* Only now, or the thread would wake to wait for the lock. A late wake is harmless. */
    if (sleeper)
        mu_futex_wake(sleeper);
    return has_thread;
}

bool mu_job_is_active(const mu_job *job) {
    return job->state != JOB_IDLE;
}

bool mu_job_has_thread(const mu_job *job) {
    return job->state >= JOB_ON_THREAD;
}

static bool is_own(const mu_job *job) {
    return job->state >= JOB_RUNS && pthread_equal(job->thread, pthread_self());
}

bool mu_job_wait(mu_job *job, int64_t deadline) {
    lock_pool();
    while (mu_job_is_active(job) && !is_own(job) && mu_now() < deadline)
        sleep_unlocked(&pool.finished, deadline);
    bool in_time = !mu_job_is_active(job) || is_own(job);
    unlock_pool();
    return in_time;
}

/* ---- Users ---- */

void mu_pool_enter(void) {
    lock_pool();
    pool.users++;
    mu_event_count_notify_fenced(&pool.finished);
    unlock_pool();
}

muster_status mu_pool_prepare(mu_thread_kind kind) {
    lock_pool();
    muster_status status = MUSTER_OK;
    if (pool.sets[kind].count == 0 && !start_thread(kind))
        status = mu_error_errno(MUSTER_ERR_SYSTEM, "cannot start thread %s", names[kind]);
    unlock_pool();
    return status;
}

static void dismiss_idle_threads(thread_set *set) {
    while (pool.users == 0 && !mu_list_empty(&set->idle)) {
        idle_thread *thread = take_idle_thread(set);
        pthread_t id = thread->id;
        thread->dismissed = true;
        set->count--;
        mu_event_count_notify_fenced(&thread->wakeups);
        unlock_pool();
        pthread_join(id, NULL);
        lock_pool();
    }
}

static int count_busy_threads(void) {
    int count = 0;
    for (const thread_set *set = pool.sets; set < pool.sets + MU_THREAD_KIND_COUNT; set++)
        count += set->busy;
    return count;
}

void mu_pool_leave(void) {
    int64_t deadline = mu_now() + TIME_TO_DRAIN;
    lock_pool();
    pool.users--;
    while (pool.users == 0 && count_busy_threads() > is_pool_thread && mu_now() < deadline)
        sleep_unlocked(&pool.finished, deadline);
    for (thread_set *set = pool.sets; set < pool.sets + MU_THREAD_KIND_COUNT; set++)
        dismiss_idle_threads(set);
    unlock_pool();
}
