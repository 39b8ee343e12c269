/* The health thread's half of links.h: accepting, reading, heartbeats and silence. */
#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "base/hash.h"
#include "health/link.h"

#include <errno.h>
#include <poll.h>

enum { WAKE_SLOT, LISTENER_SLOT, OTHER_SLOT, FIRST_LINK_SLOT };
enum { MOST_STRANGERS = 128, READS_PER_TURN = 64, HEARTBEATS_PER_LIMIT = 8 };
#define READ_BYTES (4 * MU_KIB)
#define PARTING_TIME (200 * MU_MS)

/* NULL past the end. Only this thread removes links, so the pointer stays good. */
static mu_link *link_at(mu_links *links, size_t index) {
    mu_lock_take(&links->lock);
    mu_link *link = index < mu_links_count(links) ? mu_links_all(links)[index] : NULL;
    mu_lock_drop(&links->lock);
    return link;
}

static bool is_heeded(const mu_links *links, const mu_link *link) {
    return link->peer != MU_STRANGER && !links->shunned[link->peer] && !links->closed;
}

static void end_link(mu_links *links, mu_link *link, mu_link_end how) {
    link->ended = true;
    if (is_heeded(links, link))
        links->events.ended(links->events.arg, link->peer, how);
}

static bool greet(mu_links *links, mu_link *link, mu_note *note) {
    mu_hello hello;
    mu_card own = mu_links_card(links, links->rank);
    if (note->type != MU_NOTE_HELLO || !mu_note_take(note, &hello, sizeof hello) ||
        !mu_secrets_equal(hello.secret, own.secret, sizeof own.secret) ||
        hello.version != MU_LINK_VERSION)
        return false;
    if (hello.rank == MU_PROBE)
        send(link->fd, &own.pid, sizeof own.pid, MSG_NOSIGNAL);
    if (hello.rank < 0 || hello.rank >= links->size)
        return false;
    mu_links_learn(links, hello.rank, &hello.card);
    mu_lock_take(&links->lock);
    mu_links_bind(links, link, hello.rank);
    mu_lock_drop(&links->lock);
    links->heartbeat_ns = 0; /* so that the other end soon knows that it was let in */
    return true;
}

static bool dispatch(mu_links *links, mu_link *link, mu_note *note) {
    if (link->peer == MU_STRANGER)
        return greet(links, link, note);
    if (note->type == MU_NOTE_HEARTBEAT || !is_heeded(links, link))
        return true;
    return links->events.received(links->events.arg, link->peer, note);
}

/* False for a malformed note. */
static bool parse_notes(mu_links *links, mu_link *link) {
    size_t at = 0;
    mu_note_header header;
    while (link->in.length - at >= sizeof header) {
        memcpy(&header, link->in.data + at, sizeof header);
        if (header.type >= MU_NOTE_TYPE_COUNT ||
            header.length > (link->peer == MU_STRANGER ? sizeof(mu_hello) : MU_LONGEST_NOTE))
            return false;
        if (link->in.length - at - sizeof header < header.length)
            break;
        mu_note note = {.type = header.type,
                        .rest = link->in.data + at + sizeof header,
                        .rest_length = header.length};
        at += sizeof header + header.length;
        if (!dispatch(links, link, &note))
            return false;
    }
    mu_buffer_consume(&link->in, at);
    return true;
}

static void read_link(mu_links *links, mu_link *link) {
    for (int reads = 0; reads < READS_PER_TURN; reads++) {
        if (!mu_buffer_reserve(&link->in, READ_BYTES)) {
            link->in.failed = false;
            links->trouble = ENOMEM;
            return;
        }
        size_t room = link->in.capacity - link->in.length;
        ssize_t got = recv(link->fd, link->in.data + link->in.length, room, 0);
        if (got < 0 && (errno == EAGAIN || errno == EINTR))
            return;
        if (got > 0) {
            link->in.length += got;
            link->heard_ns = mu_now();
            link->has_spoken = true;
        }
        if (got <= 0 || !parse_notes(links, link)) {
            end_link(links, link, link->has_spoken ? MU_LINK_HUNG_UP : MU_LINK_REFUSED);
            return;
        }
        if ((size_t)got < room)
            return;
    }
}

/* The oldest gives way, since a real peer's hello comes right behind its connection. */
static void limit_strangers(mu_links *links) {
    mu_link *oldest = NULL;
    int strangers = 0;
    mu_link *link = NULL;
    for (size_t i = 0; (link = link_at(links, i)); i++) {
        if (link->peer == MU_STRANGER && !link->ended && strangers++ == 0)
            oldest = link;
    }
    if (strangers > MOST_STRANGERS)
        oldest->ended = true;
}

