#include "host/shm/sentinel.h"

#include "base/error.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

/* No thread has this id. */
#define CLOSED ((uint32_t)FUTEX_TID_MASK)

/* futex_waitv, which older headers lack. It has this number on every architecture. */
enum { WAITV_CALL = 449, WAITV_32_BITS = 2, MOST_WAITS = 128 };
typedef struct futex_wait {
    uint64_t expected;
    uint64_t address;
    uint32_t flags;
    uint32_t reserved;
} futex_wait;

static void watch_all(void *arg);

static struct state {
    mu_lock membership; /* held while a group is added or removed, and the thread starts or ends */
    mu_lock lock;
    mu_list groups; /* the oldest first */
    struct robust_list_head robust;
    _Atomic uint32_t changes;
    bool lacks_waitv;
    _Atomic uint32_t *sleeps_on; /* if that is a rank's word, and not `changes` as well */
    mu_job job;
} state;

static void reset(void) {
    state = (struct state){.membership.level = MU_LOCK_OUTER,
                           .lock.level = MU_LOCK_SERVICE,
                           .robust.list.next = &state.robust.list,
                           .robust.futex_offset = (long)offsetof(mu_area_head, life) -
                                                  (long)offsetof(mu_area_head, robust_link),
                           .job = {.kind = MU_THREAD_SENTINEL, .run = watch_all}};
    mu_list_init(&state.groups);
}

static void initialise(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
}

static mu_area_head *own_head(const mu_sentinel *sentinel) {
    return mu_segment_head(sentinel->segment, sentinel->segment->index);
}

/* ---- The thread. All with the lock. ---- */

static futex_wait wait_on(_Atomic uint32_t *word, uint32_t expected) {
    return (futex_wait){expected, (uintptr_t)word, WAITV_32_BITS, 0};
}

/* Reports the deaths that it passes. False if no other rank is left. */
static bool find_next_alive(mu_sentinel *sentinel, futex_wait *wait) {
    const mu_segment *segment = sentinel->segment;
    for (; sentinel->ranks_gone < segment->count - 1; sentinel->ranks_gone++) {
        int index = (segment->index + 1 + sentinel->ranks_gone) % segment->count;
        _Atomic uint32_t *life = &mu_segment_head(segment, index)->life;
        uint32_t word = atomic_fetch_or(life, FUTEX_WAITERS) | FUTEX_WAITERS;
        if (word & FUTEX_OWNER_DIED) {
            mu_health_report_death(sentinel->health, segment->ranks[index]);
        } else if ((word & FUTEX_TID_MASK) != CLOSED) {
            *wait = wait_on(life, word);
            return true;
        }
    }
    return false;
}

/* Returns how many words there are to sleep on. The first is `changes`. */
static int look_at_groups(uint32_t thread_id, futex_wait *waits) {
    int count = 0;
    waits[count++] = wait_on(&state.changes, state.changes);
    MU_LIST_EACH(node, &state.groups) {
        mu_sentinel *sentinel = MU_CONTAINER(node, mu_sentinel, link);
        if (!sentinel->is_owned)
            atomic_fetch_or(&own_head(sentinel)->life, thread_id);
        sentinel->is_owned = true;
        if (count < MOST_WAITS)
            count += find_next_alive(sentinel, &waits[count]);
    }
    return count;
}

/* A group may close, and unmap its word, once the lock is dropped. */
static void sleep_on_all(const futex_wait *waits, int count) {
    mu_lock_drop(&state.lock);
    bool is_refused = syscall(WAITV_CALL, waits, count, 0, NULL, 0) < 0 && errno != EAGAIN &&
                      errno != EINTR && errno != EFAULT;
    mu_lock_take(&state.lock);
    state.lacks_waitv = is_refused;
}

static void sleep_on_oldest(const futex_wait *waits, int count) {
    const futex_wait *chosen = &waits[count > 1];
    _Atomic uint32_t *word = (_Atomic uint32_t *)(uintptr_t)chosen->address;
    state.sleeps_on = count > 1 ? word : NULL;
    mu_lock_drop(&state.lock);
    /* Another process can set the word back after wake_thread has changed it. */
    mu_futex_wait(word, (uint32_t)chosen->expected, mu_now() + MU_SECOND);
    mu_lock_take(&state.lock);
    state.sleeps_on = NULL;
}

static void watch_all(void *arg) {
    (void)arg;
    futex_wait waits[MOST_WAITS];
    uint32_t thread_id = (uint32_t)syscall(SYS_gettid);
    /* This replaces libc's list for this thread alone, which takes no robust mutex. If it fails,
     * the control links still tell of a death. */
    syscall(SYS_set_robust_list, &state.robust, sizeof state.robust);
    mu_lock_take(&state.lock);
    while (!mu_list_empty(&state.groups)) {
        int count = look_at_groups(thread_id, waits);
        if (state.lacks_waitv)
            sleep_on_oldest(waits, count);
        else
            sleep_on_all(waits, count);
    }
    mu_lock_drop(&state.lock);
    syscall(SYS_set_robust_list, NULL, sizeof state.robust);
}

/* ---- Adding and removing groups ---- */

/* Each word changes, so that a sleep that is just about to begin does not. */
static void wake_thread(void) {
    state.changes++;
    mu_futex_wake(&state.changes);
    if (state.sleeps_on) {
        atomic_fetch_and(state.sleeps_on, ~(uint32_t)FUTEX_WAITERS);
        mu_futex_wake(state.sleeps_on);
    }
    state.sleeps_on = NULL;
}

/* The kernel's list has the order of `groups`. */
static struct robust_list *robust_link_at(mu_list *node) {
    if (node == &state.groups)
        return &state.robust.list;
    return &own_head(MU_CONTAINER(node, mu_sentinel, link))->robust_link;
}

/* One store, as the kernel may read the list at any moment. */
static void link_to_next(mu_list *node) {
    __atomic_store_n(&robust_link_at(node)->next, robust_link_at(node->next), __ATOMIC_RELEASE);
}

muster_status mu_sentinel_start(mu_sentinel *sentinel, const mu_segment *segment,
                                mu_health *health) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (segment->count == 1)
        return MUSTER_OK;
    pthread_once(&once, initialise);
    MU_TRY(mu_pool_prepare(MU_THREAD_SENTINEL));
    mu_lock_take(&state.membership);
    mu_lock_take(&state.lock);
    sentinel->segment = segment;
    sentinel->health = health;
    mu_list_append(&state.groups, &sentinel->link);
    link_to_next(&sentinel->link);
    link_to_next(sentinel->link.previous);
    wake_thread();
    mu_lock_drop(&state.lock);
    mu_job_schedule(&state.job);
    mu_lock_drop(&state.membership);
    return MUSTER_OK;
}

void mu_sentinel_stop(mu_sentinel *sentinel) {
    if (!sentinel->segment)
        return;
    _Atomic uint32_t *life = &own_head(sentinel)->life;
    mu_lock_take(&state.membership);
    mu_lock_take(&state.lock);
    atomic_store(life, CLOSED);
    mu_futex_wake(life);
    mu_list *previous = sentinel->link.previous;
    mu_list_remove(&sentinel->link);
    link_to_next(previous);
    sentinel->segment = NULL;
    wake_thread();
    mu_lock_drop(&state.lock);
    if (mu_list_empty(&state.groups))
        mu_job_wait(&state.job, MU_NEVER);
    mu_lock_drop(&state.membership);
}
