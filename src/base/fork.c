#include "base/fork.h"

#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <unistd.h>

/* Linux's default ceiling on descriptors. The pages of the bitmap exist only once touched. */
enum { MOST_DESCRIPTORS = 1 << 20, WORD_BITS = 64 };

_Atomic unsigned mu_fork_count;
static uint64_t tracked[MOST_DESCRIPTORS / WORD_BITS];
static int highest_tracked = -1;
static pthread_mutex_t tracked_lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t bit_of(int fd) {
    return UINT64_C(1) << (fd % WORD_BITS);
}

static void lock_tracked(void) {
    pthread_mutex_lock(&tracked_lock);
}

static void unlock_tracked(void) {
    pthread_mutex_unlock(&tracked_lock);
}

static void close_in_child(void) {
    mu_fork_count++;
    for (int fd = 0; fd <= highest_tracked; fd++) {
        if (tracked[fd / WORD_BITS] & bit_of(fd))
            close(fd);
        tracked[fd / WORD_BITS] &= ~bit_of(fd);
    }
    unlock_tracked();
}

static void guard_forks(void) {
    pthread_atfork(lock_tracked, unlock_tracked, close_in_child);
}

void mu_fd_guard_forks(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
}

int mu_fd_track(int fd) {
    if (fd < 0 || fd >= MOST_DESCRIPTORS)
        return fd;
    mu_fd_guard_forks();
    lock_tracked();
    tracked[fd / WORD_BITS] |= bit_of(fd);
    highest_tracked = fd > highest_tracked ? fd : highest_tracked;
    unlock_tracked();
    return fd;
}

void mu_fd_close(int *fd) {
    if (*fd < 0)
        return;
    int cause = errno;
    lock_tracked();
    if (*fd < MOST_DESCRIPTORS)
        tracked[*fd / WORD_BITS] &= ~bit_of(*fd);
    close(*fd);
    unlock_tracked();
    *fd = -1;
    errno = cause;
}
