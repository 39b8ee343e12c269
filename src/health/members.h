/* Who is still in the group, and why it broke: news that is flooded to every rank. */
#ifndef MU_HEALTH_MEMBERS_H
#define MU_HEALTH_MEMBERS_H

#include "health/health.h"
#include "health/links.h"

/* A later standing replaces an earlier one, never the reverse. The first two that are not "present"
 * break the group only if an operation needs the rank. */
typedef enum mu_standing {
    MU_PRESENT,
    MU_UNREACHABLE, /* it has closed or died, and which is not known */
    MU_CLOSED,
    MU_LOST
} mu_standing;

typedef enum mu_loss { MU_DIED, MU_FELL_SILENT, MU_ABSENT_FROM_SHRINK } mu_loss;

typedef struct mu_member {
    _Atomic mu_standing standing;
    _Atomic bool seen_dead;   /* set by any thread */
    _Atomic uint8_t informed; /* see informed.h */
    uint64_t collectives;     /* that it finished before it closed */
    int64_t gone_ns;
} mu_member;

typedef struct mu_members {
    mu_member *ranks;
    _Atomic bool has_unread_deaths;
    _Atomic bool has_informed_news;
    uint8_t *levels; /* room for a note of how far each rank is informed */
    int gone;
    int successor; /* the next rank present, when the ring was last checked */
} mu_members;

bool mu_members_receive_gone(mu_health *health, mu_note *note);
bool mu_members_receive_verdict(mu_health *health, mu_note *note);
void mu_members_link_ended(mu_health *health, int peer, mu_link_end end);
void mu_members_declare_lost(mu_health *health, int rank, mu_loss loss);
void mu_members_read_deaths(mu_health *health);
/* Keeps a link to the next rank present, so that those present stay connected and watched. */
void mu_members_mend_ring(mu_health *health);
void mu_members_say_goodbye(mu_health *health);
/* With the ledger's lock, from the thread that fails the group. */
void mu_members_announce_verdict(mu_health *health);

/* Fails the group, once the host has finished what needs nobody any more. */
void mu_members_conclude(mu_health *health, const mu_verdict *verdict);
mu_standing mu_members_standing(const mu_health *health, int rank);
/* "rank 3 (host n2, pid 811)". From any thread. */
void mu_text_add_rank(mu_text *text, mu_health *health, int rank);

#endif
