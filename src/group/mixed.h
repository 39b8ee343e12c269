/* A group whose other ranks run PyTorch's NCCL backend. It has no control links and no host
 * backend, so its operations have one part: their kernel. */
#ifndef MU_GROUP_MIXED_H
#define MU_GROUP_MIXED_H

#include "group/options.h"

#define MU_MIXED_FLAGS (MUSTER_TORCH_LAZY | MUSTER_TORCH_EAGER)

/* Once the rest of the origin is read. */
muster_status mu_mixed_read_options(const muster_options *options, bool joiner, mu_origin *origin);
/* All that the forming thread does. */
muster_status mu_mixed_form(muster_group *group);

/* For what only muster's ranks can take part in. */
static inline muster_status mu_mixed_refuse(const muster_group *group, const char *what) {
    if (MU_LIKELY(!group->ledger.peers))
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_UNSUPPORTED, "a group with PyTorch's ranks takes no %s", what);
}

#endif
