#include "host/shm/sentinel.h"

#include "base/clock.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

/* No thread has this id. */
#define CLOSED ((uint32_t)FUTEX_TID_MASK)

static _Atomic uint32_t *life_of(const mu_segment *segment, int index) {
    return &mu_segment_head(segment, index)->life;
}

/* Returns once the rank has died (true) or closed, or this one is stopping. */
static bool outlive(mu_sentinel *sentinel, _Atomic uint32_t *life) {
    for (;;) {
        uint32_t word = atomic_fetch_or(life, FUTEX_WAITERS) | FUTEX_WAITERS;
        if (word & FUTEX_OWNER_DIED)
            return true;
        if ((word & FUTEX_TID_MASK) == CLOSED || sentinel->stopping)
            return false;
        mu_futex_wait(life, word, MU_NEVER);
    }
}

static void watch_the_others(mu_sentinel *sentinel) {
    const mu_segment *segment = sentinel->segment;
    for (int step = 1; step < segment->count && !sentinel->stopping; step++) {
        int index = (segment->index + step) % segment->count;
        sentinel->watched = index;
        if (outlive(sentinel, life_of(segment, index)))
            mu_health_report_death(sentinel->health, segment->ranks[index]);
    }
    sentinel->watched = segment->index;
    outlive(sentinel, life_of(segment, segment->index));
}

static void *run(void *arg) {
    mu_sentinel *sentinel = arg;
    _Atomic uint32_t *life = life_of(sentinel->segment, sentinel->segment->index);
    struct robust_list entry;
    struct robust_list_head list = {.list.next = &entry,
                                    .futex_offset = (long)((uintptr_t)life - (uintptr_t)&entry)};
    entry.next = &list.list;
    /* This replaces libc's list for this thread alone, which takes no robust mutex. If it fails,
     * the control links still tell of a death. */
    syscall(SYS_set_robust_list, &list, sizeof list);
    atomic_fetch_or(life, (uint32_t)syscall(SYS_gettid));
    watch_the_others(sentinel);
    atomic_store(life, CLOSED);
    mu_futex_wake(life);
    syscall(SYS_set_robust_list, NULL, sizeof list);
    return NULL;
}

muster_status mu_sentinel_start(mu_sentinel *sentinel, const mu_segment *segment,
                                mu_health *health) {
    sentinel->segment = segment;
    sentinel->health = health;
    if (segment->count == 1)
        return MUSTER_OK;
    return mu_thread_start(&sentinel->thread, "muster-sentinel", run, sentinel);
}

void mu_sentinel_stop(mu_sentinel *sentinel) {
    if (!sentinel->thread.started)
        return;
    sentinel->stopping = true;
    /* Clearing the bit changes the word, so a sleep that is just about to begin does not. */
    _Atomic uint32_t *life = life_of(sentinel->segment, sentinel->watched);
    atomic_fetch_and(life, ~(uint32_t)FUTEX_WAITERS);
    mu_futex_wake(life);
    mu_thread_join(&sentinel->thread);
}
