/* What keeps fork harmless. A child that kept the library's sockets would hide its parent's death
 * and hold its port, so tracked descriptors are closed in the child. */
#ifndef MU_BASE_FORK_H
#define MU_BASE_FORK_H

#include <stdatomic.h>

/* Rises in each child, so that an object can tell whether this process made it. */
extern _Atomic unsigned mu_fork_count;

static inline unsigned mu_fork_generation(void) {
    return atomic_load_explicit(&mu_fork_count, memory_order_relaxed);
}

/* Returns `fd`; a negative one passes through with errno intact. */
int mu_fd_track(int fd);
/* Closes a descriptor, tracked or not, unless it is negative, and sets it to -1. Keeps errno. */
void mu_fd_close(int *fd);
/* For a module that opens descriptors under a lock which it also takes around a fork. It calls this
 * before its own pthread_atfork, so that a fork takes the two locks in the same order. */
void mu_fd_guard_forks(void);

#endif
