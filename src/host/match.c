#include "host/match.h"

#include "host/arrival.h"
#include "host/mismatch.h"

#include <stdlib.h>

/* What a rank may have to keep for all its peers together, and the bounds for one peer. */
#define CREDIT_FOR_ALL (8 * MU_MIB)
#define LEAST_CREDIT (64 * MU_KIB)
#define MOST_CREDIT MU_MIB
#define COST_OF_KEEPING (sizeof(mu_arrival) + 64)

typedef struct peer_state {
    mu_wire *wire;
    size_t credit;
    size_t credit_owed;
    mu_list outbox;   /* sends that the wire has not taken */
    mu_list clearing; /* matched receives that have yet to say so */
    uint64_t offers_sent;
    uint64_t offers_received;
    mu_list in_stalled;
    bool stalled;
} peer_state;

struct mu_match {
    mu_ledger *ledger;
    mu_health *health;
    size_t full_credit;
    bool started;
    bool has_had_any_tag;
    mu_list peeks;          /* that have found nothing yet; at most one for each thread */
    mu_list held_back;      /* device receives that were posted before the start */
    mu_queue_map from_peer; /* receives that nothing has matched, and that name their sender */
    mu_queue_map from_any;  /* those that do not */
    mu_queue_map offered;   /* sends that wait for their receive, by peer and ticket */
    mu_list stalled;        /* peers with something in `outbox` or `clearing` */
    mu_arrivals arrivals;
    peer_state peers[];
};

mu_match *mu_match_create(mu_ledger *ledger, mu_health *health) {
    mu_match *match = calloc(1, sizeof *match + ledger->size * sizeof(peer_state));
    if (!match)
        return NULL;
    match->ledger = ledger;
    match->health = health;
    match->full_credit = MU_MIN(MU_MAX(CREDIT_FOR_ALL / ledger->size, LEAST_CREDIT), MOST_CREDIT);
    mu_list_init(&match->held_back);
    mu_list_init(&match->peeks);
    mu_list_init(&match->stalled);
    mu_arrivals_init(&match->arrivals);
    for (peer_state *peer = match->peers; peer < match->peers + ledger->size; peer++) {
        peer->credit = match->full_credit;
        mu_list_init(&peer->outbox);
        mu_list_init(&peer->clearing);
    }
    return match;
}

void mu_match_destroy(mu_match *match) {
    if (!match)
        return;
    mu_arrivals_free(&match->arrivals);
    mu_queue_map_free(&match->from_peer);
    mu_queue_map_free(&match->from_any);
    mu_queue_map_free(&match->offered);
    free(match);
}

void mu_match_set_wire(mu_match *match, int peer, mu_wire *wire) {
    match->peers[peer].wire = wire;
}

mu_wire *mu_match_wire(const mu_match *match, int peer) {
    return match->peers[peer].wire;
}

bool mu_match_has_failed(const mu_match *match) {
    return mu_ledger_failure(match->ledger) != MUSTER_OK;
}

static mu_message *message_at(mu_list *node) {
    return MU_CONTAINER(node, mu_message, link);
}

static muster_envelope envelope_of(const mu_signature *sent, int sender) {
    int tag = mu_tag_is_private(sent->tag) ? mu_flip_private_tag(sent->tag) : sent->tag;
    return (muster_envelope){sent->count, sent->dtype, sender, tag};
}

void mu_match_finish(mu_message *message) {
    mu_op *op = message->op;
    mu_message_set_finished(message);
    if (message->context == MU_CONTEXT_COLLECTIVE)
        return;
    if (op->source)
        *op->source = message->peer;
    if (op->envelope)
        *op->envelope = envelope_of(&op->signature, message->peer);
    if (message->context == MU_CONTEXT_DEVICE && op->ledger->device.matched)
        op->ledger->device.matched(op->ledger->device.self, op);
    mu_ledger_finish_part(op);
}

static void stall(mu_match *match, peer_state *peer, mu_list *queue, mu_message *message) {
    mu_list_append(queue, &message->link);
    if (!peer->stalled)
        mu_list_append(&match->stalled, &peer->in_stalled);
    peer->stalled = true;
}

static inline void enqueue(mu_match *match, mu_queue_map *map, uint64_t key, mu_message *message) {
    if (MU_UNLIKELY(!mu_queue_map_append(map, key, &message->link)))
        mu_fail_host(match->ledger, MUSTER_ERR_SYSTEM, "out of memory for a pending message");
}

