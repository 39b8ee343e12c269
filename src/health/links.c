#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "health/link.h"

#include <errno.h>
#include <stdlib.h>

muster_status mu_links_init(mu_links *links, int rank, int size, int64_t liveness_ns,
                            mu_link_events events) {
    *links = (mu_links){.rank = rank, .size = size, .liveness_ns = liveness_ns, .events = events};
    links->listener = -1;
    links->wake_fd = mu_event_open();
    if (links->wake_fd < 0)
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot create an eventfd");
    links->cards = calloc(size, sizeof *links->cards);
    links->routes = calloc(size, sizeof(mu_link *));
    links->shunned = calloc(size, sizeof *links->shunned);
    return links->cards && links->routes && links->shunned ? MUSTER_OK : mu_out_of_memory();
}

void mu_links_free(mu_links *links) {
    mu_fd_close(&links->listener);
    mu_fd_close(&links->wake_fd);
    mu_buffer_free(&links->all);
    mu_buffer_free(&links->history);
    mu_buffer_free(&links->watched);
    free(links->cards);
    free((void *)links->routes);
    free(links->shunned);
}

void mu_links_wake(mu_links *links) {
    mu_event_signal(links->wake_fd);
}

static void report_trouble(mu_links *links, int cause) {
    links->lost_a_note = true;
    links->trouble = cause;
    mu_links_wake(links);
}

/* A buffer that could not grow loses this write alone, so that the verdict may still get through.
 */
static bool make_room(mu_links *links, mu_buffer *buffer, size_t bytes) {
    if (mu_buffer_reserve(buffer, bytes))
        return true;
    buffer->failed = false;
    report_trouble(links, ENOMEM);
    return false;
}

static void append_note(mu_links *links, mu_buffer *buffer, const mu_note *note) {
    mu_note_header header = {(uint32_t)(note->head_length + note->rest_length), note->type};
    if (!make_room(links, buffer, sizeof header + header.length))
        return;
    mu_buffer_append(buffer, &header, sizeof header);
    mu_buffer_append(buffer, note->head, note->head_length);
    mu_buffer_append(buffer, note->rest, note->rest_length);
}

void mu_links_listen(mu_links *links, mu_door *door) {
    mu_lock_take(&links->lock);
    links->cards[links->rank] = door->card;
    links->listener = door->listener;
    door->listener = -1;
    mu_lock_drop(&links->lock);
    mu_links_wake(links);
}

void mu_links_learn(mu_links *links, int rank, const mu_card *card) {
    mu_lock_take(&links->lock);
    if (links->cards[rank].pid == 0) {
        links->cards[rank] = *card;
        links->cards[rank].host[sizeof card->host - 1] = '\0';
    }
    mu_lock_drop(&links->lock);
}

mu_card mu_links_card(mu_links *links, int rank) {
    mu_lock_take(&links->lock);
    mu_card card = links->cards[rank];
    mu_lock_drop(&links->lock);
    return card;
}

mu_link *mu_links_add(mu_links *links, int fd) {
    mu_link *link = calloc(1, sizeof *link);
    if (!link || !make_room(links, &links->all, sizeof(mu_link *))) {
        report_trouble(links, ENOMEM);
        free(link);
        mu_fd_close(&fd);
        return NULL;
    }
    *link = (mu_link){.fd = fd, .peer = MU_STRANGER, .heard_ns = mu_now()};
    mu_buffer_append(&links->all, (const void *)&link, sizeof(mu_link *));
    return link;
}

void mu_links_bind(mu_links *links, mu_link *link, int peer) {
    link->peer = peer;
    if (make_room(links, &link->out, links->history.length))
        mu_buffer_append(&link->out, links->history.data, links->history.length);
    link->last_words = links->shunned[peer];
    if (!links->routes[peer])
        links->routes[peer] = link;
}

