/* A child's communicator, split from its parent's in the order of the parent's collectives. */
#include "gpu/nccl/state.h"

#include "gpu/lane.h"
#include "gpu/worker.h"

static muster_status queue_split(mu_gpu *parent, mu_gpu *child, int color, int key) {
    mu_lane *lane = NULL;
    mu_task *task = NULL;
    /* Made now, the child's lane frees the communicator even if the child never forms. */
    if (child)
        MU_TRY(mu_lane_get(child, MU_LANE_COLLECTIVE, 0, &lane));
    MU_TRY(mu_lane_get(parent, MU_LANE_COLLECTIVE, 0, &lane));
    MU_TRY(mu_task_take(lane, NULL, &task));
    task->use.nccl.child = child;
    task->use.nccl.color = child ? color : MU_NCCL_NO_COLOR;
    task->use.nccl.key = key;
    task->use.order.number = mu_order_next();
    if (child)
        mu_ledger_retain(child->ledger);
    mu_ledger_lock(parent->ledger);
    bool queued = !parent->stopping;
    if (queued) {
        if (child)
            child->nccl->split = MU_SPLIT_PENDING;
        parent->splits_pending++;
        mu_list_append(&lane->queue, &task->link);
        mu_task_hand_over(task);
    } else {
        mu_task_drop(task);
    }
    mu_ledger_unlock(parent->ledger);
    if (child && !queued)
        mu_ledger_release(child->ledger);
    return MUSTER_OK;
}

muster_status mu_split_queue(mu_gpu *parent, mu_gpu *child, int color, int key) {
    /* An abort of the parent would end such a child's kernels unseen, so it starts afresh. */
    if (parent->nccl->children_share_aborts)
        return MUSTER_OK;
    muster_status status =
        queue_split(parent, child && child->ledger->size > 1 ? child : NULL, color, key);
    /* The other ranks would wait in NCCL for this one. */
    return status == MUSTER_OK ? status : mu_ledger_fail_here(parent->ledger, status);
}

static bool give_to_child(mu_gpu *child, mu_nccl_comm *comm) {
    /* Whoever frees the communicator needs NCCL's functions. */
    bool able = comm && mu_gpu_need_nccl(child) == MUSTER_OK;
    mu_ledger_lock(child->ledger);
    bool taken = able && !child->stopping;
    child->nccl->inherited = taken ? comm : NULL;
    child->nccl->split = MU_SPLIT_OVER;
    mu_ledger_wake(child->ledger);
    mu_ledger_unlock(child->ledger);
    mu_ledger_release(child->ledger);
    return taken;
}

/* Ends a split's wait, with the child's communicator or with NULL. */
static void deliver(mu_task *task, mu_nccl_comm *comm) {
    mu_gpu *parent = task->lane->gpu;
    if (task->use.nccl.child && !give_to_child(task->use.nccl.child, comm) && comm)
        mu_nccl_of(parent)->ncclCommAbort(comm);
    parent->splits_pending--;
}

/* NCCL warns that splitting a communicator may deadlock while it has operations outstanding. Every
 * rank has called the collectives among them, so they will end. A transfer may be waiting for a
 * call that comes after the split. A blocking child's operations do not count. */
bool mu_split_may_launch(const mu_task *task) {
    const mu_lane *lane = task->lane;
    if (task->op || lane->connection->comm.blocking)
        return true;
    MU_LIST_EACH(node, &lane->in_flight) {
        if (!mu_task_is_transfer(mu_task_at(node)))
            return false;
    }
    return true;
}

muster_status mu_split_run(mu_task *task) {
    mu_lane *lane = task->lane;
    mu_nccl_comm *comm = NULL;
    muster_status status =
        mu_comm_split(&lane->connection->comm, task->use.nccl.color, task->use.nccl.key,
                      mu_now() + lane->gpu->ledger->timeout_ns, &comm);
    deliver(task, comm);
    return status;
}

void mu_split_cancel(mu_task *task) {
    deliver(task, NULL);
}

mu_nccl_comm *mu_split_take(mu_gpu *child) {
    mu_ledger_lock(child->ledger);
    mu_nccl_comm *inherited = child->nccl->inherited;
    child->nccl->inherited = NULL;
    mu_ledger_unlock(child->ledger);
    return inherited;
}
