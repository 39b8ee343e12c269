/* Which groups descend from which, so that a whole tree of them can be broken at once. */
#ifndef MU_GROUP_FAMILY_H
#define MU_GROUP_FAMILY_H

#include "base/buffer.h"
#include "op/verdict.h"

/* A split or a subgroup is a part of its parent. A shrunk or grown group succeeds it: it takes the
 * parent's place in the tree, and does not descend from it. */
typedef enum mu_lineage { MU_SUCCESSOR, MU_PART } mu_lineage;

/* Under the ledger's lock. */
typedef struct mu_family {
    mu_buffer ancestors; /* the serial numbers of those that were open when it joined them */
    int64_t failed_ns;
    bool is_aborted;  /* with a tree that it is in */
    mu_verdict cause; /* of that */
} mu_family;

/* Once the child is among the process's groups. */
muster_status mu_family_join(muster_group *child, muster_group *parent, mu_lineage lineage);
/* Once the group has its control plane. */
void mu_family_init(muster_group *group);

#endif