/* ---- Sending ---- */

static uint64_t offer_key(const mu_match *match, int peer, uint64_t ticket) {
    return ticket * match->ledger->size + peer;
}

static bool goes_eagerly(const peer_state *peer, const mu_message *message) {
    /* A GPU send is good only once its receiver has agreed with it. */
    return message->bytes <= peer->wire->eager_limit && message->context != MU_CONTEXT_DEVICE &&
           message->bytes + COST_OF_KEEPING <= peer->credit;
}

/* `queued` says whether the message must leave the outbox if it goes. */
static MU_ALWAYS_INLINE bool try_send(mu_match *match, peer_state *peer, mu_message *message,
                                      bool queued) {
    if (!peer->wire)
        return false;
    bool eager = goes_eagerly(peer, message);
    mu_frame frame = {.signature = message->op->signature,
                      .size = message->bytes,
                      .type = eager ? MU_FRAME_EAGER : MU_FRAME_OFFER,
                      .context = message->context};
    if (!peer->wire->put(peer->wire, message->peer, &frame, message->data))
        return false;
    if (queued)
        mu_list_remove(&message->link);
    if (eager) {
        peer->credit -= message->bytes + COST_OF_KEEPING;
        mu_match_finish(message);
    } else {
        message->ticket = ++peer->offers_sent;
        enqueue(match, &match->offered, offer_key(match, message->peer, message->ticket), message);
    }
    return true;
}

void mu_match_send(mu_match *match, mu_message *message) {
    peer_state *peer = &match->peers[message->peer];
    if (!mu_list_empty(&peer->outbox) || !try_send(match, peer, message, false))
        stall(match, peer, &peer->outbox, message);
}

static void take_answer(mu_match *match, int rank, const mu_frame *answer) {
    mu_wire *wire = match->peers[rank].wire;
    mu_list *node = mu_queue_map_take(&match->offered, offer_key(match, rank, answer->size));
    if (!node)
        return;
    if (message_at(node)->bytes == 0 || answer->type == MU_FRAME_TAKEN)
        mu_match_finish(message_at(node));
    else
        wire->push(wire, message_at(node));
}

/* ---- Receiving ---- */

static bool try_clear(mu_match *match, peer_state *peer, mu_message *message, bool queued) {
    (void)match;
    bool has_all = message->moved == message->bytes; /* it is empty, or was borrowed */
    mu_frame frame = {.size = message->ticket,
                      .type = message->moved ? MU_FRAME_TAKEN : MU_FRAME_CLEAR};
    if (!peer->wire || !peer->wire->put(peer->wire, message->peer, &frame, NULL))
        return false;
    if (queued)
        mu_list_remove(&message->link);
    if (has_all)
        mu_match_finish(message);
    else
        peer->wire->pull(peer->wire, message);
    return true;
}

static void answer_offer(mu_match *match, peer_state *peer, mu_message *message) {
    if (!mu_list_empty(&peer->clearing) || !try_clear(match, peer, message, false))
        stall(match, peer, &peer->clearing, message);
}

void mu_match_return(mu_match *match, mu_message *message) {
    answer_offer(match, &match->peers[message->peer], message);
}

/* Credit that finds no room goes with a later message; meanwhile the sender can still offer. */
static void return_credit(mu_match *match, int rank, size_t bytes) {
    peer_state *peer = &match->peers[rank];
    peer->credit_owed += bytes + COST_OF_KEEPING;
    if (peer->credit_owed < match->full_credit / 4 || !peer->wire)
        return;
    mu_frame frame = {.size = peer->credit_owed, .type = MU_FRAME_CREDIT};
    if (peer->wire->put(peer->wire, rank, &frame, NULL))
        peer->credit_owed = 0;
}

static MU_COLD void report_step_mismatch(mu_match *match, const mu_message *message,
                                         const mu_frame *frame) {
    const mu_op *op = message->op;
    mu_signature sent = op->signature;
    mu_signature expected = op->signature;
    if (!mu_signatures_equal(&frame->signature, &op->signature)) {
        mu_health_report_mismatch(match->health, op);
        return;
    }
    /* Only all_to_all_v has counts that its signature leaves out. */
    sent.count = frame->size / mu_op_element_size(op);
    expected.count = message->bytes / mu_op_element_size(op);
    mu_fail_pair_mismatch(op, message->peer, &sent, &expected);
}

