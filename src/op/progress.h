/* Who drives the backends: a caller that waits, or else a background thread. */
#ifndef MU_OP_PROGRESS_H
#define MU_OP_PROGRESS_H

#include "op/ledger.h"

/* Drives the group until `reached` holds, which is asked without the lock. False at the deadline.
 * Spins briefly, then sleeps until the ledger's bell rings. The caller does not hold the lock. */
bool mu_progress_until(mu_ledger *ledger, bool (*reached)(const void *arg), const void *arg,
                       int64_t deadline);
/* MUSTER_OK, MUSTER_PENDING at the deadline, or the error, which becomes the thread's last. */
muster_status mu_progress_await(mu_op *op, mu_op_state state, int64_t deadline);
/* For a blocking call, whose caller still holds the lock that it posted under; drops it. */
muster_status mu_progress_finish_call(mu_op *op);

/* With the lock, before posting work that its caller will not wait for. */
muster_status mu_progress_start(mu_ledger *ledger);
/* With the lock, after posting such work. */
void mu_progress_nudge(mu_ledger *ledger);
/* Once nothing is pending: ends the background thread, and lets blocked callers leave. */
void mu_progress_stop(mu_ledger *ledger, int64_t deadline);

#endif
