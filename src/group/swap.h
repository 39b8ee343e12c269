/* An operation during which the ranks settle on a child over their control links: split, subgroup,
 * grow. It is pending in the ledger meanwhile, so it has a deadline and a diagnosis like any other.
 */
#ifndef MU_GROUP_SWAP_H
#define MU_GROUP_SWAP_H

#include "group/group.h"

typedef struct mu_swap {
    muster_group *group;
    mu_op op;
} mu_swap;

/* Posts it; it must then be ended. */
void mu_swap_begin(mu_swap *swap, muster_group *group, mu_signature signature);
/* Waits until the group has formed and, for a collective, until all ranks have made the call. */
muster_status mu_swap_await(mu_swap *swap);
/* An error breaks the group, since the others cannot do without this rank. Returns how it ended. */
muster_status mu_swap_end(mu_swap *swap, muster_status status);

#endif
