#include "control/node.h"
#include "control/note_queue.h"

#include "base/error.h"
#include "base/hash.h"

#include <stdlib.h>

/* Whoever hangs up on this many hellos is not the process that once had the port. */
enum { MOST_FRUITLESS = 8, MOST_STRANGERS = 128 };
#define ROOM_KEPT (4 * MU_KIB)
#define ACKNOWLEDGE_AFTER (64 * MU_KIB)

static mu_connection *connection_at(mu_list *item) {
    return MU_CONTAINER(item, mu_connection, in_owner);
}

static void mark_unflushed(mu_node *node, mu_peer *peer) {
    if (!peer->unflushed)
        mu_list_append(&node->unflushed, &peer->in_unflushed);
    peer->unflushed = true;
}

static mu_peer *find_or_add(mu_node *node, uint64_t process) {
    mu_peer_entry *entry = mu_map_insert(&node->peers, process);
    if (!entry || entry->peer)
        return entry ? entry->peer : NULL;
    mu_peer *peer = entry->peer = calloc(1, sizeof *peer);
    if (!peer) {
        mu_map_remove(&node->peers, process);
        return NULL;
    }
    peer->process = process;
    peer->heard_ns = peer->used_ns = node->clock.now;
    mu_list_init(&peer->connections);
    return peer;
}

mu_peer *mu_peer_use(mu_node *node, const mu_peer_info *info) {
    mu_peer *peer = find_or_add(node, info->process);
    if (!peer)
        return NULL;
    if (peer->users++ == 0)
        peer->heard_ns = node->clock.now;
    if (!peer->address.any.sa_family) {
        peer->address = info->address;
        memcpy(peer->secret, info->secret, sizeof peer->secret);
    }
    return peer;
}

void mu_peer_release(mu_node *node, mu_peer *peer) {
    peer->users--;
    peer->used_ns = node->clock.now;
}

bool mu_peer_send(mu_node *node, mu_peer *peer, mu_route route, const mu_note *note) {
    mu_buffer *kept = &peer->unacknowledged;
    size_t start = kept->length;
    if (peer->dead)
        return true;
    if (!mu_queue_note(kept, (mu_note_header){.serial = ++node->serial, .route = route}, note))
        return false;
    if (peer->current)
        mu_buffer_append(&peer->current->out, kept->data + start, kept->length - start);
    peer->used_ns = node->clock.now;
    mark_unflushed(node, peer);
    return true;
}

/* ---- Connections ---- */

static mu_connection *add_connection(mu_node *node, mu_list *owner) {
    mu_connection *connection = calloc(1, sizeof *connection);
    if (!connection)
        return NULL;
    connection->heard_ns = node->clock.now;
    connection->handle = -1;
    mu_list_append(owner, &connection->in_owner);
    return connection;
}

static void close_connection(mu_node *node, mu_connection *connection) {
    if (connection->handle >= 0)
        node->network.close(node->network.self, connection);
    if (!connection->peer)
        node->stranger_count--;
    else if (connection->peer->current == connection)
        connection->peer->current = NULL;
    mu_list_remove(&connection->in_owner);
    mu_buffer_free(&connection->in);
    mu_buffer_free(&connection->out);
    free(connection);
}

static void make_current(mu_node *node, mu_connection *connection) {
    mu_peer *peer = connection->peer;
    peer->current = connection;
    mu_buffer_append(&connection->out, peer->unacknowledged.data, peer->unacknowledged.length);
    mark_unflushed(node, peer);
}

static void queue_on(mu_connection *connection, uint64_t serial, const mu_note *note) {
    if (!mu_queue_note(&connection->out, (mu_note_header){.serial = serial}, note))
        connection->out.failed = true;
}

static void queue_heartbeat(mu_connection *connection) {
    queue_on(connection, connection->peer->received, &(mu_note){.type = MU_NOTE_HEARTBEAT});
}

static bool can_dial(const mu_node *node, const mu_peer *peer) {
    return !peer->dead && peer->address.any.sa_family && peer->process != node->process &&
           (peer->users > 0 || peer->unacknowledged.length > 0);
}

static void dial(mu_node *node, mu_peer *peer) {
    mu_hello hello = {.version = MU_PROTOCOL_VERSION,
                      .kind = peer->dialled_before ? MU_HELLO_AGAIN : MU_HELLO_FIRST,
                      .process = node->process};
    mu_connection *connection = add_connection(node, &peer->connections);
    peer->dialled_before = true;
    if (!connection)
        return;
    connection->peer = peer;
    memcpy(hello.secret, peer->secret, sizeof hello.secret);
    queue_on(connection, 0, MU_NOTE(MU_NOTE_HELLO, &hello));
    if (!node->network.dial(node->network.self, connection, &peer->address)) {
        mu_connection_ended(node, connection, connection->refused ? MU_REFUSED : MU_NO_ROUTE);
        return;
    }
    if (!peer->current)
        make_current(node, connection);
    mark_unflushed(node, peer);
}