void mu_links_remove_ended(mu_links *links) {
    mu_link **all = mu_links_all(links);
    size_t kept = 0;
    for (size_t i = 0; i < mu_links_count(links); i++) {
        mu_link *link = all[i];
        if (!link->ended) {
            all[kept++] = link;
            continue;
        }
        if (link->peer != MU_STRANGER && links->routes[link->peer] == link)
            links->routes[link->peer] = NULL;
        mu_fd_close(&link->fd);
        mu_buffer_free(&link->in);
        mu_buffer_free(&link->out);
        free(link);
    }
    links->all.length = kept * sizeof(mu_link *);
}

/* A dial that fails at once leaves a link with no socket, which the health thread then ends. */
static void dial(mu_links *links, int peer, int fd) {
    mu_hello hello = {.version = MU_LINK_VERSION, .rank = links->rank};
    hello.card = links->cards[links->rank];
    memcpy(hello.secret, links->cards[peer].secret, sizeof hello.secret);
    if (fd < 0)
        fd = mu_tcp_dial(&links->cards[peer].address);
    if (fd < 0 && (mu_is_shortage(errno) || errno == EADDRNOTAVAIL)) {
        report_trouble(links, errno);
        return;
    }
    mu_link *link = mu_links_add(links, fd);
    if (!link)
        return;
    append_note(links, &link->out, MU_NOTE(MU_NOTE_HELLO, &hello));
    mu_links_bind(links, link, peer);
    mu_links_wake(links);
}

/* NULL if there can be none. */
static mu_link *route_to(mu_links *links, int peer, int fd) {
    if (!links->routes[peer] && !links->closed && !links->shunned[peer] &&
        links->cards[peer].pid != 0)
        dial(links, peer, fd);
    else
        mu_fd_close(&fd);
    return links->routes[peer];
}

void mu_links_open(mu_links *links, int peer, int fd) {
    mu_lock_take(&links->lock);
    route_to(links, peer, fd);
    mu_lock_drop(&links->lock);
}

static void queue_note(mu_links *links, mu_link *link, const mu_note *note) {
    if (link && link->peer != MU_STRANGER && !link->last_words && !link->mute)
        append_note(links, &link->out, note);
}

void mu_links_send(mu_links *links, int peer, const mu_note *note) {
    mu_lock_take(&links->lock);
    queue_note(links, route_to(links, peer, -1), note);
    mu_lock_drop(&links->lock);
}

static void queue_for_all(mu_links *links, const mu_note *note) {
    for (size_t i = 0; i < mu_links_count(links); i++)
        queue_note(links, mu_links_all(links)[i], note);
}

void mu_links_flood(mu_links *links, const mu_note *note) {
    mu_lock_take(&links->lock);
    queue_for_all(links, note);
    mu_lock_drop(&links->lock);
}

void mu_links_announce(mu_links *links, const mu_note *note) {
    mu_lock_take(&links->lock);
    append_note(links, &links->history, note);
    queue_for_all(links, note);
    mu_lock_drop(&links->lock);
}

/* A write that fails blames nobody: what the peer said before it went is still to be read. */
static void flush_link(mu_link *link) {
    if (link->mute)
        return;
    if (link->out.length > 0) {
        ssize_t sent = send(link->fd, link->out.data, link->out.length, MSG_NOSIGNAL);
        link->mute = sent < 0 && errno != EAGAIN && errno != EINTR;
        mu_buffer_consume(&link->out, link->mute ? link->out.length : (size_t)MU_MAX(sent, 0));
    }
    if (link->last_words && link->out.length == 0) {
        shutdown(link->fd, SHUT_WR);
        link->mute = true;
    }
}

void mu_links_flush(mu_links *links) {
    bool needs_watching = false;
    mu_lock_take(&links->lock);
    for (size_t i = 0; i < mu_links_count(links); i++) {
        mu_link *link = mu_links_all(links)[i];
        flush_link(link);
        needs_watching |= link->out.length > 0 && !link->watched_for_room;
    }
    mu_lock_drop(&links->lock);
    if (needs_watching)
        mu_links_wake(links);
}

void mu_links_shun(mu_links *links, int peer) {
    mu_lock_take(&links->lock);
    links->shunned[peer] = true;
    for (size_t i = 0; i < mu_links_count(links); i++)
        mu_links_all(links)[i]->last_words |= mu_links_all(links)[i]->peer == peer;
    mu_lock_drop(&links->lock);
}
