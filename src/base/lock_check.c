/* The checks of the lock order, for debug and sanitizer builds. */
#include "base/lock.h"

#ifdef MU_CHECK_LOCKS

#include <stdio.h>
#include <stdlib.h>

enum { MOST_HELD = 8 };

static _Thread_local const mu_lock *held[MOST_HELD];
static _Thread_local int held_count;
static _Thread_local mu_lock_level limit = MU_LOCK_OUTER;

static const char *name_of(mu_lock_level level) {
    static const char *const names[] = {"the pool's lock", "the log's lock",   "an inner lock",
                                        "a ledger's lock", "a service's lock", "an outer lock"};
    return names[level - MU_LOCK_POOL];
}

static _Noreturn void fail(const char *action, const char *what, const char *state,
                           const char *which) {
    fprintf(stderr, "muster: lock rule broken: a thread %s %s, but %s %s\n", action, what, state,
            which);
    abort();
}

void mu_lock_check_order(const mu_lock *lock) {
    bool may_nest = lock->level == MU_LOCK_OUTER || lock->level == MU_LOCK_INNER;
    if (lock->level > limit)
        fail("waits for", name_of(lock->level), "may wait for nothing above", name_of(limit));
    for (int i = 0; i < held_count; i++) {
        if (held[i] == lock || held[i]->level < lock->level ||
            (held[i]->level == lock->level && !may_nest))
            fail("waits for", name_of(lock->level), "holds", name_of(held[i]->level));
    }
}

void mu_lock_note_taken(const mu_lock *lock) {
    if (held_count == MOST_HELD)
        fail("takes", name_of(lock->level), "holds", "too many");
    held[held_count++] = lock;
}

static int find_held(const mu_lock *lock, const char *action) {
    for (int i = 0; i < held_count; i++) {
        if (held[i] == lock)
            return i;
    }
    fail(action, name_of(lock->level), "does not hold", "it");
}

void mu_lock_note_dropped(const mu_lock *lock) {
    int index = find_held(lock, "drops");
    held[index] = held[--held_count];
}

void mu_lock_assert_held(const mu_lock *lock) {
    find_held(lock, "needs");
}

void mu_lock_assert_may_block(void) {
    for (int i = 0; i < held_count; i++) {
        if (held[i]->level != MU_LOCK_OUTER)
            fail("makes", "a call that can block", "holds", name_of(held[i]->level));
    }
}

void mu_lock_limit_thread(mu_lock_level highest) {
    limit = highest;
}

#endif
