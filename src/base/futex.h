/* Sleeping on a word, and the bell built on it. Both work across processes. */
#ifndef MU_BASE_FUTEX_H
#define MU_BASE_FUTEX_H

#include <stdatomic.h>
#include <stdint.h>

/* Sleeps while *word is `expected`, until woken or the deadline; may return early. */
void mu_futex_wait(_Atomic uint32_t *word, uint32_t expected, int64_t deadline);
void mu_futex_wake(_Atomic uint32_t *word);

/* A bell costs its ringer no system call unless somebody listens. The listener arms it, looks once
 * more for news, then sleeps; the ringer publishes its news, then rings. Each side has a full fence
 * between its write and its read, so one of them sees the other.
 *
 * Bit 0 says that somebody listens, and the rest counts rings. The ringer clears the bit, so a
 * listener that is slow to wake, or has died, costs one system call and not one for each ring. */
typedef struct mu_bell {
    _Atomic uint32_t word;
} mu_bell;

static inline uint32_t mu_bell_arm(mu_bell *bell) {
    uint32_t ticket = atomic_fetch_or(&bell->word, 1) | 1;
    atomic_thread_fence(memory_order_seq_cst);
    return ticket;
}

static inline void mu_bell_sleep(mu_bell *bell, uint32_t ticket, int64_t deadline) {
    mu_futex_wait(&bell->word, ticket, deadline);
}

/* For a ringer that has fenced already, or whose listeners look under a lock that it holds. */
static inline void mu_bell_ring_fenced(mu_bell *bell) {
    uint32_t word = atomic_load_explicit(&bell->word, memory_order_relaxed);
    if ((word & 1) && atomic_compare_exchange_strong(&bell->word, &word, word + 1))
        mu_futex_wake(&bell->word);
}

static inline void mu_bell_ring(mu_bell *bell) {
    atomic_thread_fence(memory_order_seq_cst);
    mu_bell_ring_fenced(bell);
}

#endif
