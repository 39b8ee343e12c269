/* The transport of ranks that have a GPU each. A lane is an NCCL communicator. */
#ifndef MU_GPU_NCCL_TRANSPORT_H
#define MU_GPU_NCCL_TRANSPORT_H

#include "gpu/backend.h"

extern const mu_transport mu_nccl_transport;
/* Large groups get one bootstrap root for this many ranks. Tests lower it. */
extern int mu_ranks_per_root;

/* Fast: does not load NCCL. */
muster_status mu_nccl_group_create(mu_gpu *gpu);
void mu_nccl_group_destroy(mu_gpu *gpu);
/* On the forming thread, in the context: agrees on what the group's communicator is made from. */
muster_status mu_nccl_form(mu_gpu *gpu);

#endif
