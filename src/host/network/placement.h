/* Which ranks are on which machine. Machines are numbered in the order of their first ranks. */
#ifndef MU_HOST_NETWORK_PLACEMENT_H
#define MU_HOST_NETWORK_PLACEMENT_H

#include "health/health.h"

typedef struct mu_placement {
    int rank;
    int size;
    int machines;
    int machine;      /* this rank's */
    int crowd;        /* the most ranks on any machine */
    int *ranks;       /* machine by machine, and rising on each */
    int *starts;      /* of each machine in `ranks`, and then the end */
    int *position_of; /* where each rank is in `ranks` */
    int *machine_of;
} mu_placement;

/* It is to be freed even on error. */
muster_status mu_placement_read(mu_placement *placement, const mu_ledger *ledger,
                                const mu_health *health);
void mu_placement_free(mu_placement *placement);

static inline int mu_placement_count(const mu_placement *placement, int machine) {
    return placement->starts[machine + 1] - placement->starts[machine];
}

/* The rank at `place` on the machine. The one at place 0 is its leader. */
static inline int mu_placement_rank(const mu_placement *placement, int machine, int place) {
    return placement->ranks[placement->starts[machine] + place];
}

/* Who on `machine` handles the data that belongs to `owner`, so that it crosses the network once
 * for each machine, and all ranks share the work. */
static inline int mu_placement_relay(const mu_placement *placement, int machine, int owner) {
    if (placement->machine_of[owner] == machine)
        return owner;
    return mu_placement_rank(
        placement, machine, placement->position_of[owner] % mu_placement_count(placement, machine));
}

#endif
