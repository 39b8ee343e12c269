/* The node's network: TCP listeners and connections, none of which ever blocks. All with the
 * control lock, except waiting. */
#ifndef MU_HEALTH_SOCKETS_H
#define MU_HEALTH_SOCKETS_H

#include "control/node.h"
#include "muster.h"

#include <sys/epoll.h>

typedef struct mu_sockets {
    mu_node *node;
    int epoll_fd;
    int wake_fd;
    mu_buffer listeners; /* one for each local address that a group uses */
    mu_map connections;
    int shortage; /* an errno, until the groups have been failed for it */
    bool has_backlog;
    /* A connection that a caller has made already, for the next dial of that address. */
    int spare_fd;
    mu_address spare_address;
} mu_sockets;

#define MU_EVENTS_PER_WAIT 64

/* `sockets` is to be closed even on error. */
muster_status mu_sockets_open(mu_sockets *sockets, mu_node *node);
/* Frees the node too, once no new connection can come. */
void mu_sockets_close(mu_sockets *sockets);
/* Makes sure of a listener on that address, and fills in its port. */
muster_status mu_sockets_listen(mu_sockets *sockets, mu_address *address);
/* Makes the waiting thread return whenever `fd` has something new to read. */
bool mu_sockets_watch(mu_sockets *sockets, int fd);
void mu_sockets_wake(mu_sockets *sockets);

/* Returns how many events there are. */
int mu_sockets_wait(const mu_sockets *sockets, struct epoll_event events[MU_EVENTS_PER_WAIT],
                    int64_t deadline);
void mu_sockets_handle(mu_sockets *sockets, const struct epoll_event *events, int count);

#endif