static mu_connection *find_working(mu_peer *peer) {
    mu_connection *latest = NULL;
    MU_LIST_EACH(item, &peer->connections) {
        mu_connection *next = connection_at(item);
        if (next->has_spoken && (!latest || next->heard_ns >= latest->heard_ns))
            latest = next;
    }
    return latest;
}

void mu_connection_ended(mu_node *node, mu_connection *connection, mu_ending ending) {
    mu_peer *peer = connection->peer;
    if (peer && ending == MU_HUNG_UP && !connection->has_spoken)
        peer->fruitless++;
    close_connection(node, connection);
    if (!peer)
        return;
    /* The last words of a dead process may still be unread on another connection. */
    mu_connection *other = find_working(peer);
    if (other && !peer->current) {
        make_current(node, other);
    } else if (!other && (ending == MU_REFUSED || peer->fruitless >= MOST_FRUITLESS)) {
        peer->dead = true;
        mu_buffer_free(&peer->unacknowledged);
        node->deaths++;
    } else if (!peer->current && ending == MU_HUNG_UP) {
        peer->dial_ns = 0;
        mark_unflushed(node, peer);
    }
}

/* The oldest gives way, since a real peer's hello comes right behind its connection. */
mu_connection *mu_connection_accepted(mu_node *node, int handle) {
    if (node->stranger_count == MOST_STRANGERS)
        close_connection(node, connection_at(node->strangers.next));
    mu_connection *connection = add_connection(node, &node->strangers);
    if (connection) {
        connection->handle = handle;
        node->stranger_count++;
    }
    return connection;
}

void mu_connection_writable(mu_node *node, mu_connection *connection) {
    if (connection->peer && connection->out.length > 0)
        mark_unflushed(node, connection->peer);
}

/* ---- Receiving ---- */

static bool greet(mu_node *node, mu_connection *connection, const mu_note_header *header,
                  mu_note *note) {
    mu_hello hello;
    if (note->type != MU_NOTE_HELLO || !mu_note_take(note, &hello, sizeof hello) ||
        !mu_secrets_equal(hello.secret, node->secret, sizeof node->secret) ||
        hello.version != MU_PROTOCOL_VERSION)
        return false;
    if (hello.kind == MU_HELLO_PROBE && mu_node_is_open(node, header->route.to_endpoint))
        node->network.write(node->network.self, connection, &node->pid, sizeof node->pid);
    if (hello.kind >= MU_HELLO_PROBE || hello.process == node->process)
        return false;
    mu_peer *peer = connection->peer = find_or_add(node, hello.process);
    if (!peer)
        return false;
    node->stranger_count--;
    mu_list_remove(&connection->in_owner);
    mu_list_append(&peer->connections, &connection->in_owner);
    peer->used_ns = node->clock.now;
    queue_heartbeat(connection);
    if (!peer->current || hello.kind == MU_HELLO_AGAIN)
        make_current(node, connection);
    mark_unflushed(node, peer);
    return true;
}

static void acknowledge(mu_peer *peer, uint64_t serial) {
    size_t done = 0;
    mu_note_header header;
    mu_note note;
    for (size_t at = 0;
         mu_next_note(&peer->unacknowledged, &at, &header, &note) && header.serial <= serial;)
        done = at;
    mu_buffer_consume(&peer->unacknowledged, done);
}

static bool take_note(mu_node *node, mu_connection *connection, const mu_note_header *header,
                      mu_note *note) {
    mu_peer *peer = connection->peer;
    if (!peer)
        return greet(node, connection, header, note);
    if (!connection->has_spoken && connection != peer->current)
        make_current(node, connection);
    if (note->type == MU_NOTE_HEARTBEAT) {
        acknowledge(peer, header->serial);
        return true;
    }
    if (header->serial > peer->received && !mu_node_deliver(node, peer, header, note))
        return false;
    peer->received = MU_MAX(peer->received, header->serial);
    peer->received_bytes += sizeof *header + header->length;
    peer->used_ns = node->clock.now;
    if (header->type == MU_NOTE_PING || peer->received_bytes >= ACKNOWLEDGE_AFTER) {
        peer->owes_heartbeat = true;
        mark_unflushed(node, peer);
    }
    return true;
}

/* Looks at a header before its body has come, so that a false length takes no memory. */
static bool is_within_limits(const mu_connection *connection, size_t at) {
    mu_note_header header;
    if (connection->in.length - at < offsetof(mu_note_header, serial))
        return true;
    memcpy(&header, connection->in.data + at, offsetof(mu_note_header, serial));
    if (!connection->peer)
        return header.type == MU_NOTE_HELLO && header.length == sizeof(mu_hello);
    return header.type > MU_NOTE_HELLO && header.type < MU_NOTE_TYPE_COUNT &&
           header.length <= MU_LONGEST_NOTE;
}

static bool take_notes(mu_node *node, mu_connection *connection) {
    size_t at = 0;
    mu_note_header header;
    mu_note note;
    while (is_within_limits(connection, at)) {
        if (!mu_next_note(&connection->in, &at, &header, &note)) {
            mu_buffer_consume(&connection->in, at);
            return true;
        }
        if (!take_note(node, connection, &header, &note))
            return false;
        connection->has_spoken = true;
    }
    return false;
}

