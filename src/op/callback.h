/* Completion callbacks. While a group has some to run, it has a thread to itself for them. So one
 * that blocks, or calls muster, delays only the later callbacks of its own group. */
#ifndef MU_OP_CALLBACK_H
#define MU_OP_CALLBACK_H

#include "base/pool.h"
#include "op/op.h"

/* Under the ledger's lock. */
typedef struct mu_callbacks {
    mu_list queue; /* operations that are over, in the order in which they ended */
    mu_job job;
    bool has_thread; /* the pool has promised one */
} mu_callbacks;

void mu_callback_init(mu_ledger *ledger);
/* Without the lock. Runs the callback here if the operation is over. */
muster_status mu_callback_set(mu_op *op, void (*done)(muster_status, void *), void *arg);
/* With the lock, as the operation ends. */
void mu_callback_queue(mu_op *op);
/* Once nothing is pending: waits for the queued callbacks, unless called from one. */
void mu_callback_stop(mu_ledger *ledger, int64_t deadline);

#endif
