/* Whether a group has failed and why, and the ways to fail it. */
#ifndef MU_OP_VERDICT_H
#define MU_OP_VERDICT_H

#include "op/op.h"

#define MU_SUBJECT_CAPACITY 96
#define MU_VERDICT_CAPACITY 1400

/* Why a group broke. Every rank gets a copy. */
typedef struct mu_verdict {
    int32_t status;
    char subject[MU_SUBJECT_CAPACITY]; /* the call that went wrong; may be empty */
    char text[MU_VERDICT_CAPACITY];
} mu_verdict;

/* Written under the ledger's lock. */
typedef struct mu_failure_state {
    _Atomic muster_status status; /* once set, `verdict` and `unfinished` need no lock */
    _Atomic uint32_t own_flag;
    /* Set by any rank of this machine. It is `own_flag` until there is shared memory. */
    _Atomic(_Atomic uint32_t *) machine_flag;
    /* Set without the lock: the control plane has a verdict, which a waiter may fetch. */
    _Atomic bool is_announced;
    int64_t suspected_ns; /* 0: no suspicion */
    mu_verdict suspicion;
    mu_verdict verdict;
    char unfinished[MU_SUBJECT_CAPACITY + 32]; /* what was pending here when the group broke */
} mu_failure_state;

/* ---- With or without the ledger's lock ---- */

/* Makes the verdict this thread's last error, and returns its status. `op` may be NULL. */
muster_status mu_ledger_report(const mu_ledger *ledger, const mu_op *op);
/* The same for the whole group, with what was pending here when it broke. */
muster_status mu_ledger_report_unfinished(const mu_ledger *ledger);

/* ---- Without it ---- */

/* Breaks the group on every rank, unless it is broken already. Returns mu_ledger_report. */
muster_status mu_ledger_fail(mu_ledger *ledger, muster_status status, const char *format, ...)
    MU_PRINTF(3, 4);
/* The same for this thread's last error, blamed on this rank. */
muster_status mu_ledger_fail_here(mu_ledger *ledger, muster_status status);
/* For a symptom, such as NCCL's report of a closed connection: nothing finishes on this rank's
 * devices any more, and the group fails shortly, with the cause if that has surfaced by then. */
void mu_ledger_suspect(mu_ledger *ledger, muster_status status, const char *format, ...)
    MU_PRINTF(3, 4);
/* Before the program hears that the group has failed, in any way: waits until its buffers are its
 * own again. Failed operations end at once, but a transport may take a moment to stop. */
void mu_ledger_await_buffers(mu_ledger *ledger);

#endif
