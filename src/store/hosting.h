/* The stores that this process hosts, shared by reference count. */
#ifndef MU_STORE_HOSTING_H
#define MU_STORE_HOSTING_H

#include "store/endpoint.h"
#include "store/resolve.h"

typedef struct mu_hosted mu_hosted;

/* Starts a server on those of the addresses that are this machine's, or shares the one that runs
 * there. Port 0 is replaced in `endpoint`. MUSTER_PENDING, with the reason as the last error, means
 * that another process has the port or another machine has the address. */
muster_status mu_hosted_open(mu_endpoint *endpoint, const mu_addresses *addresses,
                             const char *token, const char *interface, mu_hosted **opened);
/* These three allow NULL. */
mu_hosted *mu_hosted_retain(mu_hosted *hosted);
void mu_hosted_release(mu_hosted *hosted);
/* Gives the other clients a moment to read bad news, since this process may be about to exit. */
void mu_hosted_linger(mu_hosted *hosted);

#endif
