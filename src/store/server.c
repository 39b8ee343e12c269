#include "store/server.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/socket.h"
#include "base/thread.h"
#include "store/framing.h"
#include "store/service.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

/* A stranger is a connection that has not been admitted yet. It gets less time when there are many,
 * or when descriptors have run out. */
#define STRANGER_TIME (10 * MU_SECOND)
#define CROWDED_STRANGER_TIME (100 * MU_MS)
#define ACCEPT_PAUSE (20 * MU_MS)
#define STRANGER_BYTES MU_KIB
/* A client is not served further until it has read this much of its replies. */
#define MOST_UNSENT MU_MIB
enum { CROWD = 256, BATCH = 256, READ_SIZE = 65536 };

typedef struct connection {
    mu_session session;
    mu_scan scan;
    mu_list link;
    int64_t accepted_at;
    size_t sent; /* of session.output */
    uint32_t events;
    int fd;
    bool is_stranger;
} connection;

struct mu_server {
    mu_service service;
    mu_thread thread;
    int poller;
    int stop_event;
    int listeners[MU_SERVER_MOST_LISTENERS];
    int listener_count;
    mu_list strangers; /* the oldest first */
    mu_list members;
    mu_list dropped; /* freed once no event can point at them */
    int stranger_count;
    _Atomic int connection_count;
    int64_t accept_again_at; /* MU_NEVER while accepting */
    bool warned_of_descriptors;
    char scratch[READ_SIZE];
};

static bool watch(mu_server *server, int change, int fd, uint32_t events, void *owner) {
    struct epoll_event event = {.events = events, .data.ptr = owner};
    return epoll_ctl(server->poller, change, fd, &event) == 0;
}

static void move_to(mu_list *list, connection *client) {
    mu_list_remove(&client->link);
    mu_list_append(list, &client->link);
}

static void drop(mu_server *server, connection *client) {
    /* Closing would not end the watch while a child between fork and exec shares the socket. */
    watch(server, EPOLL_CTL_DEL, client->fd, 0, NULL);
    mu_fd_close(&client->fd);
    mu_session_close(&server->service, &client->session);
    server->stranger_count -= client->is_stranger;
    server->connection_count--;
    move_to(&server->dropped, client);
}

static void free_dropped(mu_server *server) {
    MU_LIST_EACH(node, &server->dropped)
        free(MU_CONTAINER(node, connection, link));
    mu_list_init(&server->dropped);
}

/* ---- Serving one client ---- */

static bool is_transient(void) {
    return errno == EAGAIN || errno == EINTR;
}

static bool receive(mu_server *server, connection *client) {
    size_t most = client->is_stranger ? STRANGER_BYTES : sizeof server->scratch;
    ssize_t got = recv(client->fd, server->scratch, most, 0);
    if (got > 0)
        mu_buffer_append(&client->session.input, server->scratch, (size_t)got);
    return got > 0 || (got < 0 && is_transient());
}

static bool flush(connection *client) {
    mu_buffer *output = &client->session.output;
    mu_session_clear_woken(&client->session);
    if (output->failed || output->length == 0)
        return !output->failed;
    ssize_t sent =
        send(client->fd, output->data + client->sent, output->length - client->sent, MSG_NOSIGNAL);
    if (sent < 0)
        return is_transient();
    client->sent += (size_t)sent;
    if (client->sent == output->length) {
        mu_buffer_free(output);
        client->sent = 0;
    }
    return true;
}

static bool is_backed_up(const connection *client) {
    return client->session.output.length >= MOST_UNSENT;
}

static bool execute_requests(mu_server *server, connection *client) {
    mu_buffer *input = &client->session.input;
    size_t done = 0;
    while (done < input->length && !is_backed_up(client)) {
        mu_bytes rest = {input->data + done, input->length - done};
        mu_framing framing = mu_scan_request(&client->scan, rest);
        if (framing == MU_REQUEST_PARTIAL)
            break;
        if (framing == MU_REQUEST_BAD ||
            !mu_service_execute(&server->service, &client->session, rest.data))
            return false;
        done += client->scan.length;
        client->scan = (mu_scan){0};
    }
    mu_buffer_consume(input, done);
    if (input->length == 0 && !input->failed)
        mu_buffer_free(input);
    return true;
}

