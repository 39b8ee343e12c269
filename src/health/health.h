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

/* Names of the exchanges below that happen once for each group. */
enum {
    MU_KEY_CARDS = 1,
    MU_KEY_SEGMENT,
    MU_KEY_HOST,
    MU_KEY_GPU,
    MU_KEY_FORMED,
    MU_KEY_FIRST_FREE
};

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
/* After a failure, waits briefly until the ranks on other machines have heard of it. */
void mu_health_await_informed(mu_health *health);

#endif
