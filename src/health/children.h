/* The blocking calls that decide who is in a child: shrink, split and grow. Each opens the child's
 * endpoint, which the caller must close unless a group takes it over. */
#ifndef MU_HEALTH_CHILDREN_H
#define MU_HEALTH_CHILDREN_H

#include "control/change.h"
#include "health/meeting.h"

/* `ranks` has room for the whole group, and gets the survivors. `called_ns` is when the program
 * made the call. */
muster_status mu_health_shrink(mu_health *health, int min_size, int64_t called_ns,
                               mu_local_endpoint *endpoint, int *ranks, int *count);

/* Once all ranks have posted `op`. A rank without a color gets no endpoint and no ranks. */
muster_status mu_health_split(mu_health *health, const mu_op *op, int color, int key,
                              mu_local_endpoint *endpoint, int *ranks, int *count);

/* Before this rank posts its grow, since joiners may call on it as soon as all have. On success,
 * one of the next two must follow. */
muster_status mu_health_begin_grow(mu_health *health, mu_local_endpoint *endpoint);
/* Once all ranks have posted `op`. Rank 0 passes the joiners in. The others pass how many they have
 * room for, and get them. */
muster_status mu_health_grow(mu_health *health, const mu_op *op, mu_peer_info *joiners, int *count);
void mu_health_abandon_grow(mu_health *health);
/* On a joiner's new group: whether the old members go on in it. */
bool mu_health_await_admission(mu_health *health, int old_size, int64_t deadline);

/* How many processes wait to join. Rank 0 notes the number of changes, counts, and tells. */
uint64_t mu_health_changes(const mu_health *health);
void mu_health_tell_joiners(mu_health *health, uint64_t changes, int count);
int mu_health_joiners(const mu_health *health);

#endif
