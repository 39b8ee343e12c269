/* The control plane of one process: its peers, and the groups that share them.
 *
 * All of src/control/ is state machines. They read no clock, make no system call, take no lock and
 * never wait. Their driver (src/health/, or the simulator in tests/sim/) does this, one thread at a
 * time: it advances the clock, passes in an event or a call, lets the node take a step, and then
 * looks at each group's `news`. Times are those of the node's clock unless a comment says
 * otherwise.
 */
#ifndef MU_CONTROL_NODE_H
#define MU_CONTROL_NODE_H

#include "base/clock.h"
#include "control/map.h"
#include "control/peer.h"
#include "control/run_clock.h"

typedef struct mu_control mu_control;

/* None of these may block or call the node. */
typedef struct mu_network {
    void *self;
    /* Starts to connect, and sets the handle. False if that fails at once. */
    bool (*dial)(void *self, mu_connection *connection, const mu_address *address);
    /* Returns how many bytes it took. After an error it takes all, and reading ends later. */
    size_t (*write)(void *self, mu_connection *connection, const void *data, size_t length);
    void (*close)(void *self, mu_connection *connection);
} mu_network;

/* What a rank had done when it closed its group. */
typedef struct mu_farewell {
    uint64_t collectives;
    uint64_t changes; /* splits and grows that it knew to have completed */
    uint64_t shrinks;
    uint64_t survivors_digest; /* of the last of them */
    int64_t backers;
} mu_farewell;

/* See liveness.c. */
typedef struct mu_past_suspicion {
    uint64_t process;
    int64_t faded_ns;
} mu_past_suspicion;

struct mu_node {
    uint64_t process;
    int32_t pid;
    uint8_t secret[MU_SECRET_SIZE];
    mu_network network;
    /* Hears when this process puts out a rank that may still be alive. May be NULL. */
    void (*on_put_out)(const char *host, int pid);
    mu_run_clock clock;
    int64_t liveness_ns; /* the shortest that any group has had */
    int64_t heartbeat_ns;
    int64_t check_ns;
    bool stirred; /* the step must go round once more */

    mu_map peers;
    mu_list unflushed;
    mu_list strangers;
    int stranger_count;
    uint64_t serial;
    uint64_t deaths;
    mu_map past_suspicions;

    mu_map endpoints;
    mu_list groups;
    mu_buffer closed; /* the farewells of the latest endpoints to close */
};

/* `node` starts as zero with its first five fields filled in. */
void mu_node_init(mu_node *node);
/* Once its groups are freed. */
void mu_node_free(mu_node *node);
/* Acts on all that has happened. Returns when the next step is due, on the system's clock. */
int64_t mu_node_step(mu_node *node);
/* The process is out of descriptors or memory, which fails its groups. */
void mu_node_report_shortage(mu_node *node, const char *cause);

/* An endpoint opens before any other rank can know of it, which may be before its group exists.
 * Notes for it are kept meanwhile. False when out of memory. */
bool mu_node_open_endpoint(mu_node *node, uint64_t endpoint, int64_t liveness_ns);
void mu_node_attach(mu_node *node, uint64_t endpoint, mu_control *control);
/* Whoever calls on it afterwards is told so. `farewell` is NULL if it never had a group. */
void mu_node_close_endpoint(mu_node *node, uint64_t endpoint, const mu_farewell *farewell);
bool mu_node_is_open(const mu_node *node, uint64_t endpoint);

/* From a peer's stream. False if the note could not be kept, and must be sent again. */
bool mu_node_deliver(mu_node *node, mu_peer *peer, const mu_note_header *header, mu_note *note);

#endif
