/* Progress while no caller waits. A group gets a thread only for as long as it has operations
 * that nobody else drives, so a group whose poll is stuck stalls no other.
 *
 * One dispatcher for the process decides when. It looks at the groups that have lately posted such
 * operations at short intervals, so that posting need not wake a thread. */
#ifndef MU_OP_BACKGROUND_H
#define MU_OP_BACKGROUND_H

#include "base/pool.h"
#include "op/op.h"

typedef struct mu_background {
    _Atomic bool listed; /* with the dispatcher, under whose lock it changes */
    _Atomic bool stopping;
    bool has_threads; /* the pool has promised them; under the ledger's lock */
    mu_list link;
    mu_job job;
} mu_background;

/* With the ledger's lock, before posting work that its caller will not wait for. */
muster_status mu_background_prepare(mu_ledger *ledger);
/* With the ledger's lock, after posting such work. */
void mu_background_note_post(mu_ledger *ledger);
/* When a thread stops driving a group that still has such work. */
void mu_background_wake(void);
/* Once nothing is pending: takes the group's thread back, and lets blocked callers leave. */
void mu_background_stop(mu_ledger *ledger, int64_t deadline);

#endif
