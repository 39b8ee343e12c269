/* Sleeping on a word, and the event count built on it. Both work across processes. */
#ifndef MU_BASE_FUTEX_H
#define MU_BASE_FUTEX_H

#include <stdatomic.h>
#include <stdint.h>

/* Sleeps while *word is `expected`, until woken or the deadline; may return early. */
void mu_futex_wait(_Atomic uint32_t *word, uint32_t expected, int64_t deadline);
void mu_futex_wake(_Atomic uint32_t *word);

/* An event count costs its notifier no system call unless somebody waits. The waiter prepares,
 * looks once more for news, then sleeps; the notifier publishes its news, then notifies. Each side
 * has a full fence between its write and its read, so one of them sees the other.
 *
 * Bit 0 says that somebody waits, and the rest counts notifications. The notifier clears the bit,
 * so a waiter that is slow to wake, or has died, costs one system call and not one for each event.
 */
typedef struct mu_event_count {
    _Atomic uint32_t word;
} mu_event_count;

static inline uint32_t mu_event_count_prepare(mu_event_count *wakeups) {
    uint32_t ticket = atomic_fetch_or(&wakeups->word, 1) | 1;
    atomic_thread_fence(memory_order_seq_cst);
    return ticket;
}

static inline void mu_event_count_wait(mu_event_count *wakeups, uint32_t ticket, int64_t deadline) {
    mu_futex_wait(&wakeups->word, ticket, deadline);
}

/* For a notifier that has fenced already, or whose waiters look under a lock that it holds. */
static inline void mu_event_count_notify_fenced(mu_event_count *wakeups) {
    uint32_t word = atomic_load_explicit(&wakeups->word, memory_order_relaxed);
    if ((word & 1) && atomic_compare_exchange_strong(&wakeups->word, &word, word + 1))
        mu_futex_wake(&wakeups->word);
}

static inline void mu_event_count_notify(mu_event_count *wakeups) {
    atomic_thread_fence(memory_order_seq_cst);
    mu_event_count_notify_fenced(wakeups);
}

#endif
