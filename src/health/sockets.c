#include "health/sockets.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/socket.h"

#include <errno.h>

/* So that one busy connection does not keep the thread from the rest. */
enum { READS_PER_EVENT = 16, ACCEPTS_PER_EVENT = 64 };
enum { CONNECTION_EVENTS = EPOLLIN | EPOLLOUT | EPOLLRDHUP };

typedef struct listener {
    mu_address requested; /* with port 0 */
    mu_address bound;
    int fd;
} listener;

typedef struct connection_entry {
    uint64_t fd;
    mu_connection *connection;
} connection_entry;

static size_t listener_count(const mu_sockets *sockets) {
    return sockets->listeners.length / sizeof(listener);
}

static listener *listener_at(const mu_sockets *sockets, size_t index) {
    return (listener *)(void *)sockets->listeners.data + index;
}

static bool is_same_address(const mu_address *a, const mu_address *b) {
    return memcmp(a, b, mu_address_length(a)) == 0;
}

/* Events name a descriptor and not a pointer, since another thread may close it meanwhile. */
static bool watch(mu_sockets *sockets, int operation, int fd, uint32_t events) {
    struct epoll_event event = {.events = events | EPOLLET, .data.fd = fd};
    return epoll_ctl(sockets->epoll_fd, operation, fd, &event) == 0;
}

bool mu_sockets_watch(mu_sockets *sockets, int fd) {
    return watch(sockets, EPOLL_CTL_ADD, fd, EPOLLIN);
}

static bool adopt(mu_sockets *sockets, mu_connection *connection) {
    connection_entry *entry = mu_map_insert(&sockets->connections, connection->handle);
    if (entry)
        entry->connection = connection;
    if (entry && watch(sockets, EPOLL_CTL_ADD, connection->handle, CONNECTION_EVENTS))
        return true;
    sockets->shortage = entry ? errno : ENOMEM;
    return false;
}

static bool dial(void *self, mu_connection *connection, const mu_address *address) {
    mu_sockets *sockets = self;
    bool has_spare = sockets->spare_fd >= 0 && is_same_address(address, &sockets->spare_address);
    connection->handle = has_spare ? sockets->spare_fd : mu_tcp_dial(address);
    if (has_spare)
        sockets->spare_fd = -1;
    if (connection->handle >= 0)
        return adopt(sockets, connection);
    connection->refused = errno == ECONNREFUSED;
    if (mu_is_shortage(errno) || errno == EADDRNOTAVAIL)
        sockets->shortage = errno;
    return false;
}

/* A write that fails blames nobody: what the peer said before it went is still to be read. */
static size_t write_some(void *self, mu_connection *connection, const void *data, size_t length) {
    (void)self;
    ssize_t sent = send(connection->handle, data, length, MSG_NOSIGNAL);
    if (sent >= 0 || errno == EAGAIN)
        return MU_MAX(sent, 0);
    if (connection->error == 0)
        connection->error = errno; /* a socket reports its error only once */
    return length;
}

static void close_connection(void *self, mu_connection *connection) {
    mu_sockets *sockets = self;
    mu_map_remove(&sockets->connections, connection->handle);
    mu_fd_close(&connection->handle);
}

muster_status mu_sockets_open(mu_sockets *sockets, mu_node *node) {
    *sockets = (mu_sockets){.node = node,
                            .epoll_fd = mu_fd_track(epoll_create1(EPOLL_CLOEXEC)),
                            .wake_fd = -1,
                            .connections = MU_MAP_OF(connection_entry),
                            .spare_fd = -1};
    node->network = (mu_network){sockets, dial, write_some, close_connection};
    if (sockets->epoll_fd >= 0)
        sockets->wake_fd = mu_event_open();
    if (sockets->wake_fd < 0 || !mu_sockets_watch(sockets, sockets->wake_fd))
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot set up the control thread's events");
    return MUSTER_OK;
}

void mu_sockets_close(mu_sockets *sockets) {
    for (size_t i = 0; i < listener_count(sockets); i++)
        mu_fd_close(&listener_at(sockets, i)->fd);
    mu_node_free(sockets->node);
    mu_fd_close(&sockets->wake_fd);
    mu_fd_close(&sockets->epoll_fd);
    mu_buffer_free(&sockets->listeners);
    mu_map_free(&sockets->connections);
}

