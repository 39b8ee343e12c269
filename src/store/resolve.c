#include "store/resolve.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/settings.h"
#include "base/thread.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static mu_address address_from(const struct sockaddr *source) {
    mu_address address = {.v6 = {0}};
    memcpy(&address, source, source->sa_family == AF_INET ? sizeof address.v4 : sizeof address.v6);
    return address;
}

static bool add_numeric(const char *host, mu_addresses *addresses) {
    bool is_numeric = mu_address_parse(host, &addresses->list[addresses->count]);
    addresses->count += is_numeric;
    return is_numeric;
}

/* getaddrinfo cannot be interrupted, so it runs on a thread that the caller may abandon. */
typedef struct lookup {
    _Atomic int references;
    _Atomic bool finished;
    int done_event;
    int failure;
    mu_addresses found;
    char host[MU_WORD_CAPACITY];
} lookup;

static void release_lookup(lookup *job) {
    if (--job->references > 0)
        return;
    mu_fd_close(&job->done_event);
    free(job);
}

static void *run_lookup(void *arg) {
    lookup *job = arg;
    mu_addresses *found = &job->found;
    struct addrinfo *results = NULL;
    job->failure =
        getaddrinfo(job->host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &results);
    if (!job->failure) {
        for (struct addrinfo *at = results; at && found->count < MU_MOST_ADDRESSES;
             at = at->ai_next)
            found->list[found->count++] = address_from(at->ai_addr);
        found->is_loopback_alias = mu_address_is_loopback(&found->list[0]);
        freeaddrinfo(results);
    }
    job->finished = true;
    mu_event_signal(job->done_event);
    release_lookup(job);
    return NULL;
}

static muster_status await_lookup(lookup *job, mu_wait_limit limit, mu_addresses *addresses) {
    mu_thread thread = {0};
    if (job->done_event < 0)
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot look up %s", job->host);
    job->references++;
    muster_status status = mu_thread_start(&thread, "muster-resolve", run_lookup, job);
    if (status != MUSTER_OK) {
        job->references--;
        return status;
    }
    mu_socket_wait(job->done_event, POLLIN, limit.deadline, limit.cancel_fd);
    if (!job->finished) {
        mu_thread_detach(&thread);
        return mu_error(MUSTER_PENDING, "the look-up of %s got no answer", job->host);
    }
    mu_thread_join(&thread);
    if (job->failure)
        return mu_error(MUSTER_PENDING, "cannot resolve %s: %s", job->host,
                        gai_strerror(job->failure));
    *addresses = job->found;
    return MUSTER_OK;
}

mu_own_name mu_classify_name(const char *host) {
    mu_address address;
    if (strcasecmp(host, "localhost") == 0)
        return MU_LOCALHOST;
    return mu_address_parse(host, &address) && mu_address_is_wildcard(&address) ? MU_WILDCARD
                                                                                : MU_NO_OWN_NAME;
}

mu_addresses mu_loopback_addresses(void) {
    mu_addresses addresses = {0};
    add_numeric("127.0.0.1", &addresses);
    add_numeric("::1", &addresses);
    return addresses;
}

muster_status mu_resolve(const char *host, mu_wait_limit limit, mu_addresses *addresses) {
    *addresses =
        mu_classify_name(host) == MU_LOCALHOST ? mu_loopback_addresses() : (mu_addresses){0};
    if (addresses->count > 0 || add_numeric(host, addresses))
        return MUSTER_OK;
    lookup *job = calloc(1, sizeof *job);
    if (!job)
        return mu_out_of_memory();
    job->references = 1;
    job->done_event = mu_event_open();
    snprintf(job->host, sizeof job->host, "%s", host);
    muster_status status = await_lookup(job, limit, addresses);
    release_lookup(job);
    return status;
}

/* A link-local address means nothing to a peer without the peer's own interface. */
static bool is_usable(const struct ifaddrs *entry) {
    int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (!(entry->ifa_flags & IFF_UP) || (family != AF_INET && family != AF_INET6))
        return false;
    mu_address address = address_from(entry->ifa_addr);
    return family == AF_INET || !IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr);
}

static bool is_chosen(const struct ifaddrs *entry, const char *name) {
    if (*name)
        return strcasecmp(entry->ifa_name, name) == 0;
    return (entry->ifa_flags & (IFF_LOOPBACK | IFF_RUNNING)) == IFF_RUNNING;
}

static muster_status refuse_interface(const struct ifaddrs *entries, const char *name) {
    char storage[MU_PATH_CAPACITY];
    mu_text text = MU_TEXT(storage);
    mu_text_add_quoted(&text, name);
    mu_text_add(&text, ", which is no interface that is up and has an address; there are:");
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
        if (is_usable(entry))
            mu_text_add(&text, " %s (IPv%d)", entry->ifa_name,
                        entry->ifa_addr->sa_family == AF_INET ? 4 : 6);
    }
    return mu_error(MUSTER_ERR_INVALID, "MUSTER_INTERFACE is %s", storage);
}

muster_status mu_interface_address(const char *name, int family, mu_address *address) {
    struct ifaddrs *entries = NULL;
    const struct sockaddr *best = NULL;
    if (getifaddrs(&entries))
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot list the network interfaces");
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
        if (!is_usable(entry) || !is_chosen(entry, name))
            continue;
        if (!best || (best->sa_family != family && entry->ifa_addr->sa_family == family))
            best = entry->ifa_addr;
    }
    *address = best ? address_from(best) : mu_address_loopback();
    muster_status status = best || !*name ? MUSTER_OK : refuse_interface(entries, name);
    freeifaddrs(entries);
    return status;
}
