/* Messages between ranks for the layers above: mail that a thread waits for, and topics that a
 * handler subscribes to. */
#ifndef MU_HEALTH_MAILBOX_H
#define MU_HEALTH_MAILBOX_H

#include "health/health.h"
#include "health/notes.h"

typedef struct mu_subscription {
    mu_topic_handler *handler;
    void *arg;
} mu_subscription;

/* All under `lock`. */
typedef struct mu_mailbox {
    mu_lock lock;
    mu_bell bell;
    mu_list mail;
    mu_list topics;
    mu_list waiters;
    mu_subscription subscriptions[MU_TOPIC_COUNT];
} mu_mailbox;

void mu_mailbox_init(mu_mailbox *mailbox);
void mu_mailbox_free(mu_mailbox *mailbox);
bool mu_mailbox_receive(mu_health *health, int peer, mu_note *note);
void mu_mailbox_deliver_topics(mu_mailbox *mailbox);
/* mu_health_all_gather with a deadline of its own, whose passing leaves the group as it is. */
muster_status mu_mailbox_all_gather(mu_health *health, const int *members, int count, uint64_t key,
                                    const void *item, size_t item_size, void *items,
                                    int64_t deadline);
/* A rank whose mail some thread waits for in vain so far, among those that `chosen` (NULL: all)
 * picks; else -1. */
int mu_mailbox_awaited(mu_mailbox *mailbox, bool (*chosen)(int rank, const void *arg),
                       const void *arg);

#endif
