/* Where a store is, as users write it. */
#ifndef MU_STORE_ENDPOINT_H
#define MU_STORE_ENDPOINT_H

#include "base/settings.h"

enum { MU_STORE_LABEL_CAPACITY = 320 };

typedef struct mu_endpoint {
    enum { MU_NO_STORE, MU_TCP_STORE, MU_LOCAL_STORE, MU_FILE_STORE } kind;
    char name[MU_PATH_CAPACITY]; /* a host, the name of an abstract socket, or a path */
    int port;
    char label[MU_STORE_LABEL_CAPACITY]; /* for messages */
} mu_endpoint;

/* "tcp://host:port", "tcp://[ipv6]:port" or "file:///path". Port 0 passes. */
muster_status mu_endpoint_parse(const char *address, mu_endpoint *endpoint);
/* The host may be in brackets. `origin` tells an error where it came from. */
muster_status mu_endpoint_tcp(const char *host, int port, const char *origin,
                              mu_endpoint *endpoint);
void mu_endpoint_set_port(mu_endpoint *endpoint, int port);
/* A store that only this user's processes on this machine can reach. */
void mu_endpoint_local(uint64_t job, mu_endpoint *endpoint);

#endif
