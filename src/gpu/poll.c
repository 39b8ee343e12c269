/* Noticing that kernels have ended, and that the host backend has heard from the peers. */
#include "gpu/backend.h"

#include "gpu/ipc/ipc.h"

#include <sched.h>

enum { MOST_AT_ONCE = 1024 };
/* Peers that keep up answer within microseconds. Sleeping would cost each of them a system call. */
#define YIELDING_NS (300 * MU_US)
/* No bell tells of a peer that is only under suspicion. */
#define LONGEST_SLEEP_NS (50 * MU_MS)

/* An aborted kernel ends like any other, here or on a peer whose garbage it then passes on. So the
 * doubt is looked at after the event, and under the lock that failing takes. */
static bool land(mu_task *task) {
    mu_gpu *gpu = task->lane->gpu;
    if (gpu->stopping || mu_ledger_in_doubt(gpu->ledger))
        return false;
    mu_list_remove(&task->link);
    task->lane->flying_count--;
    if (!mu_list_empty(&task->lane->queue))
        mu_lane_wake(task->lane);
    mu_task_finish(task);
    mu_task_drop(task);
    return true;
}

static void check_on(mu_task *task) {
    int64_t now = mu_now();
    if (!task->use.since_ns)
        task->use.since_ns = now;
    else if (now - task->use.since_ns >= MU_WATCH_NS)
        mu_lane_check(task->lane, now);
}

/* With the lock, which it drops meanwhile. */
static bool poll_oldest(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    mu_task *task = MU_CONTAINER(lane->flying.next, mu_task, link);
    task->references++;
    mu_ledger_unlock(gpu->ledger);
    int result = gpu->cuda.cuEventQuery(task->done);
    if (result == MU_CUDA_SUCCESS && !mu_ipc_is_taken(task))
        result = MU_CUDA_NOT_READY;
    if (result != MU_CUDA_SUCCESS && result != MU_CUDA_NOT_READY)
        mu_lane_break(lane, mu_cuda_check(&gpu->cuda, "cuEventQuery", result));
    mu_ledger_lock(gpu->ledger);
    bool landed = result == MU_CUDA_SUCCESS && land(task);
    if (result == MU_CUDA_NOT_READY)
        check_on(task);
    mu_task_drop(task);
    return landed;
}

static bool poll_lanes(mu_gpu *gpu) {
    bool moved = false;
    mu_ledger_lock(gpu->ledger);
    MU_LIST_EACH(node, &gpu->lanes) {
        mu_lane *lane = MU_CONTAINER(node, mu_lane, link);
        for (int i = 0; i < MOST_AT_ONCE && lane->state == MU_LANE_READY &&
                        !mu_list_empty(&lane->flying) && poll_oldest(lane);
             i++)
            moved = true;
    }
    if (moved)
        mu_ledger_wake(gpu->ledger);
    mu_ledger_unlock(gpu->ledger);
    return moved;
}

bool mu_gpu_poll(void *self) {
    mu_gpu *gpu = self;
    if (!gpu->has_context || gpu->stopping || gpu->polling || atomic_exchange(&gpu->polling, true))
        return false;
    bool pushed = false;
    bool moved = false;
    muster_status status = mu_cuda_enter(&gpu->cuda, &pushed);
    if (status == MUSTER_OK) {
        int mode = mu_cuda_relax(&gpu->cuda);
        moved = poll_lanes(gpu);
        mu_cuda_restore_mode(&gpu->cuda, mode);
    } else {
        mu_ledger_fail_here(gpu->ledger, status);
    }
    mu_cuda_leave(&gpu->cuda, pushed);
    gpu->polling = false;
    return moved;
}

static void drive_host(mu_ledger *ledger) {
    mu_ledger_lock(ledger);
    mu_ledger_drain(ledger);
    mu_ledger_unlock(ledger);
}

muster_status mu_gpu_await_host(mu_gpu *gpu, bool (*reached)(const void *arg), const void *arg,
                                int64_t deadline) {
    mu_ledger *ledger = gpu->ledger;
    for (int64_t started = 0; !reached(arg);) {
        int64_t now = mu_now();
        started = started ? started : now;
        if (gpu->stopping)
            return mu_error(MUSTER_ERR_ABORTED, "group %s has stopped", ledger->label);
        if (now >= deadline)
            return MUSTER_PENDING;
        bool sleeps = now - started >= YIELDING_NS;
        mu_bell *bell = ledger->bell;
        uint32_t ticket = sleeps ? mu_bell_arm(bell) : 0;
        drive_host(ledger);
        if (reached(arg) || gpu->stopping || bell != ledger->bell)
            continue;
        if (sleeps)
            mu_bell_sleep(bell, ticket, MU_MIN(deadline, now + LONGEST_SLEEP_NS));
        else
            sched_yield();
    }
    return MUSTER_OK;
}
