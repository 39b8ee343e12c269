#include "base/clock.h"
#include "base/error.h"
#include "health/state.h"

#include <errno.h>
#include <stdlib.h>

typedef struct letter {
    mu_list link;
    int peer;
    uint64_t key; /* or topic */
    size_t length;
    _Alignas(max_align_t) char data[];
} letter;

typedef struct waiter {
    mu_list link;
    int peer;
    uint64_t key;
} waiter;

void mu_mailbox_init(mu_mailbox *mailbox) {
    mu_list_init(&mailbox->mail);
    mu_list_init(&mailbox->topics);
    mu_list_init(&mailbox->waiters);
}

static void free_letters(mu_list *letters) {
    MU_LIST_EACH(node, letters) {
        free(MU_CONTAINER(node, letter, link));
    }
}

void mu_mailbox_free(mu_mailbox *mailbox) {
    free_letters(&mailbox->mail);
    free_letters(&mailbox->topics);
}

bool mu_mailbox_receive(mu_health *health, int peer, mu_note *note) {
    mu_mailbox *mailbox = &health->mailbox;
    bool is_topic = note->type == MU_NOTE_TOPIC;
    uint64_t key = 0;
    if (!mu_note_take(note, &key, sizeof key) || (is_topic && key >= MU_TOPIC_COUNT))
        return false;
    letter *received =
        health->links.lost_a_note ? NULL : malloc(sizeof *received + note->rest_length);
    if (!received) {
        health->links.lost_a_note = true;
        health->links.trouble = ENOMEM;
        return true;
    }
    received->peer = peer;
    received->key = key;
    received->length = note->rest_length;
    memcpy(received->data, note->rest, note->rest_length);
    mu_lock_take(&mailbox->lock);
    mu_list_append(is_topic ? &mailbox->topics : &mailbox->mail, &received->link);
    mu_lock_drop(&mailbox->lock);
    if (is_topic)
        mu_mailbox_deliver_topics(mailbox);
    else
        mu_bell_ring(&mailbox->bell);
    return true;
}

/* ---- Topics ---- */

void mu_health_subscribe(mu_health *health, mu_topic topic, mu_topic_handler *handler, void *arg) {
    mu_lock_take(&health->mailbox.lock);
    health->mailbox.subscriptions[topic] = (mu_subscription){handler, arg};
    mu_lock_drop(&health->mailbox.lock);
    mu_links_wake(&health->links);
}

static letter *take_subscribed(mu_mailbox *mailbox, mu_subscription *subscription) {
    letter *found = NULL;
    mu_lock_take(&mailbox->lock);
    for (mu_list *node = mailbox->topics.next; node != &mailbox->topics && !found;
         node = node->next) {
        letter *next = MU_CONTAINER(node, letter, link);
        *subscription = mailbox->subscriptions[next->key];
        found = subscription->handler ? next : NULL;
    }
    if (found)
        mu_list_remove(&found->link);
    mu_lock_drop(&mailbox->lock);
    return found;
}

void mu_mailbox_deliver_topics(mu_mailbox *mailbox) {
    mu_subscription subscription;
    letter *next = NULL;
    while ((next = take_subscribed(mailbox, &subscription))) {
        subscription.handler(subscription.arg, next->peer, next->data, next->length);
        free(next);
    }
}

static void post(mu_health *health, int peer, mu_note_type type, uint64_t key, const void *data,
                 size_t length) {
    if (mu_health_is_gone(health, peer) || health->links.lost_a_note)
        return;
    mu_links_send(&health->links, peer, MU_NOTE_WITH(type, &key, data, length));
    mu_links_flush(&health->links);
}

void mu_health_send(mu_health *health, int peer, mu_topic topic, const void *data, size_t length) {
    post(health, peer, MU_NOTE_TOPIC, topic, data, length);
}

/* ---- Mail ---- */

static letter *find_mail(mu_mailbox *mailbox, const waiter *wanted) {
    MU_LIST_EACH(node, &mailbox->mail) {
        letter *next = MU_CONTAINER(node, letter, link);
        if (next->peer == wanted->peer && next->key == wanted->key)
            return next;
    }
    return NULL;
}

int mu_mailbox_awaited(mu_mailbox *mailbox, bool (*chosen)(int rank, const void *arg),
                       const void *arg) {
    int awaited = -1;
    mu_lock_take(&mailbox->lock);
    MU_LIST_EACH(node, &mailbox->waiters) {
        const waiter *next = MU_CONTAINER(node, waiter, link);
        if (awaited < 0 && (!chosen || chosen(next->peer, arg)) && !find_mail(mailbox, next))
            awaited = next->peer;
    }
    mu_lock_drop(&mailbox->lock);
    return awaited;
}

