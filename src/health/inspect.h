/* Answers muster_inspect. Each process listens on an abstract socket. For a caller of the same user
 * it asks its groups, and hands back a memfd of reports, which unlike a write cannot block. */
#ifndef MU_HEALTH_INSPECT_H
#define MU_HEALTH_INSPECT_H

#include "control/calls.h"
#include "health/health.h"

#include <sys/epoll.h>

#define MU_INSPECT_PREFIX "muster/inspect2/" /* then pid/random */

/* For each group the memfd holds this, then a mu_inspected_rank for each rank. */
typedef struct mu_inspected_group {
    uint64_t id;
    int64_t size;
    char name[MU_NAME_CAPACITY];
    char description[MU_NAME_CAPACITY];
    char error[MU_SUBJECT_CAPACITY + MU_VERDICT_CAPACITY];
} mu_inspected_group;

typedef struct mu_inspected_rank {
    int64_t elapsed_ms;
    int32_t pid;
    int32_t job_rank;
    uint64_t collectives;
    mu_counts counts;
    muster_lateness lateness;
    char host[sizeof((mu_peer_info *)NULL)->host];
    char state[16];
    char operation[MU_SUBJECT_CAPACITY];
    char waits_for[160];
} mu_inspected_rank;

typedef struct mu_inspection {
    int listener;
    int caller;
    bool has_backlog;
    int64_t asked_ns;
} mu_inspection;

#define MU_NO_INSPECTION ((mu_inspection){.listener = -1, .caller = -1})

struct mu_plane;

/* If it cannot listen, the groups merely cannot be inspected through this process. */
void mu_inspection_open(struct mu_plane *plane);
void mu_inspection_close(mu_inspection *inspection);
/* On the control thread, before and after the node's step. Callers are served one at a time. */
void mu_inspection_admit(struct mu_plane *plane, const struct epoll_event *events, int count,
                         bool has_ticked);
void mu_inspection_reply(struct mu_plane *plane);

#endif
