/* The library's threads. They block all signals but faults, since signals belong to the program. */
#ifndef MU_BASE_THREAD_H
#define MU_BASE_THREAD_H

#include "muster.h"

#include <pthread.h>
#include <stdbool.h>

typedef struct mu_thread {
    pthread_t id;
    bool started;
} mu_thread;

/* `name` has at most 15 characters. */
muster_status mu_thread_start(mu_thread *thread, const char *name, void *(*run)(void *), void *arg);
/* The same, but it sets errno and leaves this thread's last error alone. */
bool mu_thread_try_start(mu_thread *thread, const char *name, void *(*run)(void *), void *arg);
/* These three do nothing to a thread that never started. */
void mu_thread_join(mu_thread *thread);
void mu_thread_detach(mu_thread *thread);
/* For a thread that may be stuck in foreign code: detaches it at the deadline and returns false. */
bool mu_thread_join_until(mu_thread *thread, int64_t deadline);

#endif