static bool admit_or_limit(mu_server *server, connection *client) {
    if (client->is_stranger && client->session.stage == MU_SESSION_ADMITTED) {
        client->is_stranger = false;
        server->stranger_count--;
        move_to(&server->members, client);
    }
    size_t held = client->session.input.length + client->session.output.length;
    return !client->is_stranger || held <= STRANGER_BYTES;
}

static bool await(mu_server *server, connection *client, uint32_t events) {
    if (events == client->events)
        return true;
    client->events = events;
    return watch(server, EPOLL_CTL_MOD, client->fd, events, client);
}

/* Does one bounded piece of work. Requests that were held back go on when the socket is writable,
 * so other clients get their turn in between. */
static void advance(mu_server *server, connection *client) {
    bool healthy = execute_requests(server, client);
    bool held_back = is_backed_up(client);
    healthy = flush(client) && healthy;
    bool must_write = held_back || client->session.output.length > 0;
    uint32_t events = (must_write ? EPOLLOUT : 0) | (held_back ? 0 : EPOLLIN);
    if (!healthy || !admit_or_limit(server, client) ||
        !mu_session_charge(&server->service, &client->session, 0) || !await(server, client, events))
        drop(server, client);
}

static void serve(mu_server *server, connection *client, uint32_t events) {
    if (client->fd < 0)
        return;
    if ((events & ~(uint32_t)EPOLLOUT) && !receive(server, client))
        drop(server, client);
    else
        advance(server, client);
}

static void answer_woken(mu_server *server) {
    mu_list *woken = &server->service.woken;
    while (!mu_list_empty(woken))
        advance(server, MU_CONTAINER(woken->next, connection, session.woken_link));
}

/* ---- Accepting ---- */

static void watch_listeners(mu_server *server, uint32_t events) {
    for (int i = 0; i < server->listener_count; i++)
        watch(server, EPOLL_CTL_MOD, server->listeners[i], events, server->listeners);
}

/* Those who wait to be accepted stay in the kernel's backlog. */
static void pause_accepting(mu_server *server) {
    if (errno == EMFILE && !server->warned_of_descriptors) {
        server->warned_of_descriptors = true;
        mu_log(MUSTER_LOG_WARN,
               "the store has run out of descriptors at %d connections; it needs one for each "
               "rank, so raise `ulimit -n`",
               server->connection_count);
    }
    server->accept_again_at = mu_now() + ACCEPT_PAUSE;
    watch_listeners(server, 0);
}

/* Anybody on the machine can dial an abstract socket. */
static bool is_another_user(int fd) {
    int domain = 0;
    socklen_t length = sizeof domain;
    getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &length);
    return domain == AF_UNIX && !mu_unix_peer_is_this_user(fd);
}

static void welcome(mu_server *server, int fd) {
    connection *client = is_another_user(fd) ? NULL : malloc(sizeof *client);
    if (!client || !watch(server, EPOLL_CTL_ADD, fd, EPOLLIN, client)) {
        free(client);
        mu_fd_close(&fd);
        return;
    }
    *client =
        (connection){.accepted_at = mu_now(), .events = EPOLLIN, .fd = fd, .is_stranger = true};
    mu_session_open(&client->session);
    mu_list_append(&server->strangers, &client->link);
    server->stranger_count++;
    server->connection_count++;
    serve(server, client, EPOLLIN);
}

static void accept_some(mu_server *server, int listener) {
    for (int i = 0; i < BATCH; i++) {
        errno = ENOBUFS;
        bool full = server->connection_count == MU_SERVER_MOST_CONNECTIONS;
        int fd = full ? -1 : mu_socket_accept(listener);
        if (fd < 0) {
            if (!is_transient() && errno != ECONNABORTED)
                pause_accepting(server);
            return;
        }
        welcome(server, fd);
    }
}

