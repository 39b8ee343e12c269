#include "base/thread.h"

#include "base/clock.h"
#include "base/compiler.h"
#include "base/error.h"

#include <errno.h>
#include <signal.h>

bool mu_thread_try_start(mu_thread *thread, const char *name, void *(*run)(void *), void *arg) {
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    /* A fault whose signal is blocked would bypass the program's crash handler. */
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
    for (size_t i = 0; i < MU_LENGTH(faults); i++)
        sigdelset(&all, faults[i]);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int failure = pthread_create(&thread->id, NULL, run, arg);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (failure) {
        errno = failure;
        return false;
    }
    thread->started = true;
    pthread_setname_np(thread->id, name);
    return true;
}

muster_status mu_thread_start(mu_thread *thread, const char *name, void *(*run)(void *),
                              void *arg) {
    if (!mu_thread_try_start(thread, name, run, arg))
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot start thread %s", name);
    return MUSTER_OK;
}

void mu_thread_join(mu_thread *thread) {
    if (thread->started)
        pthread_join(thread->id, NULL);
    thread->started = false;
}

void mu_thread_detach(mu_thread *thread) {
    if (thread->started)
        pthread_detach(thread->id);
    thread->started = false;
}

bool mu_thread_join_until(mu_thread *thread, int64_t deadline) {
    while (thread->started) {
        /* The timed join counts wall time, which can jump, so it is taken in short spans. */
        int64_t left = deadline - mu_now();
        int64_t span = MU_MIN(MU_MAX(left, 0), 100 * MU_MS);
        struct timespec until = mu_timespec(mu_read_clock(CLOCK_REALTIME) + span);
        if (pthread_timedjoin_np(thread->id, NULL, &until) == 0) {
            thread->started = false;
        } else if (left <= 0) {
            mu_thread_detach(thread);
            return false;
        }
    }
    return true;
}