/* NULL once the group has failed, or at the deadline. */
static letter *await_letter(mu_health *health, int peer, uint64_t key, int64_t deadline) {
    mu_mailbox *mailbox = &health->mailbox;
    waiter self = {.peer = peer, .key = key};
    letter *found = NULL;
    mu_lock_take(&mailbox->lock);
    mu_list_append(&mailbox->waiters, &self.link);
    for (;;) {
        uint32_t ticket = mu_bell_arm(&mailbox->bell);
        found = find_mail(mailbox, &self);
        if (found || mu_ledger_failure(health->ledger) || mu_now() >= deadline)
            break;
        mu_lock_drop(&mailbox->lock);
        mu_bell_sleep(&mailbox->bell, ticket, deadline);
        mu_lock_take(&mailbox->lock);
    }
    mu_list_remove(&self.link);
    if (found)
        mu_list_remove(&found->link);
    mu_lock_drop(&mailbox->lock);
    return found;
}

static muster_status await_mail(mu_health *health, int peer, uint64_t key, void *data,
                                size_t length, int64_t deadline) {
    letter *found = await_letter(health, peer, key, deadline);
    if (!found && mu_ledger_failure(health->ledger))
        return mu_ledger_report(health->ledger, NULL);
    if (!found)
        return mu_error(MUSTER_ERR_TIMEOUT, "timed out while forming: rank %d waits for rank %d",
                        health->ledger->rank, peer);
    bool fits = found->length == length;
    if (fits && length > 0)
        memcpy(data, found->data, length);
    free(found);
    if (!fits)
        return mu_ledger_fail(health->ledger, MUSTER_ERR_MISMATCH,
                              "rank %d and rank %d run different versions of muster", peer,
                              health->ledger->rank);
    return MUSTER_OK;
}

typedef struct circle {
    const int *members;
    int count;
    int index;
} circle;

static circle circle_of(const mu_health *health, const int *members, int count) {
    circle ranks = {members, count, members ? 0 : health->ledger->rank};
    while (members && members[ranks.index] != health->ledger->rank)
        ranks.index++;
    return ranks;
}

static int index_on(const circle *ranks, int64_t distance) {
    return (int)((ranks->index + distance + ranks->count) % ranks->count);
}

static int rank_on(const circle *ranks, int64_t distance) {
    return ranks->members ? ranks->members[index_on(ranks, distance)] : index_on(ranks, distance);
}

/* Bruck's algorithm: `known` holds the items of this rank and those before it, nearest first, and
 * doubles in each step. It sends only to ranks 2^k places on, whose cards are known from the start.
 */
muster_status mu_mailbox_all_gather(mu_health *health, const int *members, int count, uint64_t key,
                                    const void *item, size_t item_size, void *items,
                                    int64_t deadline) {
    circle ranks = circle_of(health, members, count);
    muster_status status = MUSTER_OK;
    char *known = malloc(count * item_size + 1);
    if (!known)
        return mu_ledger_fail_here(health->ledger, mu_out_of_memory());
    if (item_size > 0)
        memcpy(known, item, item_size);
    for (int64_t have = 1; have < count && status == MUSTER_OK; have *= 2) {
        size_t bytes = MU_MIN(have, count - have) * item_size;
        post(health, rank_on(&ranks, have), MU_NOTE_MAIL, key, known, bytes);
        status = await_mail(health, rank_on(&ranks, -have), key, known + have * item_size, bytes,
                            deadline);
    }
    for (int back = 0; back < count && status == MUSTER_OK && item_size > 0; back++)
        memcpy((char *)items + index_on(&ranks, -back) * item_size, known + back * item_size,
               item_size);
    free(known);
    return status;
}

muster_status mu_health_all_gather(mu_health *health, const int *members, int count, uint64_t key,
                                   const void *item, size_t item_size, void *items) {
    return mu_mailbox_all_gather(health, members, count, key, item, item_size, items, MU_NEVER);
}

/* A binomial tree. */
muster_status mu_health_broadcast(mu_health *health, const int *members, int count, uint64_t key,
                                  void *data, size_t length) {
    circle ranks = circle_of(health, members, count);
    for (int64_t reached = 1; reached < count; reached *= 2) {
        if (ranks.index < reached && ranks.index + reached < count)
            post(health, rank_on(&ranks, reached), MU_NOTE_MAIL, key, data, length);
        else if (ranks.index >= reached && ranks.index < 2 * reached)
            MU_TRY(await_mail(health, rank_on(&ranks, -reached), key, data, length, MU_NEVER));
    }
    return MUSTER_OK;
}
