/* A mutex that a polling loop can take over and over without starving anybody: it offers the
 * poller nothing while another thread waits. Zero is unlocked. */
#ifndef MU_BASE_LOCK_H
#define MU_BASE_LOCK_H

#include "base/compiler.h"
#include "base/futex.h"

#include <stdbool.h>

typedef struct mu_lock {
    _Atomic uint32_t state; /* MU_LOCK_* */
    _Atomic uint32_t waiters;
} mu_lock;

enum { MU_LOCK_FREE, MU_LOCK_HELD, MU_LOCK_HELD_WITH_SLEEPERS };

MU_COLD void mu_lock_wait(mu_lock *lock);

static inline bool mu_lock_try(mu_lock *lock) {
    uint32_t expected = MU_LOCK_FREE;
    return atomic_load_explicit(&lock->waiters, memory_order_relaxed) == 0 &&
           atomic_compare_exchange_strong_explicit(&lock->state, &expected, MU_LOCK_HELD,
                                                   memory_order_acquire, memory_order_relaxed);
}

static inline void mu_lock_take(mu_lock *lock) {
    if (MU_UNLIKELY(!mu_lock_try(lock)))
        mu_lock_wait(lock);
}

static inline void mu_lock_drop(mu_lock *lock) {
    if (MU_UNLIKELY(atomic_exchange_explicit(&lock->state, MU_LOCK_FREE, memory_order_release) ==
                    MU_LOCK_HELD_WITH_SLEEPERS))
        mu_futex_wake(&lock->state);
}

#endif
