#include "health/meeting.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/hash.h"
#include "health/collectives.h"
#include "health/identity.h"
#include "health/state.h"

#include <errno.h>
#include <stdlib.h>

/* ---- Endpoints ---- */

static muster_status open_endpoint(mu_local_endpoint *endpoint, bool needs_listener,
                                   const mu_settings *settings) {
    mu_peer_info *info = &endpoint->info;
    mu_plane *plane = NULL;
    MU_TRY(mu_plane_enter(&plane));
    mu_plane_lock();
    mu_plane_read_clock(plane);
    info->process = plane->node.process;
    memcpy(info->secret, plane->node.secret, sizeof info->secret);
    muster_status status =
        needs_listener ? mu_sockets_listen(&plane->sockets, &info->address) : MUSTER_OK;
    if (status == MUSTER_OK && mu_node_is_open(&plane->node, info->endpoint))
        status = mu_error(MUSTER_ERR_INVALID, "another thread is making the same child");
    if (status == MUSTER_OK &&
        !mu_node_open_endpoint(&plane->node, info->endpoint, mu_ms_to_ns(settings->liveness_ms)))
        status = mu_out_of_memory();
    mu_plane_unlock();
    if (status == MUSTER_OK)
        endpoint->plane = plane;
    else
        mu_plane_leave(plane);
    return status;
}

muster_status mu_local_endpoint_open(mu_local_endpoint *endpoint, mu_address address,
                                     const mu_settings *settings) {
    *endpoint = (mu_local_endpoint){.info.address = address};
    MU_TRY(mu_identify(&endpoint->info, settings));
    MU_TRY(mu_random_bytes(&endpoint->info.endpoint, sizeof endpoint->info.endpoint));
    return open_endpoint(endpoint, true, settings);
}

muster_status mu_local_endpoint_open_child(mu_local_endpoint *endpoint, mu_health *parent,
                                           mu_child_kind kind, uint64_t number) {
    *endpoint = (mu_local_endpoint){.kind = kind, .number = number};
    endpoint->info = mu_local_endpoint_sibling(endpoint, parent, parent->ledger->rank);
    return open_endpoint(endpoint, false, &parent->ledger->settings);
}

mu_peer_info mu_local_endpoint_sibling(const mu_local_endpoint *endpoint, const mu_health *parent,
                                       int parent_rank) {
    mu_peer_info info = parent->peers[parent_rank];
    info.endpoint = mu_child_endpoint(info.endpoint, endpoint->kind, endpoint->number);
    return info;
}

void mu_local_endpoint_close(mu_local_endpoint *endpoint) {
    mu_plane *plane = endpoint->plane;
    if (!plane)
        return;
    mu_plane_lock();
    mu_plane_read_clock(plane);
    mu_node_close_endpoint(&plane->node, endpoint->info.endpoint, NULL);
    mu_plane_step(plane);
    mu_plane_unlock();
    mu_plane_leave(plane);
    endpoint->plane = NULL;
}

void mu_health_attach(mu_health *health, mu_local_endpoint *endpoint) {
    mu_control *control = mu_health_lock(health);
    if (control) {
        health->peers[control->rank] = endpoint->info;
        mu_control_attach(control);
    }
    mu_health_unlock(health);
    if (control) {
        mu_plane_leave(endpoint->plane);
        endpoint->plane = NULL;
    }
    mu_local_endpoint_close(endpoint);
}

/* ---- Meeting ---- */

int mu_health_neighbours(const mu_health *health, int *ranks) {
    return mu_control_neighbours(&health->control, ranks);
}

static muster_status explain_dial(const mu_health *health, int rank, const mu_peer_info *info) {
    int cause = errno;
    char who[256];
    mu_text text = MU_TEXT(who);
    mu_text_add(&text, "rank %d (host %.*s, pid %d)", mu_ledger_job_rank(health->ledger, rank),
                (int)sizeof info->host - 1, info->host, info->pid);
    if (cause == ECONNREFUSED || cause == ECONNRESET)
        return mu_error(MUSTER_ERR_PEER_LOST,
                        "%s died while the group was forming, or its entry in the store is stale",
                        who);
    mu_text_add(&text, " at ");
    mu_text_add_address(&text, &info->address);
    errno = cause;
    return mu_error_errno(mu_is_shortage(cause) ? MUSTER_ERR_SYSTEM : MUSTER_ERR_RENDEZVOUS,
                          "rank %d cannot reach %s", mu_ledger_own_job_rank(health->ledger), who);
}

static void link_over(mu_health *health, int rank, const mu_peer_info *info, int fd) {
    mu_control *control = mu_health_lock(health);
    if (control) {
        mu_sockets *sockets = &health->plane->sockets;
        sockets->spare_fd = fd;
        sockets->spare_address = info->address;
        mu_control_learn_peer(control, rank, info);
        mu_links_open(control, rank);
        mu_plane_step(health->plane);
        fd = sockets->spare_fd; /* unless it was needed */
        sockets->spare_fd = -1;
    }
    mu_plane_unlock();
    mu_fd_close(&fd);
}

muster_status mu_health_dial(mu_health *health, const mu_peer_info *neighbours, int64_t deadline) {
    int ranks[MU_MOST_NEIGHBOURS];
    int count = mu_health_neighbours(health, ranks);
    for (int i = 0; i < count; i++) {
        int fd = mu_tcp_connect(&neighbours[i].address, deadline, health->failure_fd);
        if (fd < 0)
            return explain_dial(health, ranks[i], &neighbours[i]);
        link_over(health, ranks[i], &neighbours[i], fd);
    }
    return MUSTER_OK;
}

void mu_health_meet(mu_health *health, const mu_peer_info *peers, const mu_health *parent) {
    mu_ledger_lock(health->ledger);
    health->ledger->id = peers[0].endpoint;
    mu_ledger_unlock(health->ledger);
    mu_control *control = mu_health_lock(health);
    if (control) {
        for (int rank = 0; rank < control->size; rank++)
            mu_control_learn_peer(control, rank, &peers[rank]);
        health->met = true;
        mu_control_meet(control);
        if (parent && parent->plane)
            mu_members_inherit(control, &parent->control);
    }
    mu_health_unlock(health);
}

muster_status mu_health_gather_peers(mu_health *health, int64_t deadline) {
    int size = health->ledger->size;
    mu_peer_info own = mu_health_own_info(health);
    mu_peer_info *peers = malloc(size * sizeof *peers);
    if (!peers)
        return mu_ledger_fail_here(health->ledger, mu_out_of_memory());
    muster_status status = mu_health_run(health, (mu_collective){.count = size,
                                                                 .key = MU_KEY_PEERS,
                                                                 .item = &own,
                                                                 .item_size = sizeof own,
                                                                 .items = peers,
                                                                 .deadline = deadline});
    if (status == MUSTER_OK)
        mu_health_meet(health, peers, NULL);
    free(peers);
    return status;
}

bool mu_health_has_met(const mu_health *health) {
    return health->met;
}
