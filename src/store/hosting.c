#include "store/hosting.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "store/server.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Long enough for every rank that is already trying to connect to try again. */
#define SHORTEST_LIFE (200 * MU_MS)
#define LONGEST_LINGER (500 * MU_MS)

struct mu_hosted {
    mu_hosted *next;
    mu_server *server;
    mu_endpoint endpoint;
    int64_t started_at;
    unsigned fork_generation;
    int references;
};

typedef struct listeners {
    int fds[MU_SERVER_MOST_LISTENERS];
    int count;
    int failure; /* the errno of the last address that could not be had */
} listeners;

static mu_hosted *all_hosted;
static pthread_mutex_t hosted_lock = PTHREAD_MUTEX_INITIALIZER;

static void reset_in_child(void) {
    all_hosted = NULL;
    pthread_mutex_init(&hosted_lock, NULL);
}

static void guard_forks(void) {
    pthread_atfork(NULL, NULL, reset_in_child);
}

static void lock_hosted(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    pthread_mutex_lock(&hosted_lock);
}

static void keep(listeners *set, int fd) {
    if (fd >= 0)
        set->fds[set->count++] = fd;
    else
        set->failure = errno;
}

static void listen_at(listeners *set, mu_address address, mu_endpoint *endpoint) {
    mu_address_set_port(&address, endpoint->port);
    keep(set, mu_tcp_listen(&address));
    if (endpoint->port == 0 && set->count > 0)
        mu_endpoint_set_port(endpoint, mu_address_port(&address));
}

/* IPv6's socket usually serves IPv4 too, and the second one is then refused. */
static const mu_addresses everywhere = {
    .list = {{.v6 = {.sin6_family = AF_INET6}}, {.v4 = {.sin_family = AF_INET}}}, .count = 2};

static muster_status listen_on_tcp(listeners *set, mu_endpoint *endpoint,
                                   const mu_addresses *addresses, const char *interface) {
    if (addresses->listens_everywhere)
        addresses = &everywhere;
    /* If the address that clients try first is taken, serving a later one would split the job. */
    for (int i = 0; i < addresses->count && (set->count > 0 || set->failure != EADDRINUSE); i++)
        listen_at(set, addresses->list[i], endpoint);
    bool is_translated = set->count == 0 && set->failure == EADDRNOTAVAIL && *interface;
    if (!is_translated && !(set->count > 0 && addresses->is_loopback_alias))
        return MUSTER_OK;
    mu_address outward;
    muster_status status =
        mu_interface_address(interface, addresses->list[0].any.sa_family, &outward);
    if (status == MUSTER_OK)
        listen_at(set, outward, endpoint);
    return set->count > 0 ? MUSTER_OK : status;
}

static muster_status explain_failure(const mu_endpoint *endpoint, int failure) {
    if (failure == EADDRINUSE)
        return mu_error(MUSTER_PENDING, "cannot host the store at %s: the port is taken",
                        endpoint->label);
    if (failure == EADDRNOTAVAIL)
        return mu_error(MUSTER_PENDING,
                        "cannot host the store at %s: that is no address of this machine",
                        endpoint->label);
    errno = failure;
    return mu_error_errno(mu_is_shortage(failure) ? MUSTER_ERR_SYSTEM : MUSTER_ERR_RENDEZVOUS,
                          "cannot host the store at %s", endpoint->label);
}

static muster_status start_server(mu_endpoint *endpoint, const mu_addresses *addresses,
                                  const char *token, const char *interface, mu_server **server) {
    listeners set = {0};
    if (endpoint->kind == MU_LOCAL_STORE)
        keep(&set, mu_unix_listen(endpoint->name));
    else
        MU_TRY(listen_on_tcp(&set, endpoint, addresses, interface));
    if (set.count == 0)
        return explain_failure(endpoint, set.failure);
    return mu_server_start(set.fds, set.count, token, server);
}

static muster_status share_or_start(mu_endpoint *endpoint, const mu_addresses *addresses,
                                    const char *token, const char *interface, mu_hosted **opened) {
    mu_hosted *hosted = all_hosted;
    while (hosted && strcmp(hosted->endpoint.label, endpoint->label) != 0)
        hosted = hosted->next;
    if (!hosted) {
        mu_server *server = NULL;
        MU_TRY(start_server(endpoint, addresses, token, interface, &server));
        hosted = malloc(sizeof *hosted);
        if (!hosted) {
            mu_server_stop(server);
            return mu_out_of_memory();
        }
        *hosted = (mu_hosted){all_hosted, server, *endpoint, mu_now(), mu_fork_generation(), 0};
        all_hosted = hosted;
    }
    hosted->references++;
    *opened = hosted;
    return MUSTER_OK;
}

muster_status mu_hosted_open(mu_endpoint *endpoint, const mu_addresses *addresses,
                             const char *token, const char *interface, mu_hosted **opened) {
    lock_hosted();
    muster_status status = share_or_start(endpoint, addresses, token, interface, opened);
    pthread_mutex_unlock(&hosted_lock);
    return status;
}

static bool is_hosted_here(const mu_hosted *hosted) {
    return hosted && hosted->fork_generation == mu_fork_generation();
}

mu_hosted *mu_hosted_retain(mu_hosted *hosted) {
    if (!is_hosted_here(hosted))
        return NULL;
    lock_hosted();
    hosted->references++;
    pthread_mutex_unlock(&hosted_lock);
    return hosted;
}

/* The server stops under the lock, so that the next to open finds either it or a free port. */
void mu_hosted_release(mu_hosted *hosted) {
    if (!is_hosted_here(hosted))
        return;
    lock_hosted();
    if (--hosted->references == 0) {
        mu_hosted **link = &all_hosted;
        while (*link != hosted)
            link = &(*link)->next;
        *link = hosted->next;
        mu_server_stop(hosted->server);
        free(hosted);
    }
    pthread_mutex_unlock(&hosted_lock);
}

void mu_hosted_linger(mu_hosted *hosted) {
    if (!is_hosted_here(hosted))
        return;
    int64_t since = mu_now();
    mu_wait_limit limit = mu_wait_limit_for(LONGEST_LINGER);
    mu_sleep_until(hosted->started_at + SHORTEST_LIFE);
    while (mu_server_connection_count(hosted->server) > 1 &&
           mu_wait_limit_pause(limit, since) == MUSTER_OK)
        continue;
}
