/* A group's control plane: links between ranks, liveness, deadlines and diagnosis, all on one
 * thread. It carries small messages for the layers above, and never their data. */
#ifndef MU_HEALTH_HEALTH_H
#define MU_HEALTH_HEALTH_H

#include "health/card.h"
#include "op/ledger.h"

typedef struct mu_health mu_health;

typedef enum mu_topic { MU_TOPIC_HOST, MU_TOPIC_UCX, MU_TOPIC_GPU, MU_TOPIC_COUNT } mu_topic;

/* Runs on the health thread with no lock held. It may take the ledger's, and must not block. */
typedef void mu_topic_handler(void *arg, int peer, const void *data, size_t length);

/* Messages that came earlier were kept, and are delivered first. */
void mu_health_subscribe(mu_health *health, mu_topic topic, mu_topic_handler *handler, void *arg);
/* From any thread, with or without the ledger's lock; never blocks. Messages to one peer arrive in
 * order, or else the group fails or the peer has closed. Does nothing once this rank has closed. */
void mu_health_send(mu_health *health, int peer, mu_topic topic, const void *data, size_t length);

/* Names for the exchanges below. Those of one name pair up in order. */
enum {
    MU_KEY_CARDS = 1,
    MU_KEY_SEGMENT,
    MU_KEY_HOST,
    MU_KEY_GPU,
    MU_KEY_FORMED,
    MU_KEY_SPLIT,
    MU_KEY_GROW,
    MU_KEY_FIRST_FREE
};
#define MU_KEY_SUBGROUPS (UINT64_C(1) << 63) /* with a hash of the members */

/* These block, without the ledger's lock, until done or the group fails, which it does at the
 * deadline of forming or of the pending operation that they serve. `members` lists the ranks that
 * take part (NULL: the first `count`), and `key` names the exchange among them. */
muster_status mu_health_all_gather(mu_health *health, const int *members, int count, uint64_t key,
                                   const void *item, size_t item_size, void *items);
/* From the first member to the rest. */
muster_status mu_health_broadcast(mu_health *health, const int *members, int count, uint64_t key,
                                  void *data, size_t length);

/* Valid from when the ranks have met. */
const mu_card *mu_health_card(const mu_health *health, int rank);
/* Whether the rank has closed or is lost. */
bool mu_health_is_gone(const mu_health *health, int rank);
/* After a failure, from one thread: how far this rank is informed; see informed.h. */
#define MU_FULLY_INFORMED 8
void mu_health_set_informed(mu_health *health, int level);
/* The lowest level among the ranks that this one can still reach, itself included. */
int mu_health_least_informed(const mu_health *health);
/* After a failure, waits briefly for the recorder's dump, in case the program exits at once. */
void mu_health_await_dump(mu_health *health);
/* Readable once the group has failed: the `cancel_fd` of whatever blocks on its behalf. */
int mu_health_failure_fd(const mu_health *health);

/* With the ledger's lock: a peer's signature differs from this collective's. The backend leaves the
 * operation pending; the group fails once the ranks have been asked who is in the minority. */
void mu_health_report_mismatch(mu_health *health, const mu_op *op);
/* From any thread, for a death that was seen for certain. */
void mu_health_report_death(mu_health *health, int rank);

/* ---- The life of a group ---- */

/* `*health` is to be destroyed even on error. */
muster_status mu_health_create(mu_ledger *ledger, mu_health **health);
/* Once the backends are plugged in. Deadlines hold from here on. */
muster_status mu_health_start(mu_health *health);
/* Takes over the door, and accepts links from then on. */
void mu_health_listen(mu_health *health, mu_door *door);
#define MU_MOST_NEIGHBOURS 31
/* The ranks that this one dials, 2^k places on. Returns how many. */
int mu_health_neighbours(const mu_health *health, int *ranks);
/* Dials the neighbours, given their cards in that order. Blocks, so that the caller hears of one
 * that is no longer there. */
muster_status mu_health_dial(mu_health *health, const mu_card *cards, int64_t deadline);
/* After dialling: gets everybody's card over the links. Then the ranks have met. */
muster_status mu_health_gather_cards(mu_health *health, int64_t deadline);
/* Instead of those two, for a group whose cards came from its parent. */
void mu_health_adopt_cards(mu_health *health, const mu_card *cards);
bool mu_health_has_met(const mu_health *health);
/* At any time; its pid is 0 before there is a door. */
mu_card mu_health_own_card(mu_health *health);
/* Tells the peers that this rank has closed, and ends the thread. */
void mu_health_stop(mu_health *health);
void mu_health_destroy(mu_health *health);

/* One of the survivors of a shrink. */
typedef struct mu_survivor {
    mu_card card; /* for the new group */
    int64_t rank; /* in the old one */
} mu_survivor;

typedef struct mu_outcome {
    mu_survivor *survivors; /* the caller's to free */
    int count;
    int backers; /* how many of them were still there at the end */
} mu_outcome;

/* Blocks until the ranks agree on who goes on. */
muster_status mu_health_agree(mu_health *health, const mu_card *card, int64_t deadline,
                              mu_outcome *outcome);

#endif
