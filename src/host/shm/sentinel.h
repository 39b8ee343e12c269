/* Notices at once when a rank on this machine dies.
 *
 * The kernel closes a dead process's sockets, and signals its pidfd, only after it has freed its
 * memory, which takes a large process many milliseconds. It marks a dying thread's robust futexes
 * before all that. So each process has one thread that owns the `life` word in its area of each
 * group, and sleeps on those of the next ranks.
 *
 * The thread can sleep on 127 words, or on one before Linux 5.16, and takes the oldest groups'.
 * What it misses, the control links report a little later. */
#ifndef MU_HOST_SHM_SENTINEL_H
#define MU_HOST_SHM_SENTINEL_H

#include "host/shm/segment.h"

/* A group's place with the thread. It starts as zero, and is under that thread's lock. */
typedef struct mu_sentinel {
    const mu_segment *segment; /* NULL unless started */
    mu_health *health;
    mu_list link;
    bool is_owned;  /* the thread's id is in this rank's word */
    int ranks_gone; /* of those after this one, in a row; the next is the one to watch */
} mu_sentinel;

/* These block. */
muster_status mu_sentinel_start(mu_sentinel *sentinel, const mu_segment *segment,
                                mu_health *health);
void mu_sentinel_stop(mu_sentinel *sentinel);

#endif
