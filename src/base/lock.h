/* A mutex that a polling loop can take over and over without starving anybody: it offers the
 * poller nothing while another thread waits. Zero is an unlocked inner lock. */
#ifndef MU_BASE_LOCK_H
#define MU_BASE_LOCK_H

#include "base/compiler.h"
#include "base/futex.h"

#include <stdbool.h>

/* The lock order. A thread may wait for a lock only if all that it holds are higher. Two outer
 * locks may nest, and so may two inner ones. Trying a lock is always allowed. */
typedef enum mu_lock_level {
    MU_LOCK_POOL = -2,
    MU_LOCK_LOG = -1,
    MU_LOCK_INNER = 0, /* held briefly, over one structure */
    MU_LOCK_LEDGER,    /* a group's data path */
    MU_LOCK_SERVICE,   /* the list of the groups that a shared thread serves */
    MU_LOCK_OUTER      /* the only ones that are held across calls that block */
} mu_lock_level;

typedef struct mu_lock {
    _Atomic uint32_t state; /* MU_LOCK_FREE and the two after it */
    _Atomic uint32_t waiters;
    mu_lock_level level;
} mu_lock;

enum { MU_LOCK_FREE, MU_LOCK_HELD, MU_LOCK_HELD_WITH_SLEEPERS };

/* Debug and sanitizer builds check the rules, and abort with the one that was broken. */
#ifdef MU_CHECK_LOCKS
void mu_lock_check_order(const mu_lock *lock);
void mu_lock_note_taken(const mu_lock *lock);
void mu_lock_note_dropped(const mu_lock *lock);
void mu_lock_assert_held(const mu_lock *lock);
/* Before a call that can block: this thread holds outer locks at most. */
void mu_lock_assert_may_block(void);
/* From now on, this thread waits for no lock above `highest`. */
void mu_lock_limit_thread(mu_lock_level highest);
#else
#define mu_lock_check_order(lock) ((void)(lock))
#define mu_lock_note_taken(lock) ((void)(lock))
#define mu_lock_note_dropped(lock) ((void)(lock))
#define mu_lock_assert_held(lock) ((void)(lock))
#define mu_lock_assert_may_block() ((void)0)
#define mu_lock_limit_thread(highest) ((void)(highest))
#endif

MU_COLD void mu_lock_wait(mu_lock *lock);

static inline bool mu_lock_claim_if_free(mu_lock *lock) {
    uint32_t expected = MU_LOCK_FREE;
    return atomic_load_explicit(&lock->waiters, memory_order_relaxed) == 0 &&
           atomic_compare_exchange_strong_explicit(&lock->state, &expected, MU_LOCK_HELD,
                                                   memory_order_acquire, memory_order_relaxed);
}

static inline bool mu_lock_try(mu_lock *lock) {
    if (!mu_lock_claim_if_free(lock))
        return false;
    mu_lock_note_taken(lock);
    return true;
}

static inline void mu_lock_take(mu_lock *lock) {
    mu_lock_check_order(lock);
    if (MU_UNLIKELY(!mu_lock_claim_if_free(lock)))
        mu_lock_wait(lock);
    mu_lock_note_taken(lock);
}

static inline void mu_lock_drop(mu_lock *lock) {
    mu_lock_note_dropped(lock);
    if (MU_UNLIKELY(atomic_exchange_explicit(&lock->state, MU_LOCK_FREE, memory_order_release) ==
                    MU_LOCK_HELD_WITH_SLEEPERS))
        mu_futex_wake(&lock->state);
}

#endif
