/* Answers muster_inspect. Each rank listens on an abstract socket. For a caller of the same user it
 * asks the group, and hands back a memfd of reports, which unlike a write cannot block. */
#ifndef MU_HEALTH_INSPECT_H
#define MU_HEALTH_INSPECT_H

#include "health/health.h"

#define MU_INSPECT_PREFIX "muster/inspect1/" /* then pid/random */

/* The memfd holds this, then a mu_inspected_rank for each rank. */
typedef struct mu_inspected_group {
    uint64_t id;
    int64_t size;
    char name[MU_NAME_CAPACITY];
    char error[MU_SUBJECT_CAPACITY + MU_VERDICT_CAPACITY];
} mu_inspected_group;

typedef struct mu_inspected_rank {
    int64_t elapsed_ms;
    int64_t pid;
    char host[sizeof((mu_card *)NULL)->host];
    char state[16];
    char operation[MU_SUBJECT_CAPACITY];
    char waits_for[160];
} mu_inspected_rank;

typedef struct mu_inspection {
    int listener;
    int caller;
    int64_t asked_ns;
} mu_inspection;

/* If it cannot listen, the group merely cannot be inspected through this rank. */
void mu_inspection_open(mu_inspection *inspection);
void mu_inspection_close(mu_inspection *inspection);
/* What to watch for a caller; -1 while one is being served. */
int mu_inspection_fd(const mu_inspection *inspection);
void mu_inspection_step(mu_health *health, bool has_caller);

#endif
