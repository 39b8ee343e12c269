/* Completion callbacks. They get a thread of their own, so that one that blocks, or calls muster,
 * can stop neither heartbeats nor progress. */
#ifndef MU_OP_CALLBACK_H
#define MU_OP_CALLBACK_H

#include "op/ledger.h"

/* Without the lock. Runs the callback here if the operation is over. */
muster_status mu_callback_set(mu_op *op, void (*done)(muster_status, void *), void *arg);
/* With the lock, as the operation ends. */
void mu_callback_queue(mu_op *op);
/* Once nothing is pending: waits for the queued callbacks, unless called from one. */
void mu_callback_stop(mu_ledger *ledger, int64_t deadline);

#endif