/* Returns when to look again. */
static int64_t expire_strangers(mu_server *server, int64_t now) {
    MU_LIST_EACH(node, &server->strangers) {
        connection *client = MU_CONTAINER(node, connection, link);
        bool crowded = server->stranger_count > CROWD || server->accept_again_at != MU_NEVER;
        int64_t expiry = client->accepted_at + (crowded ? CROWDED_STRANGER_TIME : STRANGER_TIME);
        if (expiry > now)
            return expiry;
        serve(server, client, EPOLLIN); /* the delay may have been this thread's */
        if (client->fd >= 0 && client->is_stranger)
            drop(server, client);
    }
    return MU_NEVER;
}

static int64_t run_timers(mu_server *server) {
    int64_t now = mu_now();
    int64_t next = expire_strangers(server, now);
    if (server->accept_again_at <= now) {
        server->accept_again_at = MU_NEVER;
        watch_listeners(server, EPOLLIN);
    }
    return MU_MIN(next, server->accept_again_at);
}

static void *run(void *arg) {
    mu_server *server = arg;
    struct epoll_event events[BATCH];
    for (;;) {
        int64_t next = run_timers(server);
        answer_woken(server);
        free_dropped(server);
        int count = epoll_wait(server->poller, events, BATCH, mu_ms_until(next));
        for (int i = 0; i < count; i++) {
            void *owner = events[i].data.ptr;
            if (owner == &server->stop_event)
                return NULL;
            if (owner != server->listeners)
                serve(server, owner, events[i].events);
            for (int l = 0; owner == server->listeners && l < server->listener_count; l++)
                accept_some(server, server->listeners[l]);
        }
    }
}

/* ---- Starting and stopping ---- */

static muster_status launch(mu_server *server) {
    mu_table *table = &server->service.table;
    server->poller = mu_fd_track(epoll_create1(EPOLL_CLOEXEC));
    server->stop_event = server->poller < 0 ? -1 : mu_event_open();
    bool ready = server->stop_event >= 0 &&
                 watch(server, EPOLL_CTL_ADD, server->stop_event, EPOLLIN, &server->stop_event);
    for (int i = 0; ready && i < server->listener_count; i++)
        ready = watch(server, EPOLL_CTL_ADD, server->listeners[i], EPOLLIN, server->listeners);
    if (!ready)
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot start the store");
    MU_TRY(mu_random_bytes(&table->seed, sizeof table->seed));
    return mu_thread_start(&server->thread, "muster-store", run, server);
}

static void close_listeners(const int *listeners, int count) {
    for (int i = 0; i < count; i++)
        mu_fd_close(&(int){listeners[i]});
}

muster_status mu_server_start(const int *listeners, int count, const char *token,
                              mu_server **started) {
    mu_server *server = calloc(1, sizeof *server);
    if (!server) {
        close_listeners(listeners, count);
        return mu_out_of_memory();
    }
    memcpy(server->listeners, listeners, count * sizeof *listeners);
    server->listener_count = count;
    server->accept_again_at = MU_NEVER;
    snprintf(server->service.token, sizeof server->service.token, "%s", token);
    mu_list_init(&server->service.woken);
    mu_list_init(&server->strangers);
    mu_list_init(&server->members);
    mu_list_init(&server->dropped);
    muster_status status = launch(server);
    if (status == MUSTER_OK)
        *started = server;
    else
        mu_server_stop(server);
    return status;
}

int mu_server_connection_count(const mu_server *server) {
    return server->connection_count;
}

static void drop_all(mu_server *server, mu_list *clients) {
    MU_LIST_EACH(node, clients)
        drop(server, MU_CONTAINER(node, connection, link));
}

void mu_server_stop(mu_server *server) {
    if (server->thread.started)
        mu_event_signal(server->stop_event);
    mu_thread_join(&server->thread);
    close_listeners(server->listeners, server->listener_count);
    drop_all(server, &server->strangers);
    drop_all(server, &server->members);
    free_dropped(server);
    mu_table_free(&server->service.table);
    mu_fd_close(&server->stop_event);
    mu_fd_close(&server->poller);
    free(server);
}