muster_status mu_sockets_listen(mu_sockets *sockets, mu_address *address) {
    mu_address_set_port(address, 0);
    for (size_t i = 0; i < listener_count(sockets); i++) {
        if (is_same_address(address, &listener_at(sockets, i)->requested)) {
            *address = listener_at(sockets, i)->bound;
            return MUSTER_OK;
        }
    }
    listener added = {.requested = *address, .bound = *address};
    sockets->listeners.failed = false;
    if (!mu_buffer_reserve(&sockets->listeners, sizeof added))
        return mu_out_of_memory();
    added.fd = mu_tcp_listen(&added.bound);
    if (added.fd < 0 || !mu_sockets_watch(sockets, added.fd)) {
        mu_fd_close(&added.fd);
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot listen for control links");
    }
    mu_buffer_append(&sockets->listeners, &added, sizeof added);
    *address = added.bound;
    return MUSTER_OK;
}

void mu_sockets_wake(mu_sockets *sockets) {
    mu_event_signal(sockets->wake_fd);
}

int mu_sockets_wait(const mu_sockets *sockets, struct epoll_event events[MU_EVENTS_PER_WAIT],
                    int64_t deadline) {
    int count = epoll_wait(sockets->epoll_fd, events, MU_EVENTS_PER_WAIT, mu_ms_until(deadline));
    return MU_MAX(count, 0);
}

static mu_ending ending_of(int error) {
    if (error == ECONNREFUSED)
        return MU_REFUSED;
    return error == 0 || error == ECONNRESET || error == EPIPE ? MU_HUNG_UP : MU_NO_ROUTE;
}

static void read_from(mu_sockets *sockets, mu_connection *connection, bool may_have_ended) {
    char data[16 * MU_KIB];
    for (int reads = 0; reads < READS_PER_EVENT; reads++) {
        ssize_t got = recv(connection->handle, data, sizeof data, 0);
        if (got < 0 && errno == EAGAIN)
            return;
        if (got <= 0) {
            int error = connection->error ? connection->error : got < 0 ? errno : 0;
            mu_connection_ended(sockets->node, connection, ending_of(error));
            return;
        }
        if (!mu_connection_received(sockets->node, connection, data, got) ||
            ((size_t)got < sizeof data && !may_have_ended))
            return;
    }
    watch(sockets, EPOLL_CTL_MOD, connection->handle, CONNECTION_EVENTS); /* to come back to it */
}

static void accept_from(mu_sockets *sockets, int listener_fd) {
    for (int accepted = 0; accepted < ACCEPTS_PER_EVENT; accepted++) {
        int fd = mu_socket_accept(listener_fd);
        if (fd < 0 && mu_is_shortage(errno)) {
            sockets->shortage = errno;
            sockets->has_backlog = true;
        }
        if (fd < 0 && errno != ECONNABORTED)
            return;
        mu_connection *connection = fd < 0 ? NULL : mu_connection_accepted(sockets->node, fd);
        if (!connection)
            mu_fd_close(&fd);
        else if (adopt(sockets, connection))
            read_from(sockets, connection, false);
        else
            mu_connection_ended(sockets->node, connection, MU_NO_ROUTE);
    }
    watch(sockets, EPOLL_CTL_MOD, listener_fd, EPOLLIN);
}

void mu_sockets_handle(mu_sockets *sockets, const struct epoll_event *events, int count) {
    bool has_callers = sockets->has_backlog;
    sockets->has_backlog = false;
    for (const struct epoll_event *event = events; event < events + count; event++) {
        const connection_entry *entry = mu_map_find(&sockets->connections, event->data.fd);
        if (!entry) {
            has_callers |= event->data.fd != sockets->wake_fd;
            continue;
        }
        if (event->events & EPOLLOUT)
            mu_connection_writable(sockets->node, entry->connection);
        if (event->events & ~EPOLLOUT)
            read_from(sockets, entry->connection, event->events & ~(EPOLLIN | EPOLLOUT));
    }
    for (size_t i = 0; i < listener_count(sockets) && has_callers; i++)
        accept_from(sockets, listener_at(sockets, i)->fd);
}
