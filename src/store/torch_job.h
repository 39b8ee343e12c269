/* The store of a job whose other ranks run PyTorch's NCCL backend, used as they use it. */
#ifndef MU_STORE_TORCH_JOB_H
#define MU_STORE_TORCH_JOB_H

#include "store/rendezvous.h"

/* Hosts or reaches the store, and is counted among the job's ranks. */
muster_status mu_torch_job_check_in(mu_rendezvous *rendezvous, mu_wait_limit limit);
/* After that, from any thread: writes or awaits the id of the default group's communicator that
 * PyTorch calls `name`. */
muster_status mu_torch_job_share_id(mu_rendezvous *rendezvous, const char *name, bool writes,
                                    void *id, size_t length, mu_wait_limit limit);

#endif
