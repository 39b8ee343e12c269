/* Waiting for the peers' processes: for their calls, which the host backend matches with ours, and
 * for what they put in their areas. */
#include "gpu/ipc/state.h"

#include "gpu/check.h"
#include "gpu/lane.h"

/* Their copies fit CUDA's queue of 1,024 launches. */
enum { MOST_IN_A_LAUNCH = 512 };

/* Both ends see their matches in the same order, and so keep their queues alike. */
static void move_behind_matched(mu_task *task) {
    mu_list *before = task->link.previous;
    while (before != &task->lane->queue && !mu_task_at(before)->use.ipc.matched)
        before = before->previous;
    mu_list_remove(&task->link);
    mu_list_append(before->next, &task->link);
}

void mu_ipc_on_match(void *gpu, mu_op *transfer) {
    if (((mu_gpu *)gpu)->stopping)
        return;
    mu_task *task = transfer->device.task;
    mu_lane *lane = task->lane;
    if (mu_op_get_state(transfer) == MU_POSTED) /* a buffered send has left the queue */
        move_behind_matched(task);
    task->use.ipc.matched = true;
    mu_team_of(lane)->matches++;
    if (task->use.handed_over && !mu_list_empty(&lane->queue))
        mu_lane_wake(lane);
    mu_ledger_wake(transfer->ledger);
}

static bool is_matched(const mu_task *task) {
    return task->lane->kind == MU_LANE_COLLECTIVE || task->use.ipc.matched;
}

bool mu_ipc_may_launch(const mu_task *task) {
    return is_matched(task) || mu_ipc_may_buffer(task);
}

static bool may_share_launch(const mu_task *task) {
    return task->use.ipc.matched && task->use.handed_over && !task->use.graph && task->op->parent &&
           task->op->bytes > mu_ipc_direct_bytes;
}

/* A launch costs the two streams as long as copying tens of megabytes. So a batch's large transfers
 * share one, as far as they have been matched. The two ends need not choose the same. */
void mu_ipc_choose_followers(mu_task *task) {
    const mu_lane *lane = task->lane;
    for (int count = 1;
         count < MOST_IN_A_LAUNCH && may_share_launch(task) && task->link.next != &lane->queue;
         count++) {
        mu_task *next = mu_task_at(task->link.next);
        if (!may_share_launch(next) || next->op->parent != task->op->parent)
            return;
        task->op->device.follower = next->op;
        task = next;
    }
}

/* The stream goes on once its data is in staging. The program must not: it may free that by closing
 * the group, or by exiting. */
bool mu_ipc_is_taken(const mu_task *task) {
    if (!task->use.ipc.taken_value)
        return true;
    const mu_team *team = mu_team_of(task->lane);
    MU_EACH_MEMBER(member, mu_team_others(team)) {
        if (!mu_signal_is_reached(team, member, task->use.ipc.taken_counter,
                                  task->use.ipc.taken_value))
            return false;
    }
    return true;
}

/* The receiver may take a buffered send only after sends that are still queued here. Those need
 * room in the lane, so the ones in between must be able to end first. */
bool mu_ipc_may_end(const mu_task *task) {
    bool is_buffered = task->use.ipc.taken_counter >= MU_SLOT_COUNTER(0);
    return is_matched(task) && (!is_buffered || mu_ipc_is_taken(task));
}

static bool is_checked(const void *task) {
    return mu_task_is_checked(task);
}

muster_status mu_ipc_await_check(mu_task *task, int64_t deadline) {
    return mu_gpu_await_host(task->lane->gpu, is_checked, task, deadline);
}

static bool needs_no_more_of_peers(const void *task) {
    return is_checked(task) || mu_ipc_may_buffer(task);
}

void mu_ipc_await_peers(mu_task *task, int64_t deadline) {
    (void)mu_gpu_await_host(task->lane->gpu, needs_no_more_of_peers, task, deadline);
    task->use.ipc.awaited_peers = is_checked(task);
}

/* Allocating the ring may wait for the device, so it is left to the lane's thread. */
bool mu_ipc_launches_at_once(const mu_task *task) {
    return task->use.ipc.awaited_peers ||
           (mu_ipc_may_buffer(task) && mu_team_of(task->lane)->staging[MU_FOR_SMALL_SENDS].data);
}

typedef struct last_look {
    const mu_lane *lane;
    uint64_t matches;
    bool wants_slot;
} last_look;

static bool has_news(const void *arg) {
    const last_look *seen = arg;
    const mu_team *team = mu_team_of(seen->lane);
    return team->matches != seen->matches || (seen->wants_slot && mu_team_has_free_slot(team));
}

/* The group's background thread would find the match too, but it looks only now and then. */
bool mu_ipc_await_match(mu_lane *lane, int64_t deadline) {
    if (lane->kind == MU_LANE_SELF || mu_list_empty(&lane->queue))
        return false;
    const mu_task *first = mu_task_at(lane->queue.next);
    if (!first->use.handed_over || mu_ipc_may_launch(first))
        return false;
    last_look seen = {lane, mu_team_of(lane)->matches, mu_ipc_is_small_send(first)};
    mu_ledger_unlock(lane->gpu->ledger);
    (void)mu_gpu_await_host(lane->gpu, has_news, &seen, deadline);
    mu_ledger_lock(lane->gpu->ledger);
    return true;
}