/* Fills in what a receive has left open. False if it does not fit the message even so. */
static MU_NEVER_INLINE bool adapt(mu_message *message, const mu_frame *frame) {
    mu_op *op = message->op;
    const mu_signature *sent = &frame->signature;
    bool fits = op->accepts_fewer ? frame->size <= message->bytes : frame->size == message->bytes;
    if (op->signature.tag == MUSTER_ANY_TAG)
        op->signature.tag = sent->tag;
    if (message->context != MU_CONTEXT_TRANSFER || !fits || sent->dtype != op->signature.dtype)
        return false;
    message->bytes = frame->size;
    op->signature.count = frame->size / mu_op_element_size(op);
    mu_ledger_amend(op);
    return true;
}

static inline bool agrees(mu_match *match, mu_message *message, const mu_frame *frame) {
    const mu_signature *sent = &frame->signature;
    const mu_signature *expected = &message->op->signature;
    bool same_size = frame->size == message->bytes;
    if (message->context == MU_CONTEXT_COLLECTIVE) {
        if (same_size && mu_signatures_equal(sent, expected))
            return true;
        report_step_mismatch(match, message, frame);
        return false;
    }
    if (same_size && sent->count == expected->count && sent->dtype == expected->dtype &&
        sent->tag == expected->tag && sent->digest == expected->digest)
        return true;
    if (adapt(message, frame))
        return true;
    mu_fail_pair_mismatch(message->op, message->peer, sent, expected);
    return false;
}

static MU_ALWAYS_INLINE void pair_up(mu_match *match, mu_message *message, int rank,
                                     const mu_frame *frame, const void *payload, uint64_t ticket) {
    peer_state *peer = &match->peers[rank];
    if (message->peer == MUSTER_ANY_RANK)
        message->peer = message->op->peer = rank;
    if (MU_UNLIKELY(!agrees(match, message, frame)))
        return;
    if (frame->type == MU_FRAME_EAGER) {
        if (message->bytes > 0)
            memcpy(message->data, payload, message->bytes);
        return_credit(match, rank, message->bytes);
        mu_match_finish(message);
        return;
    }
    message->ticket = ticket;
    if (frame->type != MU_FRAME_LOAN || !peer->wire->borrow(peer->wire, message, payload))
        answer_offer(match, peer, message);
}

static mu_match_key key_of(const mu_match *match, mu_match_context context,
                           const mu_signature *signature) {
    bool by_tag = context == MU_CONTEXT_TRANSFER ||
                  (context == MU_CONTEXT_DEVICE && match->ledger->device.matched);
    return mu_match_key_of(context, by_tag ? signature->tag : 0);
}

void mu_match_recv(mu_match *match, mu_message *message) {
    if (MU_UNLIKELY(message->context == MU_CONTEXT_DEVICE && !match->started)) {
        mu_list_append(&match->held_back, &message->link);
        return;
    }
    mu_match_key key = key_of(match, message->context, &message->op->signature);
    mu_arrival *arrival = mu_arrivals_find(&match->arrivals, key, message->peer);
    match->has_had_any_tag |= key == MU_ANY_TAG_KEY;
    if (arrival) {
        pair_up(match, message, arrival->peer, &arrival->frame, arrival->payload, arrival->ticket);
        mu_arrivals_discard(&match->arrivals, arrival);
    } else if (message->peer == MUSTER_ANY_RANK) {
        enqueue(match, &match->from_any, key, message);
    } else {
        enqueue(match, &match->from_peer, mu_match_key_from(key, message->peer), message);
    }
}

/* Only now is it known whether the tag is a part of a device receive's key. */
void mu_match_start(mu_match *match) {
    match->started = true;
    while (!mu_match_has_failed(match) && !mu_list_empty(&match->held_back)) {
        mu_message *message = message_at(match->held_back.next);
        mu_list_remove(&message->link);
        mu_match_recv(match, message);
    }
}

typedef struct candidate {
    mu_queue_map *map;
    mu_keyed_queue *queue;
} candidate;

static inline void keep_earlier(candidate *best, mu_queue_map *map, uint64_t key) {
    mu_keyed_queue *queue = mu_queue_map_find(map, key);
    if (queue && (!best->queue || message_at(queue->first)->op->record <
                                      message_at(best->queue->first)->op->record))
        *best = (candidate){map, queue};
}

