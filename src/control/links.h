/* The links between a group's ranks, over the streams between their processes. Each rank links to
 * those 2^k places on, and to any other when it first has something to tell it. */
#ifndef MU_CONTROL_LINKS_H
#define MU_CONTROL_LINKS_H

#include "control/node.h"

typedef struct mu_link {
    uint64_t rank;
    mu_peer *peer;
    bool has_spoken;
    /* Notes that wait behind an accusation which this rank does not believe; see liveness.h. */
    mu_buffer held;
    int64_t held_ns;
} mu_link;

typedef struct mu_links {
    mu_map map;
    mu_buffer history; /* every announcement so far */
    int held_count;
    uint64_t deaths_seen;
    uint64_t farewell_serial; /* of the last note that closing sent */
} mu_links;

static inline mu_link *mu_link_at(const mu_links *links, size_t index) {
    return mu_map_at(&links->map, index);
}

/* These do nothing for a rank that is gone, or whose info is not known. */
void mu_links_open(mu_control *control, int rank);
void mu_links_send(mu_control *control, int rank, const mu_note *note);
/* To every link. */
void mu_links_flood(mu_control *control, const mu_note *note);
/* The same, and at the start of every later link: whoever hears from this rank has first heard all
 * that it announced. */
void mu_links_announce(mu_control *control, const mu_note *note);
/* What has been sent on it is still delivered. */
void mu_links_drop(mu_control *control, int rank);
/* Whether the other ends have received the farewell, or have fallen silent. */
bool mu_links_are_drained(const mu_control *control);

/* When the group closes, passes what is held to mu_members_hear_after_close. */
void mu_links_review_held(mu_control *control);
void mu_links_receive(mu_control *control, mu_peer *peer, mu_route route, mu_note *note);
int64_t mu_links_step(mu_control *control);
void mu_links_free(mu_control *control);

#endif
