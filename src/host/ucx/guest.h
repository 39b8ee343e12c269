/* Loading UCX without letting it take over the process. */
#ifndef MU_HOST_UCX_GUEST_H
#define MU_HOST_UCX_GUEST_H

#include "muster.h"

/* One thread at a time. If dlopen fails, this succeeds with `*handle` NULL. */
muster_status mu_ucx_dlopen(const char *file, void **handle);

#endif
