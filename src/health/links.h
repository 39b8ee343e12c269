/* The TCP connections between a group's ranks. Each rank dials those 2^k places on, and any other
 * when it first has something to tell it.
 *
 * Any thread may write; writing only queues, until a flush. The health thread alone reads, and
 * ends links. The lock here comes after every other, and the events run without it. */
#ifndef MU_HEALTH_LINKS_H
#define MU_HEALTH_LINKS_H

#include "base/buffer.h"
#include "base/lock.h"
#include "health/notes.h"

typedef enum mu_link_end {
    MU_LINK_HUNG_UP, /* after it had spoken */
    MU_LINK_REFUSED, /* before that */
    MU_LINK_SILENT   /* for the liveness limit */
} mu_link_end;

typedef struct mu_link_events {
    void *arg;
    /* False for a malformed note. */
    bool (*received)(void *arg, int peer, mu_note *note);
    void (*ended)(void *arg, int peer, mu_link_end end);
} mu_link_events;

typedef struct mu_link mu_link;

typedef struct mu_links {
    mu_lock lock;
    int rank;
    int size;
    int64_t liveness_ns;
    mu_link_events events;
    int listener;
    int wake_fd;
    bool closed;
    _Atomic int trouble; /* an errno, if a note or a link was lost for want of a resource */
    /* Mail pairs up by its order, so after one lost note no more of it is sent or taken. */
    _Atomic bool lost_a_note;
    mu_card *cards;   /* a pid of 0: not known yet */
    mu_link **routes; /* the link that carries our notes to each rank */
    bool *shunned;
    mu_buffer all;     /* mu_link pointers, oldest first */
    mu_buffer history; /* every announcement so far */
    mu_buffer watched; /* struct pollfd */
    int64_t checked_ns;
    int64_t heartbeat_ns;
} mu_links;

muster_status mu_links_init(mu_links *links, int rank, int size, int64_t liveness_ns,
                            mu_link_events events);
void mu_links_free(mu_links *links);
void mu_links_listen(mu_links *links, mu_door *door);
/* A rank's first card stands. */
void mu_links_learn(mu_links *links, int rank, const mu_card *card);
mu_card mu_links_card(mu_links *links, int rank);

/* Makes sure of a link to the peer. `fd` is -1 or a connection to it, which is taken over. */
void mu_links_open(mu_links *links, int peer, int fd);
void mu_links_send(mu_links *links, int peer, const mu_note *note);
/* To every link. */
void mu_links_flood(mu_links *links, const mu_note *note);
/* The same, and at the start of every later link: whoever hears from this rank has first heard all
 * that it announced. */
void mu_links_announce(mu_links *links, const mu_note *note);
void mu_links_flush(mu_links *links);
/* Ends mu_links_serve early. */
void mu_links_wake(mu_links *links);

/* ---- On the health thread ---- */

/* Sleeps until there is something to do, at most until the deadline, and does it. True if
 * `other_fd` (-1: none) is readable. */
bool mu_links_serve(mu_links *links, int64_t deadline, int other_fd);
/* The rank is told what has been queued for it, and is never listened to again. */
void mu_links_shun(mu_links *links, int peer);
/* Lets what is queued drain, briefly, and closes everything. Writing does nothing afterwards. */
void mu_links_close(mu_links *links);

#endif
