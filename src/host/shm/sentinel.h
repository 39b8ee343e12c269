/* Notices at once when a rank on this machine dies.
 *
 * The kernel closes a dead process's sockets, and signals its pidfd, only after it has freed its
 * memory, which takes a large process many milliseconds. It marks a dying thread's robust futexes
 * before all that. So each rank has a thread that owns the `life` word in its area, and sleeps on
 * that of the next rank. */
#ifndef MU_HOST_SHM_SENTINEL_H
#define MU_HOST_SHM_SENTINEL_H

#include "host/shm/segment.h"

typedef struct mu_sentinel {
    const mu_segment *segment;
    mu_health *health;
    mu_thread thread;
    _Atomic bool stopping;
    _Atomic int watched;
} mu_sentinel;

muster_status mu_sentinel_start(mu_sentinel *sentinel, const mu_segment *segment,
                                mu_health *health);
void mu_sentinel_stop(mu_sentinel *sentinel);

#endif
