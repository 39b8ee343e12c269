/* Pairs sends with receives, over any wire, in constant time for each message. Every function is
 * called with the ledger's lock.
 *
 * A small message travels at once, and the receiver keeps it until it is asked for. Credit bounds
 * how much: a sender that has spent it, like the sender of a large message, only offers, and its
 * data stays in its own buffer until the receive is posted. */
#ifndef MU_HOST_MATCH_H
#define MU_HOST_MATCH_H

#include "health/health.h"
#include "host/wire.h"

typedef struct mu_match mu_match;

mu_match *mu_match_create(mu_ledger *ledger, mu_health *health);
void mu_match_destroy(mu_match *match);
/* Sends wait until their peer has a wire. */
void mu_match_set_wire(mu_match *match, int peer, mu_wire *wire);
mu_wire *mu_match_wire(const mu_match *match, int peer);
/* Once the group has formed, and before any frame is delivered. */
void mu_match_start(mu_match *match);

/* The message has its op, data, bytes, peer and context. When it is over, `finished` is set and,
 * unless it is a step of a collective, its part of the operation is finished. */
void mu_match_send(mu_match *match, mu_message *message);
void mu_match_recv(mu_match *match, mu_message *message);
/* It is over when a message has come that no receive has taken. One whose operation was never
 * posted may be given up, by removing its link while the group is intact. */
void mu_match_peek(mu_match *match, mu_message *message);
/* Retries what found no room on a wire. */
bool mu_match_poll(mu_match *match);

/* For wires. Delivering returns false when the wire should stop for now: a blocked caller can
 * return, and may post the receive for the next frame, or the group has failed. */
bool mu_match_deliver(mu_match *match, int peer, const mu_frame *frame, const void *payload);
void mu_match_finish(mu_message *message);
void mu_match_return(mu_match *match, mu_message *message);
/* If so, the messages that a wire holds may be gone. */
bool mu_match_has_failed(const mu_match *match);

#endif
