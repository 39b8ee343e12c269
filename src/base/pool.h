/* The threads that all groups of a process share.
 *
 * A job gets an idle thread of its kind, or else a new one, so a job that is stuck delays no other.
 * A thread that stays idle ends, except that the last of each kind stays while any group is open.
 * So the number of threads follows the work under way, and not the number of groups. */
#ifndef MU_BASE_POOL_H
#define MU_BASE_POOL_H

#include "base/list.h"
#include "base/refcount.h"
#include "muster.h"

#include <pthread.h>

/* A thread runs jobs of one kind only, and is named after it. */
typedef enum mu_thread_kind {
    MU_THREAD_WORKER, /* whatever may block: waiting for a group's lock, loading a library */
    MU_THREAD_PROGRESS,
    MU_THREAD_DISPATCH,
    MU_THREAD_CALLBACK,
    MU_THREAD_NETWORK,
    MU_THREAD_SENTINEL,
    MU_THREAD_LOG,
    MU_THREAD_LANE,
    MU_THREAD_IPC,
    MU_THREAD_KIND_COUNT
} mu_thread_kind;

typedef struct mu_job {
    mu_thread_kind kind;
    void (*run)(void *arg);
    void *arg;
    mu_refcount *owner; /* retained while the job is scheduled or runs; may be NULL */

    /* The pool's. They start as zero. */
    _Atomic int state;
    pthread_t thread;
    mu_list in_backlog;
} mu_job;

/* Makes the job run soon. One that is running runs once more afterwards, so a job never runs twice
 * at once and misses no news. Does not block, and may be called with any lock.
 *
 * Returns false if no thread could be started. The job then waits for the next thread of its kind
 * that is free; after mu_pool_prepare there is one. */
bool mu_job_schedule(mu_job *job);
/* Whether it is scheduled or running. */
bool mu_job_is_active(const mu_job *job);
/* The same, but false while it waits for a thread. */
bool mu_job_has_thread(const mu_job *job);
/* Waits until it is not active; false at the deadline. From within the job, returns true at once.
 */
bool mu_job_wait(mu_job *job, int64_t deadline);

/* Each open group is a user of the pool. The last to leave ends the idle threads. */
void mu_pool_enter(void);
void mu_pool_leave(void);
/* For a user: makes sure of a thread of this kind, now and for as long as the pool has users. */
muster_status mu_pool_prepare(mu_thread_kind kind);

#endif
