/* The host backend of one group. It moves host buffers, and checks the calls of GPU operations. */
#ifndef MU_HOST_HOST_H
#define MU_HOST_HOST_H

#include "health/health.h"

typedef struct mu_host mu_host;

muster_status mu_host_create(mu_ledger *ledger, mu_health *health, mu_host **host);
/* On the forming thread, once the ranks have met. Blocks. */
muster_status mu_host_form(mu_host *host);
/* From then on, for the GPU backend. */
const struct mu_segment *mu_host_segment(const mu_host *host);
/* With the ledger's lock, once all ranks have formed: what was posted meanwhile begins to move. */
void mu_host_begin(mu_host *host);
/* Once nothing is pending, and before the peers are told. Ends by the deadline. */
muster_status mu_host_close(mu_host *host, int64_t deadline);
void mu_host_destroy(mu_host *host);

/* With the ledger's lock. Takes over one part of a posted operation, and does what can be done at
 * once. The caller polls the backend before it drops the lock, or else calls mu_host_poll. */
void mu_host_submit(mu_host *host, mu_op *op);
void mu_host_poll(mu_host *host);
/* For muster_group_transport. Without the lock, as it may load UCX. */
const char *mu_host_transport(mu_host *host, int peer);
/* How many operations have read a peer's buffer in place. */
uint64_t mu_host_reads_in_place(mu_host *host);

#endif
