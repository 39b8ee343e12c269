/* The call check: no result reaches a program unless the ranks' calls match.
 *
 * The host backend compares the calls, and an operation is done only once it has. But kernels can
 * finish sooner. So on one machine a call that differs is not launched (check.c), and across
 * machines a guarded stream waits for the comparison (hold.c). Neither knows the transport. */
#ifndef MU_GPU_CHECK_H
#define MU_GPU_CHECK_H

#include "gpu/backend.h"

/* Whether the ranks' calls are known to match. The host checks the entries of a list in order. */
static inline bool mu_task_is_checked(const mu_task *task) {
    const mu_op *last = NULL;
    MU_EACH_ENTRY(entry, task->op)
        last = entry;
    return last->host.finished;
}

muster_status mu_check_create(mu_gpu *gpu);
/* On the forming thread, for a transport that launches before the calls are compared. */
muster_status mu_check_form(mu_gpu *gpu);
void mu_check_free(mu_gpu *gpu);
/* With the lock, as such a transport's task is queued: completes what the host will compare. */
void mu_check_sign(mu_task *task);
/* The ledger's hook. */
bool mu_check_may_compare(void *gpu, const mu_op *collective);
/* With the lock, for the next task of its lane: whether it may be launched, with its followers. */
bool mu_check_allows(mu_task *task);

#endif
