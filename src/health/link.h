/* One control link, shared by the two halves of links.h: links.c writes, links_serve.c reads. */
#ifndef MU_HEALTH_LINK_H
#define MU_HEALTH_LINK_H

#include "health/links.h"

#define MU_STRANGER (-1)

struct mu_link {
    /* Under the lock, though the health thread, which alone changes them, reads the first two
     * without it. */
    int fd;
    int peer; /* MU_STRANGER until its hello */
    mu_buffer out;
    bool last_words; /* nothing more is queued, and the stream ends once `out` has gone */
    bool mute;
    bool watched_for_room;

    /* The health thread's. */
    mu_buffer in;
    int64_t heard_ns;
    bool has_spoken;
    bool ended;
};

static inline size_t mu_links_count(const mu_links *links) {
    return links->all.length / sizeof(mu_link *);
}

static inline mu_link **mu_links_all(const mu_links *links) {
    return (mu_link **)(void *)links->all.data;
}

/* These need the lock. Adding takes over `fd`, and gives NULL when out of memory. */
mu_link *mu_links_add(mu_links *links, int fd);
void mu_links_bind(mu_links *links, mu_link *link, int peer);
void mu_links_remove_ended(mu_links *links);

#endif
