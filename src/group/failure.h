/* What follows a group's failure. Aborting a kernel releases its stream, and all that is queued
 * behind it then runs on garbage. So a thread takes these steps, in order:
 *
 *  1. It calls the program's hook.
 *  2. With MUSTER_GUARD_STREAMS, it breaks the process's other groups whose work may be queued
 *     behind the failed work, as they would pass the garbage on to ranks that know of no failure.
 *  3. It waits until every rank that can be reached has done the same.
 *  4. It releases the kernels. */
#ifndef MU_GROUP_FAILURE_H
#define MU_GROUP_FAILURE_H

#include "base/thread.h"

#include <stdatomic.h>

typedef void mu_failure_hook(const muster_failure *failure, void *arg);

/* Under the ledger's lock, but for the atomic field. */
typedef struct mu_failure {
    mu_failure_hook *hook;
    void *hook_arg;
    bool has_thread;
    bool is_hook_taken; /* a hook that is set from now on is called by its setter */
    bool is_finished;   /* by close; a later failure is left to the calls that meet it */
    mu_thread thread;
    /* The place in the order of device calls at which the program first heard; 0: not yet. */
    _Atomic uint64_t told_at;
} mu_failure;

/* Plugs itself into ledger->group. */
void mu_failure_init(muster_group *group);
/* The program is being given the error, so what it posts from now on is its own affair. */
MU_COLD void mu_failure_note_told(mu_failure *failure);
/* In close, while the control links are still up: waits for the steps, if the group has failed. */
void mu_failure_finish(muster_group *group, int64_t deadline);

#endif
