/* Choosing the transport, and connecting the first lanes. */
#ifndef MU_GPU_FORM_H
#define MU_GPU_FORM_H

#include "gpu/backend.h"

/* Gives a new group the transport that it starts with. */
muster_status mu_transports_create(mu_gpu *gpu);
void mu_transports_destroy(mu_gpu *gpu);
/* On the forming thread. Runs `agree` in the context, and then lets the lanes connect. */
muster_status mu_gpu_connect(mu_gpu *gpu, muster_status (*agree)(mu_gpu *gpu));

#endif