static void accept_links(mu_links *links, int listener) {
    for (int accepted = 0; accepted < READS_PER_TURN; accepted++) {
        int fd = mu_socket_accept(listener);
        if (fd < 0) {
            if (mu_is_shortage(errno)) {
                links->trouble = errno;
                mu_sleep_until(mu_now() + 10 * MU_MS); /* the listener stays readable */
            }
            return;
        }
        mu_lock_take(&links->lock);
        mu_link *link = mu_links_add(links, fd);
        mu_lock_drop(&links->lock);
        if (link)
            read_link(links, link);
        if (link && link->peer == MU_STRANGER)
            limit_strangers(links);
    }
}

/* Returns how many slots there are to poll. */
static size_t list_watched(mu_links *links, int other_fd) {
    mu_buffer *watched = &links->watched;
    mu_lock_take(&links->lock);
    struct pollfd fixed[FIRST_LINK_SLOT] = {
        {links->wake_fd, POLLIN, 0}, {links->listener, POLLIN, 0}, {other_fd, POLLIN, 0}};
    watched->length = 0;
    watched->failed = false;
    mu_buffer_append(watched, fixed, sizeof fixed);
    for (size_t i = 0; i < mu_links_count(links); i++) {
        mu_link *link = mu_links_all(links)[i];
        link->watched_for_room = link->out.length > 0;
        struct pollfd slot = {link->fd, POLLIN | (link->watched_for_room ? POLLOUT : 0), 0};
        mu_buffer_append(watched, &slot, sizeof slot);
    }
    mu_lock_drop(&links->lock);
    if (watched->failed)
        links->trouble = ENOMEM;
    return watched->length / sizeof(struct pollfd);
}

/* A child's door stays unanswered while its rank waits in the parent for a frozen third one. That
 * one must be found first. */
static int64_t longest_silence(const mu_links *links, const mu_link *link) {
    return link->has_spoken || link->peer == MU_STRANGER ? links->liveness_ns
                                                         : 2 * links->liveness_ns;
}

static void check_silence(mu_links *links) {
    int64_t now = mu_now();
    /* If this process was itself stopped, the silence that it finds is not the peers' doing. */
    bool was_stalled = now - links->checked_ns > links->liveness_ns / 2;
    mu_link *link = NULL;
    links->checked_ns = now;
    for (size_t i = 0; (link = link_at(links, i)); i++) {
        if (was_stalled)
            link->heard_ns = now;
        if (!link->ended && link->fd < 0)
            end_link(links, link, MU_LINK_REFUSED);
        else if (!link->ended && now - link->heard_ns > longest_silence(links, link))
            end_link(links, link, MU_LINK_SILENT);
    }
    if (now >= links->heartbeat_ns) {
        mu_links_flood(links, &(mu_note){.type = MU_NOTE_HEARTBEAT});
        links->heartbeat_ns = now + MU_MIN(links->liveness_ns / HEARTBEATS_PER_LIMIT, MU_SECOND);
    }
}

bool mu_links_serve(mu_links *links, int64_t deadline, int other_fd) {
    size_t slots = list_watched(links, other_fd);
    struct pollfd *watched = (struct pollfd *)(void *)links->watched.data;
    if (slots == 0)
        return false;
    poll(watched, slots, mu_ms_until(MU_MIN(deadline, links->heartbeat_ns)));
    if (watched[WAKE_SLOT].revents)
        mu_event_clear(links->wake_fd);
    for (size_t slot = FIRST_LINK_SLOT; slot < slots; slot++) {
        if (watched[slot].revents & ~POLLOUT)
            read_link(links, link_at(links, slot - FIRST_LINK_SLOT));
    }
    if (watched[LISTENER_SLOT].revents)
        accept_links(links, watched[LISTENER_SLOT].fd);
    check_silence(links);
    mu_lock_take(&links->lock);
    mu_links_remove_ended(links);
    mu_lock_drop(&links->lock);
    return watched[OTHER_SLOT].revents != 0;
}

/* Returns whether any link is left. */
static bool end_those(mu_links *links, bool all) {
    mu_lock_take(&links->lock);
    links->closed = true;
    mu_fd_close(&links->listener);
    for (size_t i = 0; i < mu_links_count(links); i++) {
        mu_link *link = mu_links_all(links)[i];
        link->last_words = true;
        link->ended |= all || link->peer == MU_STRANGER || links->shunned[link->peer];
    }
    mu_links_remove_ended(links);
    bool any = mu_links_count(links) > 0;
    mu_lock_drop(&links->lock);
    return any;
}

/* Closing a socket with unread input resets it and drops its unsent output, so each peer gets a
 * moment to hang up first. */
void mu_links_close(mu_links *links) {
    int64_t deadline = mu_now() + PARTING_TIME;
    if (links->listener >= 0)
        accept_links(links, links->listener);
    mu_links_flush(links);
    while (end_those(links, mu_now() >= deadline)) {
        mu_links_flush(links);
        mu_links_serve(links, deadline, -1);
    }
}
