/* The store's server: one thread that serves every client and never blocks on any. */
#ifndef MU_STORE_SERVER_H
#define MU_STORE_SERVER_H

#include "muster.h"

enum { MU_SERVER_MOST_LISTENERS = 8, MU_SERVER_MOST_CONNECTIONS = 262144 };

typedef struct mu_server mu_server;

/* Takes over the listening sockets, even if it fails. An empty token admits everybody. */
muster_status mu_server_start(const int *listeners, int count, const char *token,
                              mu_server **started);
int mu_server_connection_count(const mu_server *server);
void mu_server_stop(mu_server *server);

#endif
