/* The wire to the ranks on other machines.
 *
 * Data goes by UCX. Frames without any take the control links until UCX connects the pair, so
 * barriers and the checks of GPU calls need not wait for it. If UCX cannot connect the pair, data
 * takes the control links too. Frames are numbered, and the receiver puts them back in order,
 * whichever way each came. */
#ifndef MU_HOST_NETWORK_REMOTE_H
#define MU_HOST_NETWORK_REMOTE_H

#include "host/match.h"

typedef struct mu_remote mu_remote;

/* UCX starts later, in the background: in a CPU group for the first frame, and in a GPU group for
 * the first host buffer. `*remote` is to be destroyed even on error. */
muster_status mu_remote_create(mu_ledger *ledger, mu_health *health, mu_match *match,
                               mu_remote **remote);
void mu_remote_destroy(mu_remote *remote);

/* These two are called with the ledger's lock. */
mu_wire *mu_remote_begin(mu_remote *remote);
/* Stops polling, and has the UCX worker destroyed in the background. */
void mu_remote_halt(mu_remote *remote);

/* The rest are called without the lock, once begun, and block. */

/* If the wire has halted, waits until it touches no buffer any more. */
void mu_remote_await_halt(mu_remote *remote);
/* "ucx", or "tcp" if this rank or the peer is known to be without it. */
const char *mu_remote_transport(mu_remote *remote, int peer);
/* Waits until the peers have all that was sent to them, and halts. */
muster_status mu_remote_close(mu_remote *remote, int64_t deadline);

#endif
