/* How the ranks of a new group come to know each other. */
#ifndef MU_HEALTH_MEETING_H
#define MU_HEALTH_MEETING_H

#include "control/control.h"
#include "health/health.h"

/* Where a rank is reached. It opens before its group exists, since other ranks may be faster. Zero
 * is a closed one. */
typedef struct mu_local_endpoint {
    struct mu_plane *plane;
    mu_peer_info info;
    mu_child_kind kind; /* these two for a child's */
    uint64_t number;
} mu_local_endpoint;

/* For a rank without a parent. The process listens on that address from now on. */
muster_status mu_local_endpoint_open(mu_local_endpoint *endpoint, mu_address address,
                                     const mu_settings *settings);
/* For a rank of a child, once the parent's ranks have met. */
muster_status mu_local_endpoint_open_child(mu_local_endpoint *endpoint, mu_health *parent,
                                           mu_child_kind kind, uint64_t number);
/* How another rank of the parent is reached in that same child. */
mu_peer_info mu_local_endpoint_sibling(const mu_local_endpoint *endpoint, const mu_health *parent,
                                       int parent_rank);
void mu_local_endpoint_close(mu_local_endpoint *endpoint);

/* The group takes over the endpoint, which is closed afterwards but for its info. */
void mu_health_attach(mu_health *health, mu_local_endpoint *endpoint);
/* The ranks that this one dials, at most MU_MOST_NEIGHBOURS. Returns how many. */
int mu_health_neighbours(const mu_health *health, int *ranks);
/* Dials them, given their infos in that order. Blocks, so that the caller hears of one that is no
 * longer there. */
muster_status mu_health_dial(mu_health *health, const mu_peer_info *neighbours, int64_t deadline);
/* After dialling: gets everybody's info over the links. Then the ranks have met. */
muster_status mu_health_gather_peers(mu_health *health, int64_t deadline);
/* Instead of those two, for a group that knows all its ranks. `parent` may be NULL. */
void mu_health_meet(mu_health *health, const mu_peer_info *peers, const mu_health *parent);
bool mu_health_has_met(const mu_health *health);

#endif
