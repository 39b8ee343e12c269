#include "control/control.h"
#include "control/note_queue.h"

static void send_to_peer(mu_control *control, mu_peer *peer, int rank, const mu_note *note) {
    mu_route route = {control->peers[control->rank].endpoint, control->peers[rank].endpoint,
                      control->rank, rank};
    if (!mu_peer_send(control->node, peer, route, note))
        mu_control_need(control, NULL);
}

static void send_on(mu_control *control, const mu_link *link, const mu_note *note) {
    send_to_peer(control, link->peer, (int)link->rank, note);
}

static void send_history(mu_control *control, mu_peer *peer, int rank) {
    mu_note_header header;
    mu_note note;
    for (size_t at = 0; mu_next_note(&control->links.history, &at, &header, &note);)
        send_to_peer(control, peer, rank, &note);
}

/* NULL if there can be none. `greeting` is the first note on a new one. */
static mu_link *link_to(mu_control *control, int rank, mu_note_type greeting) {
    mu_links *links = &control->links;
    mu_link *link = mu_map_find(&links->map, rank);
    if (link || rank == control->rank || !control->attached || control->peers[rank].pid == 0 ||
        mu_members_is_gone(control, rank) || control->members.own == MU_LOST)
        return link;
    mu_peer *peer = mu_control_need(control, mu_peer_use(control->node, &control->peers[rank]));
    link = peer ? mu_control_need(control, mu_map_insert(&links->map, rank)) : NULL;
    if (!link) {
        if (peer)
            mu_peer_release(control->node, peer);
        return NULL;
    }
    link->peer = peer;
    if (peer->dead)
        control->node->deaths++; /* so that the next step looks */
    control->liveness.due_ns =
        MU_MIN(control->liveness.due_ns, peer->heard_ns + control->liveness_ns / 2);
    send_on(control, link, MU_NOTE(greeting, &control->peers[control->rank]));
    send_history(control, peer, rank);
    mu_liveness_tell_new_link(control, rank);
    mu_informed_tell_new_link(control, rank);
    return link;
}

void mu_links_open(mu_control *control, int rank) {
    link_to(control, rank, MU_NOTE_LINK);
}

void mu_links_send(mu_control *control, int rank, const mu_note *note) {
    const mu_link *link = link_to(control, rank, MU_NOTE_LINK);
    if (link)
        send_on(control, link, note);
}

void mu_links_flood(mu_control *control, const mu_note *note) {
    for (size_t i = 0; i < control->links.map.count; i++)
        send_on(control, mu_link_at(&control->links, i), note);
}

void mu_links_announce(mu_control *control, const mu_note *note) {
    if (!mu_queue_note(&control->links.history, (mu_note_header){0}, note))
        mu_control_need(control, NULL);
    mu_links_flood(control, note);
}

void mu_links_drop(mu_control *control, int rank) {
    mu_link *link = mu_map_find(&control->links.map, rank);
    if (!link)
        return;
    control->links.held_count -= link->held.length > 0;
    mu_buffer_free(&link->held);
    mu_peer_release(control->node, link->peer);
    mu_map_remove(&control->links.map, rank);
}

bool mu_links_are_drained(const mu_control *control) {
    int64_t silent_since = mu_control_now(control) - control->liveness_ns / 2;
    for (size_t i = 0; i < control->links.map.count; i++) {
        const mu_peer *peer = mu_link_at(&control->links, i)->peer;
        mu_note_header oldest;
        mu_note note;
        /* Later notes may be other groups', and are acknowledged only with the next heartbeat. */
        if (mu_next_note(&peer->unacknowledged, &(size_t){0}, &oldest, &note) &&
            oldest.serial <= control->links.farewell_serial && peer->heard_ns > silent_since)
            return false;
    }
    return true;
}

void mu_links_free(mu_control *control) {
    for (size_t i = control->links.map.count; i-- > 0;)
        mu_links_drop(control, (int)mu_link_at(&control->links, i)->rank);
    mu_map_free(&control->links.map);
    mu_buffer_free(&control->links.history);
}

/* ---- Receiving ---- */

static void take_note(mu_control *control, int sender, mu_note *note) {
    if (!mu_control_receive(control, sender, note))
        mu_members_declare_lost(control, sender, MU_GARBLED, 0);
}

