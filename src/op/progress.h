/* Driving the backends. Whoever waits does it; background.h is for when nobody waits. */
#ifndef MU_OP_PROGRESS_H
#define MU_OP_PROGRESS_H

#include "op/op.h"

typedef struct mu_progress {
    _Atomic int drivers;        /* callers inside mu_progress_until */
    _Atomic int device_pending; /* pending operations on the device */
    _Atomic int unattended;     /* pending operations that no blocked caller drives */
    _Atomic bool caller_drove;  /* since the background thread last rested */
    _Atomic int64_t spin_ns;
    _Atomic int64_t no_yield_until_ns;
    _Atomic int shared_yields; /* in a row, that ran another thread */
} mu_progress;

/* Drives the group until `reached` holds, which is asked without the lock. False at the deadline.
 * Spins briefly, then sleeps until the ledger has news. The caller does not hold the lock. */
bool mu_progress_until(mu_ledger *ledger, bool (*reached)(const void *arg), const void *arg,
                       int64_t deadline);
/* MUSTER_OK, MUSTER_PENDING at the deadline, or the error, which becomes the thread's last. */
muster_status mu_progress_await(mu_op *op, mu_op_state state, int64_t deadline);
/* For a blocking call, whose caller still holds the lock that it posted under. The first polls
 * briefly, and says whether the call is done. If not, the second drops the lock and waits. */
bool mu_progress_try_call(mu_op *op);
muster_status mu_progress_finish_call(mu_op *op);

/* For the background thread. */
bool mu_progress_has_unattended_host_work(const mu_ledger *ledger);
/* Drives the group until `is_relieved(ledger)`, without counting as a driver. */
void mu_progress_stand_in(mu_ledger *ledger, bool (*is_relieved)(const void *ledger));
/* Polls both backends, and pauses before the next time. */
void mu_progress_check_device(mu_ledger *ledger);

#endif
