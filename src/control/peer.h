/* The stream of notes to and from another process, which all groups share. It is reliable and in
 * order, over connections that need not be.
 *
 * Notes are numbered, and kept until a heartbeat acknowledges them. When a connection ends, or the
 * peer falls silent, a new one is dialled and starts with all that is unacknowledged. So an outage
 * is over when the network is back, and not when TCP's back-off next tries. A process is dead only
 * once its port refuses a connection. */
#ifndef MU_CONTROL_PEER_H
#define MU_CONTROL_PEER_H

#include "base/buffer.h"
#include "base/list.h"
#include "control/notes.h"

typedef struct mu_node mu_node;
typedef struct mu_peer mu_peer;

typedef struct mu_connection {
    mu_list in_owner; /* its peer's list, or the node's of those that have not said hello */
    mu_peer *peer;
    mu_buffer in;
    mu_buffer out;
    int64_t heard_ns;
    bool has_spoken;
    bool refused; /* set by a dial that fails at once */
    /* For the network's own use. */
    int handle;
    int error;
} mu_connection;

struct mu_peer {
    uint64_t process;
    mu_address address; /* unknown until a group links to it */
    uint8_t secret[MU_SECRET_SIZE];
    int users; /* links, and notes that wait for their group */
    bool dead;
    bool dialled_before;
    bool owes_heartbeat;
    bool unflushed;
    int fruitless; /* connections in a row that it has ended without a word */
    int64_t heard_ns;
    int64_t used_ns;
    int64_t dial_ns; /* no dial before then, so that one that fails at once is not repeated */
    uint64_t received;
    size_t received_bytes; /* since the last heartbeat */
    mu_buffer unacknowledged;
    mu_list connections;
    mu_connection *current; /* the one that carries our notes */
    mu_list in_unflushed;
};

typedef struct mu_peer_entry {
    uint64_t process;
    mu_peer *peer;
} mu_peer_entry;

/* NULL when out of memory. */
mu_peer *mu_peer_use(mu_node *node, const mu_peer_info *info);
void mu_peer_release(mu_node *node, mu_peer *peer);
/* Only queues, until the node's next step. False when out of memory. */
bool mu_peer_send(mu_node *node, mu_peer *peer, mu_route route, const mu_note *note);

/* Sends heartbeats, replaces connections that have stalled, and forgets unused peers. */
void mu_peers_check(mu_node *node);
void mu_peers_flush(mu_node *node);
void mu_peers_free(mu_node *node);

/* ---- Events from the network. The node's step must follow. ---- */

/* NULL when out of memory. */
mu_connection *mu_connection_accepted(mu_node *node, int handle);
/* False if the connection has been closed. */
bool mu_connection_received(mu_node *node, mu_connection *connection, const void *data,
                            size_t length);
void mu_connection_writable(mu_node *node, mu_connection *connection);

typedef enum mu_ending {
    MU_HUNG_UP,
    MU_REFUSED,
    MU_NO_ROUTE /* or any other error that says nothing about the peer */
} mu_ending;

/* Closes it. */
void mu_connection_ended(mu_node *node, mu_connection *connection, mu_ending ending);

#endif
