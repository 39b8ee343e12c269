#include "store/site.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "base/log.h"
#include "store/file_hold.h"
#include "store/saved_error.h"

#include <errno.h>

/* An address that swallows packets must not keep the next from being tried. */
#define LONGEST_CONNECT (4 * MU_SECOND)
/* How long a would-be host looks for a store on the port that it could not have. */
#define TIME_FOR_TAKEN_PORT (3 * MU_SECOND)
#define WARN_AFTER (30 * MU_SECOND)

void mu_site_init(mu_site *site, const mu_endpoint *endpoint, const mu_settings *settings) {
    *site = (mu_site){.endpoint = *endpoint, .file_hold = -1};
    memcpy(site->token, settings->token, sizeof site->token);
    memcpy(site->interface, settings->interface, sizeof site->interface);
}

void mu_site_set_reach(mu_site *site, bool serves_other_machines) {
    site->addresses = mu_loopback_addresses();
    site->addresses.is_loopback_alias = serves_other_machines;
    site->addresses.listens_everywhere = serves_other_machines && !*site->interface;
}

void mu_site_copy(mu_site *copy, const mu_site *site) {
    *copy = *site;
    copy->hosted = mu_hosted_retain(site->hosted);
    copy->file_hold = -1;
}

void mu_site_leave(mu_site *site) {
    if (site->file_hold < 0)
        return;
    mu_saved_error saved = mu_error_save();
    mu_file_let_go(&site->endpoint, &site->file_hold);
    mu_error_set("%s", saved.text);
}

void mu_site_close(mu_site *site) {
    mu_site_leave(site);
    mu_hosted_release(site->hosted);
    site->hosted = NULL;
}

static muster_status resolve(mu_site *site, mu_wait_limit limit) {
    if (site->endpoint.kind != MU_TCP_STORE || site->addresses.count > 0)
        return MUSTER_OK;
    return mu_resolve(site->endpoint.name, limit, &site->addresses);
}

muster_status mu_site_host(mu_site *site, mu_wait_limit limit) {
    MU_TRY(resolve(site, limit));
    return mu_hosted_open(&site->endpoint, &site->addresses, site->token, site->interface,
                          &site->hosted);
}

static int connect_tcp(const mu_site *site, mu_wait_limit limit) {
    int first_failure = 0;
    for (int i = 0; i < site->addresses.count; i++) {
        mu_address address = site->addresses.list[i];
        mu_address_set_port(&address, site->endpoint.port);
        int64_t deadline = mu_wait_limit_within(limit, LONGEST_CONNECT).deadline;
        int fd = mu_tcp_connect(&address, deadline, limit.cancel_fd);
        if (fd >= 0)
            return fd;
        first_failure = first_failure ? first_failure : errno;
    }
    errno = first_failure;
    return -1;
}

muster_status mu_site_dial(mu_site *site, mu_wait_limit limit, mu_client **client) {
    const mu_endpoint *endpoint = &site->endpoint;
    if (endpoint->kind == MU_FILE_STORE) {
        if (site->file_hold < 0)
            MU_TRY(mu_file_hold(endpoint, limit, &site->file_hold));
        return mu_file_client_open(endpoint, limit, client);
    }
    MU_TRY(resolve(site, limit));
    bool is_local = endpoint->kind == MU_LOCAL_STORE;
    int fd = is_local ? mu_unix_connect(endpoint->name) : connect_tcp(site, limit);
    if (fd < 0 && (errno == EMFILE || errno == ENFILE))
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot connect to %s", endpoint->label);
    if (fd < 0)
        return mu_error_errno(MUSTER_PENDING, "cannot connect");
    if (is_local && !mu_unix_peer_is_this_user(fd)) {
        mu_fd_close(&fd);
        return mu_error(MUSTER_ERR_RENDEZVOUS, "another user listens at %s", endpoint->label);
    }
    return mu_socket_client_open(fd, endpoint, site->token, limit, client);
}

/* The port may be held by a store, which is as good, or by one that is just closing. */
static muster_status host_or_dial(mu_site *site, mu_wait_limit limit, mu_client **client) {
    MU_TRY(resolve(site, limit));
    mu_wait_limit brief = mu_wait_limit_within(limit, TIME_FOR_TAKEN_PORT);
    for (int64_t since = mu_now();;) {
        muster_status status = mu_site_host(site, limit);
        if (status != MUSTER_PENDING)
            return status == MUSTER_OK ? mu_site_dial(site, limit, client) : status;
        mu_saved_error obstacle = mu_error_save();
        status = mu_site_dial(site, brief, client);
        if (status == MUSTER_PENDING) {
            status = mu_wait_limit_pause(brief, since);
            if (status == MUSTER_OK)
                continue;
        }
        if (status != MUSTER_PENDING && status != MUSTER_ERR_RENDEZVOUS)
            return status;
        return mu_error(MUSTER_ERR_RENDEZVOUS, "%s (%s)", obstacle.text, muster_last_error());
    }
}

static muster_status not_found(const mu_site *site, int64_t since) {
    char waited[32];
    mu_text text = MU_TEXT(waited);
    mu_text_add_duration(&text, mu_now() - since);
    return mu_error(MUSTER_ERR_TIMEOUT, "found no store at %s in %s: %s", site->endpoint.label,
                    waited, muster_last_error());
}

muster_status mu_site_connect(mu_site *site, bool may_host, mu_wait_limit limit,
                              mu_client **client) {
    bool warned = false;
    for (int64_t since = mu_now();;) {
        bool hosts = may_host && !site->hosted && site->endpoint.kind != MU_FILE_STORE;
        muster_status status = (hosts ? host_or_dial : mu_site_dial)(site, limit, client);
        if (status != MUSTER_PENDING)
            return status;
        if (!warned && mu_now() - since > WARN_AFTER) {
            warned = true;
            mu_log(MUSTER_LOG_WARN, "still waiting for the store at %s: %s", site->endpoint.label,
                   muster_last_error());
        }
        status = mu_wait_limit_pause(limit, since);
        if (status != MUSTER_OK)
            return status == MUSTER_PENDING ? not_found(site, since) : status;
    }
}