/* Of the receives that fit, whatever they leave open, the one that was posted first. */
static mu_message *take_receive(mu_match *match, mu_match_key key, const mu_frame *frame,
                                int rank) {
    candidate best = {NULL, NULL};
    keep_earlier(&best, &match->from_peer, mu_match_key_from(key, rank));
    keep_earlier(&best, &match->from_any, key);
    if (MU_UNLIKELY(match->has_had_any_tag) && mu_frame_fits_any_tag(frame)) {
        keep_earlier(&best, &match->from_peer, mu_match_key_from(MU_ANY_TAG_KEY, rank));
        keep_earlier(&best, &match->from_any, MU_ANY_TAG_KEY);
    }
    if (!best.queue)
        return NULL;
    mu_list *node = best.queue->first;
    mu_queue_map_remove(best.map, best.queue, node);
    return message_at(node);
}

/* ---- Peeking ---- */

static bool try_peek(mu_match *match, mu_message *peek, bool queued) {
    mu_op *op = peek->op;
    mu_match_key key = mu_match_key_of(MU_CONTEXT_TRANSFER, op->signature.tag);
    const mu_arrival *arrival = mu_arrivals_find(&match->arrivals, key, peek->peer);
    if (!arrival)
        return false;
    if (queued)
        mu_list_remove(&peek->link);
    if (op->envelope)
        *op->envelope = envelope_of(&arrival->frame.signature, arrival->peer);
    mu_message_set_finished(peek);
    if (op->parts > 0)
        mu_ledger_finish_part(op);
    else
        mu_ledger_wake(match->ledger);
    return true;
}

void mu_match_peek(mu_match *match, mu_message *message) {
    if (!try_peek(match, message, false))
        mu_list_append(&match->peeks, &message->link);
}

/* ---- Delivering ---- */

static bool deliver_message(mu_match *match, int rank, const mu_frame *frame, const void *payload) {
    uint64_t ticket = frame->type != MU_FRAME_EAGER ? ++match->peers[rank].offers_received : 0;
    mu_match_key key = key_of(match, frame->context, &frame->signature);
    mu_message *message = take_receive(match, key, frame, rank);
    if (message) {
        bool keep_going = message->op->has_handle || message->context == MU_CONTEXT_DEVICE;
        pair_up(match, message, rank, frame, payload, ticket);
        return keep_going && !mu_ledger_failure(match->ledger);
    }
    mu_arrival *arrival = mu_arrivals_keep(&match->arrivals, key, rank, frame, payload);
    if (!arrival) {
        mu_fail_host(match->ledger, MUSTER_ERR_SYSTEM, "out of memory for an early message");
        return false;
    }
    arrival->ticket = ticket;
    MU_LIST_EACH(node, &match->peeks) {
        try_peek(match, message_at(node), true);
    }
    return true;
}

bool mu_match_deliver(mu_match *match, int peer, const mu_frame *frame, const void *payload) {
    if (frame->type == MU_FRAME_CLEAR || frame->type == MU_FRAME_TAKEN)
        take_answer(match, peer, frame);
    else if (frame->type == MU_FRAME_CREDIT)
        match->peers[peer].credit += frame->size;
    else
        return deliver_message(match, peer, frame, payload);
    return !mu_ledger_failure(match->ledger);
}

static bool retry(mu_match *match, peer_state *peer, mu_list *queue,
                  bool (*attempt)(mu_match *, peer_state *, mu_message *, bool)) {
    bool moved = false;
    while (!mu_ledger_failure(match->ledger) && !mu_list_empty(queue) &&
           attempt(match, peer, message_at(queue->next), true))
        moved = true;
    return moved;
}

/* Out of line, so that a poll with nothing stalled saves no registers. */
static MU_NEVER_INLINE bool retry_stalled(mu_match *match) {
    bool moved = false;
    MU_LIST_EACH(node, &match->stalled) {
        peer_state *peer = MU_CONTAINER(node, peer_state, in_stalled);
        moved |= retry(match, peer, &peer->clearing, try_clear);
        moved |= retry(match, peer, &peer->outbox, try_send);
        if (mu_list_empty(&peer->clearing) && mu_list_empty(&peer->outbox)) {
            mu_list_remove(node);
            peer->stalled = false;
        }
    }
    return moved;
}

bool mu_match_poll(mu_match *match) {
    return !mu_list_empty(&match->stalled) && retry_stalled(match);
}
