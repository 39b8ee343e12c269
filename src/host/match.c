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
    mu_list posted;   /* receives that nothing has matched */
    mu_list arrived;  /* frames that no receive has matched */
    mu_list offered;  /* sends that wait for their receive */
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
    mu_list from_any;
    mu_list stalled; /* peers with something in `outbox` or `clearing` */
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
    mu_list_init(&match->from_any);
    mu_list_init(&match->stalled);
    mu_arrivals_init(&match->arrivals);
    for (peer_state *peer = match->peers; peer < match->peers + ledger->size; peer++) {
        peer->credit = match->full_credit;
        mu_list_init(&peer->outbox);
        mu_list_init(&peer->posted);
        mu_list_init(&peer->arrived);
        mu_list_init(&peer->offered);
        mu_list_init(&peer->clearing);
    }
    return match;
}

void mu_match_destroy(mu_match *match) {
    if (match)
        mu_arrivals_free(&match->arrivals);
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

void mu_match_finish(mu_message *message) {
    mu_op *op = message->op;
    mu_message_set_finished(message);
    if (message->context == MU_CONTEXT_COLLECTIVE)
        return;
    if (op->source)
        *op->source = message->peer;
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

/* ---- Sending ---- */

static bool goes_eagerly(const peer_state *peer, const mu_message *message) {
    /* A GPU send is good only once its receiver has agreed with it. */
    return message->bytes <= peer->wire->eager_limit && message->context != MU_CONTEXT_DEVICE &&
           message->bytes + COST_OF_KEEPING <= peer->credit;
}

/* `queued` says whether the message must leave the outbox if it goes. */
static bool try_send(peer_state *peer, mu_message *message, bool queued) {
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
        mu_list_append(&peer->offered, &message->link);
    }
    return true;
}

void mu_match_send(mu_match *match, mu_message *message) {
    peer_state *peer = &match->peers[message->peer];
    if (!mu_list_empty(&peer->outbox) || !try_send(peer, message, false))
        stall(match, peer, &peer->outbox, message);
}

static void start_pushing(peer_state *peer, uint64_t ticket) {
    MU_LIST_EACH(node, &peer->offered) {
        mu_message *message = message_at(node);
        if (message->ticket != ticket)
            continue;
        mu_list_remove(node);
        if (message->bytes == 0)
            mu_match_finish(message);
        else
            peer->wire->push(peer->wire, message);
        return;
    }
}

/* ---- Receiving ---- */

static bool try_clear(peer_state *peer, mu_message *message, bool queued) {
    mu_frame frame = {.size = message->ticket, .type = MU_FRAME_CLEAR};
    if (!peer->wire || !peer->wire->put(peer->wire, message->peer, &frame, NULL))
        return false;
    if (queued)
        mu_list_remove(&message->link);
    if (message->bytes == 0)
        mu_match_finish(message);
    else
        peer->wire->pull(peer->wire, message);
    return true;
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

static bool agrees(mu_match *match, const mu_message *message, const mu_frame *frame) {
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
        sent->tag == expected->tag)
        return true;
    mu_fail_pair_mismatch(message->op, message->peer, sent, expected);
    return false;
}

static void pair_up(mu_match *match, mu_message *message, int rank, const mu_frame *frame,
                    const void *payload, uint64_t ticket) {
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
    if (!mu_list_empty(&peer->clearing) || !try_clear(peer, message, false))
        stall(match, peer, &peer->clearing, message);
}

static bool matches(const mu_message *message, const mu_frame *frame) {
    const mu_op *op = message->op;
    bool by_tag = frame->context == MU_CONTEXT_TRANSFER ||
                  (frame->context == MU_CONTEXT_DEVICE && op->ledger->device.matched);
    return message->context == frame->context &&
           (!by_tag || frame->signature.tag == op->signature.tag);
}

static mu_arrival *find_arrival(mu_match *match, const mu_message *message) {
    bool from_any = message->peer == MUSTER_ANY_RANK;
    mu_list *queue = from_any ? &match->arrivals.all : &match->peers[message->peer].arrived;
    MU_LIST_EACH(node, queue) {
        mu_arrival *arrival = from_any ? MU_CONTAINER(node, mu_arrival, from_all)
                                       : MU_CONTAINER(node, mu_arrival, from_peer);
        if (matches(message, &arrival->frame))
            return arrival;
    }
    return NULL;
}

void mu_match_recv(mu_match *match, mu_message *message) {
    mu_arrival *arrival = find_arrival(match, message);
    if (arrival) {
        pair_up(match, message, arrival->peer, &arrival->frame, arrival->payload, arrival->ticket);
        mu_arrivals_discard(&match->arrivals, arrival);
    } else if (message->peer == MUSTER_ANY_RANK) {
        mu_list_append(&match->from_any, &message->link);
    } else {
        mu_list_append(&match->peers[message->peer].posted, &message->link);
    }
}

static mu_message *first_match(mu_list *posted, const mu_frame *frame) {
    MU_LIST_EACH(node, posted) {
        if (matches(message_at(node), frame))
            return message_at(node);
    }
    return NULL;
}

/* Of a receive from this peer and one from any, the one that was posted first. */
static mu_message *find_receive(mu_match *match, peer_state *peer, const mu_frame *frame) {
    mu_message *named = first_match(&peer->posted, frame);
    mu_message *any = first_match(&match->from_any, frame);
    return !named || (any && any->op->record < named->op->record) ? any : named;
}

static bool deliver_message(mu_match *match, int rank, const mu_frame *frame, const void *payload) {
    peer_state *peer = &match->peers[rank];
    uint64_t ticket = frame->type == MU_FRAME_OFFER ? ++peer->offers_received : 0;
    mu_message *message = find_receive(match, peer, frame);
    if (message) {
        bool keep_going = message->op->has_handle || message->context == MU_CONTEXT_DEVICE;
        mu_list_remove(&message->link);
        pair_up(match, message, rank, frame, payload, ticket);
        return keep_going && !mu_ledger_failure(match->ledger);
    }
    mu_arrival *arrival = mu_arrivals_keep(&match->arrivals, &peer->arrived, frame, payload);
    if (!arrival) {
        mu_fail_host(match->ledger, MUSTER_ERR_SYSTEM, "out of memory for an early message");
        return false;
    }
    arrival->peer = rank;
    arrival->ticket = ticket;
    return true;
}

bool mu_match_deliver(mu_match *match, int peer, const mu_frame *frame, const void *payload) {
    if (frame->type == MU_FRAME_CLEAR)
        start_pushing(&match->peers[peer], frame->size);
    else if (frame->type == MU_FRAME_CREDIT)
        match->peers[peer].credit += frame->size;
    else
        return deliver_message(match, peer, frame, payload);
    return !mu_ledger_failure(match->ledger);
}

static bool retry(mu_match *match, peer_state *peer, mu_list *queue,
                  bool (*attempt)(peer_state *, mu_message *, bool)) {
    bool moved = false;
    while (!mu_ledger_failure(match->ledger) && !mu_list_empty(queue) &&
           attempt(peer, message_at(queue->next), true))
        moved = true;
    return moved;
}

bool mu_match_poll(mu_match *match) {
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
