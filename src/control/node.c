#include "control/control.h"
#include "control/note_queue.h"

enum { HEARTBEATS_PER_LIMIT = 16, FAREWELLS_KEPT = 256 };
#define LONGEST_HEARTBEAT (500 * MU_MS)

typedef struct endpoint_entry {
    uint64_t endpoint;
    mu_control *control;
    mu_buffer early_notes;
    mu_buffer early_senders; /* a mu_peer pointer for each */
} endpoint_entry;

typedef struct closed_entry {
    uint64_t endpoint;
    mu_farewell farewell;
} closed_entry;

void mu_node_init(mu_node *node) {
    node->liveness_ns = MU_NEVER / 4;
    node->heartbeat_ns = LONGEST_HEARTBEAT;
    node->endpoints = MU_MAP_OF(endpoint_entry);
    node->peers = MU_MAP_OF(mu_peer_entry);
    node->past_suspicions = MU_MAP_OF(mu_past_suspicion);
    mu_list_init(&node->unflushed);
    mu_list_init(&node->strangers);
    mu_list_init(&node->groups);
}

void mu_node_free(mu_node *node) {
    for (endpoint_entry *entry; (entry = mu_map_from(&node->endpoints, 0));)
        mu_node_close_endpoint(node, entry->endpoint, NULL);
    mu_peers_free(node);
    mu_map_free(&node->endpoints);
    mu_map_free(&node->past_suspicions);
    mu_buffer_free(&node->closed);
}

void mu_node_report_shortage(mu_node *node, const char *cause) {
    MU_LIST_EACH(item, &node->groups) {
        mu_control_fail_for_shortage(mu_control_at(item), cause);
    }
}

int64_t mu_node_step(mu_node *node) {
    int64_t next = MU_NEVER;
    uint64_t deaths = 0;
    if (node->clock.now >= node->check_ns) {
        node->check_ns = node->clock.now + node->heartbeat_ns;
        mu_peers_check(node);
    }
    do {
        node->stirred = false;
        deaths = node->deaths;
        next = node->check_ns;
        MU_LIST_EACH(item, &node->groups) {
            int64_t due = mu_control_step(mu_control_at(item));
            next = MU_MIN(next, due);
        }
        mu_peers_flush(node);
    } while (node->stirred || node->deaths != deaths);
    return next + node->clock.paused_ns;
}

/* ---- Endpoints ---- */

bool mu_node_open_endpoint(mu_node *node, uint64_t endpoint, int64_t liveness_ns) {
    node->liveness_ns = MU_MIN(node->liveness_ns, liveness_ns);
    node->heartbeat_ns = MU_MIN(node->liveness_ns / HEARTBEATS_PER_LIMIT, LONGEST_HEARTBEAT);
    node->check_ns = MU_MIN(node->check_ns, node->clock.now + node->heartbeat_ns);
    return mu_map_insert(&node->endpoints, endpoint);
}

bool mu_node_is_open(const mu_node *node, uint64_t endpoint) {
    return mu_map_find(&node->endpoints, endpoint);
}

static void deliver_early(mu_node *node, endpoint_entry early) {
    mu_peer **sender = (mu_peer **)(void *)early.early_senders.data;
    mu_note_header header;
    mu_note note;
    for (size_t at = 0; mu_next_note(&early.early_notes, &at, &header, &note); sender++) {
        mu_node_deliver(node, *sender, &header, &note);
        mu_peer_release(node, *sender);
    }
    mu_buffer_free(&early.early_notes);
    mu_buffer_free(&early.early_senders);
}

void mu_node_attach(mu_node *node, uint64_t endpoint, mu_control *control) {
    endpoint_entry *entry = mu_map_find(&node->endpoints, endpoint);
    endpoint_entry early = *entry;
    *entry = (endpoint_entry){.endpoint = endpoint, .control = control};
    deliver_early(node, early);
}

void mu_node_close_endpoint(mu_node *node, uint64_t endpoint, const mu_farewell *farewell) {
    endpoint_entry early = *(endpoint_entry *)mu_map_find(&node->endpoints, endpoint);
    mu_map_remove(&node->endpoints, endpoint);
    if (farewell) {
        if (node->closed.length == FAREWELLS_KEPT * sizeof(closed_entry))
            mu_buffer_consume(&node->closed, sizeof(closed_entry));
        mu_buffer_append(&node->closed, &(closed_entry){endpoint, *farewell}, sizeof(closed_entry));
        node->closed.failed = false;
    }
    deliver_early(node, early);
}

static bool answer_for_closed(mu_node *node, mu_peer *peer, mu_route asked) {
    const closed_entry *closed = (const closed_entry *)(void *)node->closed.data;
    mu_gone gone = {.rank = asked.to_rank, .standing = MU_UNREACHABLE};
    for (size_t i = 0; i < node->closed.length / sizeof *closed; i++) {
        if (closed[i].endpoint == asked.to_endpoint) {
            gone.standing = MU_CLOSED;
            gone.farewell = closed[i].farewell;
        }
    }
    mu_route back = {asked.to_endpoint, asked.from_endpoint, asked.to_rank, asked.from_rank};
    return mu_peer_send(node, peer, back, MU_NOTE(MU_NOTE_GONE, &gone));
}

static bool keep_early(endpoint_entry *entry, mu_peer *peer, const mu_note_header *header,
                       const mu_note *note) {
    entry->early_senders.failed = false;
    if (entry->early_notes.length > MU_LONGEST_NOTE ||
        !mu_buffer_reserve(&entry->early_senders, sizeof(mu_peer *)) ||
        !mu_queue_note(&entry->early_notes, *header, note))
        return false;
    mu_buffer_append(&entry->early_senders, (const void *)&peer, sizeof(mu_peer *));
    peer->users++;
    return true;
}

bool mu_node_deliver(mu_node *node, mu_peer *peer, const mu_note_header *header, mu_note *note) {
    endpoint_entry *entry = mu_map_find(&node->endpoints, header->route.to_endpoint);
    if (note->type == MU_NOTE_PING)
        return true;
    if (!entry || (entry->control && entry->control->closed))
        mu_members_hear_after_close(node, peer->process, header->route.to_rank, *note);
    if (!entry) /* ranks that were linked to it before have had its farewell */
        return (note->type != MU_NOTE_LINK && note->type != MU_NOTE_JOIN) ||
               answer_for_closed(node, peer, header->route);
    if (!entry->control)
        return keep_early(entry, peer, header, note);
    mu_links_receive(entry->control, peer, header->route, note);
    return true;
}
