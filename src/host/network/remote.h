/* The wire to the ranks on other machines.
 *
 * Data goes by UCX. Frames without any take the control links until UCX connects the pair, which
 * may be never, so barriers and the checks of GPU calls need no UCX. Frames are numbered, and the
 * receiver puts them back in order, whichever way each came. */
#ifndef MU_HOST_NETWORK_REMOTE_H
#define MU_HOST_NETWORK_REMOTE_H

#include "host/match.h"

typedef struct mu_remote mu_remote;

/* On the forming thread. Blocks while UCX starts, except in a GPU group, where that waits for the
 * first host buffer. UCX's absence is no error yet. `*remote` is to be destroyed even on error. */
muster_status mu_remote_create(mu_ledger *ledger, mu_health *health, mu_match *match,
                               mu_remote **remote);
void mu_remote_destroy(mu_remote *remote);

/* These three are called with the ledger's lock. */
mu_wire *mu_remote_begin(mu_remote *remote);
/* No buffer is touched after this. */
void mu_remote_halt(mu_remote *remote);
/* "ucx", or "none" if this rank or the peer is known to be without it. */
const char *mu_remote_transport(const mu_remote *remote, int peer);

/* Without the lock, once begun: waits until the peers have all that was sent to them, and halts. */
muster_status mu_remote_close(mu_remote *remote, int64_t deadline);

#endif
