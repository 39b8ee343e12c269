/* torchrun's store keeps the keys of attempts that were killed, and its restart count differs
 * between machines, so that cannot tell the attempts apart. Instead each new rank 0 starts a
 * session and gives its number to all who call. Only a live rank 0 can answer a new call. */
#ifndef MU_STORE_ROLL_CALL_H
#define MU_STORE_ROLL_CALL_H

#include "store/meeting.h"

/* Both cost nothing after a series' first success, and give MUSTER_PENDING at the deadline. */

/* Sets the rendezvous's session. */
muster_status mu_roll_call_enter(mu_rendezvous *rendezvous);
/* For rank 0: answers calls until every rank has heard. */
muster_status mu_roll_call_answer(mu_rendezvous *rendezvous);

#endif
