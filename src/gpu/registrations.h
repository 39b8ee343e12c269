/* The buffers that the program has registered. All of these are called without the lock. */
#ifndef MU_GPU_REGISTRATIONS_H
#define MU_GPU_REGISTRATIONS_H

#include "gpu/backend.h"

/* In the context, by whoever has set the collective lane's `busy`. */
muster_status mu_registrations_add(mu_lane *lane, void *data, size_t bytes);
muster_status mu_registrations_remove(mu_lane *lane, void *data);
/* The same: the buffers stay listed, but the transport forgets them, or learns of them again. */
muster_status mu_registrations_suspend(mu_lane *lane);
muster_status mu_registrations_resume(mu_lane *lane);
/* Adds to a collective's signature which of its buffers are registered. */
void mu_registrations_sign(mu_gpu *gpu, mu_op *entry);
/* At the collective lane's end. Aborting needs no deregistration. */
void mu_registrations_clear(mu_gpu *gpu, bool deregister);

#endif
