#include "base/lock.h"

#include "base/clock.h"

enum { SPINS_BEFORE_SLEEP = 100 };

static bool take_by_spinning(mu_lock *lock) {
    for (int spin = 0; spin < SPINS_BEFORE_SLEEP; spin++) {
        uint32_t expected = MU_LOCK_FREE;
        if (atomic_load_explicit(&lock->state, memory_order_relaxed) == MU_LOCK_FREE &&
            atomic_compare_exchange_strong(&lock->state, &expected, MU_LOCK_HELD))
            return true;
        mu_cpu_relax();
    }
    return false;
}

void mu_lock_wait(mu_lock *lock) {
    atomic_fetch_add(&lock->waiters, 1);
    if (!take_by_spinning(lock)) {
        while (atomic_exchange(&lock->state, MU_LOCK_HELD_WITH_SLEEPERS) != MU_LOCK_FREE)
            mu_futex_wait(&lock->state, MU_LOCK_HELD_WITH_SLEEPERS, MU_NEVER);
    }
    atomic_fetch_sub(&lock->waiters, 1);
}
