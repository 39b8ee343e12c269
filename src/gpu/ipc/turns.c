/* Waiting for the peers' processes: for their calls, which the host backend matches with ours, and
 * for what they put in their seats. */
#include "gpu/ipc/state.h"

void mu_party_ring(const mu_party *party) {
    const mu_segment *segment = party->ipc->gpu->segment;
    MU_EACH_MEMBER(member, mu_party_others(party))
        mu_bell_ring(&mu_segment_head(segment, party->ranks[member])->bell);
}

static mu_task *task_at(const mu_list *node) {
    return MU_CONTAINER(node, mu_task, link);
}

void mu_ipc_adopt_tasks(mu_gpu *gpu) {
    MU_LIST_EACH(lane_node, &gpu->lanes) {
        MU_LIST_EACH(node, &MU_CONTAINER(lane_node, mu_lane, link)->queue) {
            mu_order_settle(&task_at(node)->use.turn);
            task_at(node)->op->device.follower = NULL;
        }
    }
}

muster_status mu_ipc_ready_follower(mu_task *task) {
    mu_gpu *gpu = task->lane->gpu;
    if (gpu->ledger->set_up && !gpu->ipc)
        return MUSTER_OK;
    MU_TRY(mu_task_mark_ready(task));
    mu_ledger_lock(gpu->ledger);
    task->use.handed_over = true;
    mu_lane_wake(task->lane);
    mu_ledger_unlock(gpu->ledger);
    return MUSTER_OK;
}

/* Both ends see their matches in the same order, and so keep their queues alike. */
void mu_ipc_on_match(void *gpu, mu_op *transfer) {
    if (((mu_gpu *)gpu)->stopping)
        return;
    mu_task *task = transfer->device.task;
    mu_lane *lane = task->lane;
    mu_list *before = task->link.previous;
    while (before != &lane->queue && !task_at(before)->use.matched)
        before = before->previous;
    mu_list_remove(&task->link);
    mu_list_append(before->next, &task->link);
    task->use.matched = true;
    lane->matches++;
    if (task->use.handed_over)
        mu_lane_wake(lane);
    mu_ledger_wake(transfer->ledger);
}

bool mu_ipc_has_turn(const mu_task *task) {
    return !task->lane->gpu->ipc || task->lane->kind == MU_LANE_COLLECTIVE || task->use.matched;
}

static bool is_checked(const void *task) {
    return mu_task_is_checked(task);
}

muster_status mu_ipc_await_check(mu_task *task, int64_t deadline) {
    return mu_gpu_await_host(task->lane->gpu, is_checked, task, deadline);
}

typedef struct lookout {
    const mu_lane *lane;
    uint64_t matches;
} lookout;

static bool has_new_match(const void *arg) {
    const lookout *seen = arg;
    return seen->lane->matches != seen->matches;
}

/* The group's background thread would find the match too, but it looks only now and then. */
bool mu_ipc_await_turn(mu_lane *lane, int64_t deadline) {
    if (!lane->gpu->ipc || lane->kind == MU_LANE_SELF || mu_list_empty(&lane->queue))
        return false;
    const mu_task *first = task_at(lane->queue.next);
    if (!first->use.handed_over || mu_ipc_has_turn(first))
        return false;
    lookout seen = {lane, lane->matches};
    mu_ledger_unlock(lane->gpu->ledger);
    (void)mu_gpu_await_host(lane->gpu, has_new_match, &seen, deadline);
    mu_ledger_lock(lane->gpu->ledger);
    return true;
}
