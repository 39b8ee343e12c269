#include "store/series.h"

#include "base/clock.h"
#include "base/error.h"

#include <pthread.h>

enum { REMEMBERED_SERIES = 1024 };

typedef struct memory {
    uint64_t series;
    uint64_t used_at;
    mu_history history;
} memory;

static pthread_mutex_t series_lock = PTHREAD_MUTEX_INITIALIZER;
static mu_list turns = {&turns, &turns};
static memory memories[REMEMBERED_SERIES];
static int memory_count;
static uint64_t uses;

static void reset_in_child(void) {
    pthread_mutex_init(&series_lock, NULL);
    mu_list_init(&turns);
    memory_count = 0;
}

static void guard_forks(void) {
    pthread_atfork(NULL, NULL, reset_in_child);
}

static void lock_series(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    pthread_mutex_lock(&series_lock);
}

void mu_turn_queue(mu_turn *turn, uint64_t series) {
    *turn = (mu_turn){.series = series, .is_queued = true};
    lock_series();
    mu_list_append(&turns, &turn->link);
    pthread_mutex_unlock(&series_lock);
}

static bool is_first(const mu_turn *turn) {
    lock_series();
    const mu_list *node = turn->link.previous;
    while (node != &turns && MU_CONTAINER(node, mu_turn, link)->series != turn->series)
        node = node->previous;
    pthread_mutex_unlock(&series_lock);
    return node == &turns;
}

muster_status mu_turn_await(mu_turn *turn, mu_wait_limit limit) {
    for (int64_t since = mu_now(); turn->is_queued && !is_first(turn);)
        MU_TRY(mu_wait_limit_pause(limit, since));
    return MUSTER_OK;
}

void mu_turn_end(mu_turn *turn) {
    if (!turn->is_queued)
        return;
    lock_series();
    mu_list_remove(&turn->link);
    pthread_mutex_unlock(&series_lock);
    turn->is_queued = false;
}

static memory *recall(uint64_t series) {
    memory *oldest = memories;
    for (memory *at = memories; at < memories + memory_count; at++) {
        if (at->series == series)
            return at;
        oldest = at->used_at < oldest->used_at ? at : oldest;
    }
    memory *fresh = memory_count < REMEMBERED_SERIES ? &memories[memory_count++] : oldest;
    *fresh = (memory){.series = series};
    return fresh;
}

mu_history *mu_history_lock(uint64_t series) {
    lock_series();
    memory *found = recall(series);
    found->used_at = ++uses;
    return &found->history;
}

void mu_history_unlock(void) {
    pthread_mutex_unlock(&series_lock);
}

mu_history mu_history_read(uint64_t series) {
    mu_history history = *mu_history_lock(series);
    mu_history_unlock();
    return history;
}
