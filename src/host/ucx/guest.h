/* Loading UCX without letting it take over the process. */
#ifndef MU_HOST_UCX_GUEST_H
#define MU_HOST_UCX_GUEST_H

#include "base/text.h"
#include "muster.h"

/* One thread at a time. If dlopen fails, this succeeds with `*handle` NULL. */
muster_status mu_ucx_dlopen(const char *file, void **handle);
/* Adds ",mlx5_0:1" and the like for this machine's RDMA ports; returns how many there are. */
size_t mu_text_add_rdma_ports(mu_text *text);

#endif