bool mu_connection_received(mu_node *node, mu_connection *connection, const void *data,
                            size_t length) {
    mu_buffer_append(&connection->in, data, length);
    if (connection->in.failed || !take_notes(node, connection)) {
        mu_connection_ended(node, connection, MU_NO_ROUTE);
        return false;
    }
    if (connection->peer && connection->has_spoken) {
        connection->heard_ns = connection->peer->heard_ns = node->clock.now;
        connection->peer->fruitless = 0;
    }
    return true;
}

/* ---- Flushing ---- */

/* For ranks that are threads of one process. */
static void deliver_to_self(mu_node *node, mu_peer *self) {
    mu_buffer notes = self->unacknowledged;
    mu_note_header header;
    mu_note note;
    self->unacknowledged = (mu_buffer){0};
    for (size_t at = 0; mu_next_note(&notes, &at, &header, &note);) {
        if (!mu_node_deliver(node, self, &header, &note))
            mu_node_report_shortage(node, "out of memory");
    }
    mu_buffer_free(&notes);
}

static void flush_peer(mu_node *node, mu_peer *peer) {
    if (!peer->current && node->clock.now >= peer->dial_ns && can_dial(node, peer)) {
        peer->dial_ns = node->clock.now + node->heartbeat_ns;
        dial(node, peer);
    }
    if (peer->current && peer->owes_heartbeat) {
        queue_heartbeat(peer->current);
        peer->owes_heartbeat = false;
        peer->received_bytes = 0;
    }
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it misses that a failed dial has left the list */
    MU_LIST_EACH(item, &peer->connections) {
        mu_connection *connection = connection_at(item);
        mu_buffer *out = &connection->out;
        if (out->failed)
            mu_connection_ended(node, connection, MU_NO_ROUTE);
        else if (out->length > 0)
            mu_buffer_consume(
                out, node->network.write(node->network.self, connection, out->data, out->length));
    }
}

void mu_peers_flush(mu_node *node) {
    while (!mu_list_empty(&node->unflushed)) {
        mu_peer *peer = MU_CONTAINER(node->unflushed.next, mu_peer, in_unflushed);
        mu_list_remove(&peer->in_unflushed);
        peer->unflushed = false;
        if (peer->process == node->process) {
            node->stirred = true;
            deliver_to_self(node, peer);
        } else {
            flush_peer(node, peer);
        }
    }
}

/* ---- From time to time ---- */

static void free_peer(mu_node *node, mu_peer *peer) {
    MU_LIST_EACH(item, &peer->connections) {
        close_connection(node, connection_at(item));
    }
    if (peer->unflushed)
        mu_list_remove(&peer->in_unflushed);
    mu_map_remove(&node->peers, peer->process);
    mu_buffer_free(&peer->unacknowledged);
    free(peer);
}

/* What a closed group had left to say is offered for as long as anybody would wait for it. */
static bool is_finished(const mu_node *node, const mu_peer *peer) {
    int64_t wait = peer->unacknowledged.length > 0 ? 2 * node->liveness_ns : node->heartbeat_ns;
    return peer->users == 0 && node->clock.now - peer->used_ns > wait;
}

/* Forming can leave megabytes of room behind. */
static void trim(mu_buffer *buffer) {
    if (buffer->length == 0 && !buffer->failed && buffer->capacity > ROOM_KEPT)
        mu_buffer_free(buffer);
}

static void check_peer(mu_node *node, mu_peer *peer) {
    int64_t stalled_since = node->clock.now - node->heartbeat_ns * 5 / 2;
    MU_LIST_EACH(item, &peer->connections) {
        mu_connection *connection = connection_at(item);
        trim(&connection->in);
        trim(&connection->out);
        if (connection != peer->current && connection->heard_ns < stalled_since)
            close_connection(node, connection);
    }
    if (peer->current && peer->heard_ns < stalled_since && can_dial(node, peer))
        dial(node, peer);
    trim(&peer->unacknowledged);
    peer->owes_heartbeat = true;
    peer->dial_ns = 0;
    mark_unflushed(node, peer);
}

void mu_peers_check(mu_node *node) {
    for (size_t i = node->peers.count; i-- > 0;) {
        mu_peer *peer = ((mu_peer_entry *)mu_map_at(&node->peers, i))->peer;
        if (is_finished(node, peer))
            free_peer(node, peer);
        else if (peer->process != node->process)
            check_peer(node, peer);
    }
    MU_LIST_EACH(item, &node->strangers) {
        if (node->clock.now - connection_at(item)->heard_ns > node->liveness_ns)
            close_connection(node, connection_at(item));
    }
}

void mu_peers_free(mu_node *node) {
    for (size_t i = node->peers.count; i-- > 0;)
        free_peer(node, ((mu_peer_entry *)mu_map_at(&node->peers, i))->peer);
    MU_LIST_EACH(item, &node->strangers) {
        close_connection(node, connection_at(item));
    }
    mu_map_free(&node->peers);
}