static void hold(mu_control *control, mu_link *link, const mu_note *note) {
    bool is_first = link->held.length == 0;
    if (link->held.length > MU_LONGEST_NOTE ||
        !mu_queue_note(&link->held, (mu_note_header){0}, note)) {
        mu_control_need(control, NULL);
    } else if (is_first) {
        link->held_ns = mu_control_now(control);
        control->links.held_count++;
        mu_liveness_check_accusation(control, note);
    }
}

static bool is_from_member(mu_control *control, const mu_peer *peer, mu_route route, mu_note note) {
    mu_peer_info given;
    if (!mu_control_has_rank(control, route.from_rank) || route.from_rank == control->rank ||
        route.to_rank != control->rank)
        return false;
    if (note.type == MU_NOTE_LINK && !control->met && mu_note_take(&note, &given, sizeof given))
        mu_control_learn_peer(control, route.from_rank, &given);
    const mu_peer_info *info = &control->peers[route.from_rank];
    return info->process == peer->process && info->endpoint == route.from_endpoint;
}

void mu_links_receive(mu_control *control, mu_peer *peer, mu_route route, mu_note *note) {
    int sender = route.from_rank;
    if (!is_from_member(control, peer, route, *note))
        return;
    /* A lost rank is never listened to again, but it may not know yet that it is lost. */
    if (mu_members_standing(control, sender) == MU_LOST || control->members.own == MU_LOST) {
        if (note->type == MU_NOTE_LINK || note->type == MU_NOTE_JOIN)
            send_history(control, peer, sender);
        return;
    }
    if (note->type == MU_NOTE_LINK || note->type == MU_NOTE_LINKED) {
        mu_link *greeted = link_to(control, sender, MU_NOTE_LINKED);
        if (greeted)
            greeted->has_spoken = true;
        mu_change_heard_from(control, sender);
        return;
    }
    mu_link *link = mu_map_find(&control->links.map, sender);
    if (link && (link->held.length > 0 || !mu_liveness_believes(control, note)))
        hold(control, link, note);
    else if (link || note->type == MU_NOTE_MAIL || note->type == MU_NOTE_TOPIC ||
             note->type == MU_NOTE_VERDICT || mu_members_is_farewell(note))
        take_note(control, sender, note); /* last words can trail the news that a rank closed */
}

static void release_held(mu_control *control, mu_link *link) {
    mu_route route = {control->peers[link->rank].endpoint, 0, (int)link->rank, control->rank};
    mu_peer *peer = link->peer;
    mu_buffer held = link->held;
    mu_note_header header;
    mu_note note;
    if (!mu_next_note(&held, &(size_t){0}, &header, &note) || !mu_liveness_believes(control, &note))
        return;
    link->held = (mu_buffer){0};
    control->links.held_count--;
    control->node->stirred = true;
    for (size_t at = 0; mu_next_note(&held, &at, &header, &note);)
        mu_links_receive(control, peer, route, &note);
    mu_buffer_free(&held);
}

void mu_links_review_held(mu_control *control) {
    mu_note_header header;
    mu_note note;
    for (size_t i = 0; i < control->links.map.count && control->links.held_count > 0; i++) {
        const mu_link *link = mu_link_at(&control->links, i);
        for (size_t at = 0; mu_next_note(&link->held, &at, &header, &note);)
            mu_members_hear_after_close(control->node, link->peer->process, control->rank, note);
    }
}

int64_t mu_links_step(mu_control *control) {
    mu_links *links = &control->links;
    if (links->held_count == 0 && links->deaths_seen == control->node->deaths)
        return MU_NEVER;
    links->deaths_seen = control->node->deaths;
    mu_link *link = NULL;
    for (uint64_t rank = 0; (link = mu_map_from(&links->map, rank)); rank++) {
        rank = link->rank;
        if (link->held.length > 0)
            release_held(control, link);
        link = mu_map_find(&links->map, rank);
        if (link && link->peer->dead)
            mu_members_process_ended(control, (int)rank, link->has_spoken);
    }
    return MU_NEVER; /* the next heartbeat's step is soon enough for what is still held */
}
