/* The collectives of a group that spans machines. All but creating and destroying is done with the
 * ledger's lock.
 *
 * Each begins with the same opening, whatever its arguments, so that any disagreement meets a
 * message that shows it. A small one is over with that; a large one goes on in stages. */
#ifndef MU_HOST_NETWORK_COLLECTIVES_H
#define MU_HOST_NETWORK_COLLECTIVES_H

#include "host/match.h"

typedef struct mu_collectives mu_collectives;

/* `*collectives` is to be destroyed even on error. */
muster_status mu_collectives_create(mu_ledger *ledger, mu_health *health, mu_match *match,
                                    mu_collectives **collectives);
void mu_collectives_destroy(mu_collectives *collectives);
/* Works on those under way, and takes more from `waiting`. True if anything moved. */
bool mu_collectives_advance(mu_collectives *collectives, mu_list *waiting);

#endif
