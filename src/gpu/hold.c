/* Across machines, keeps a stream from going on before an operation's check has passed.
 *
 * NCCL's kernels can finish, with garbage, though the ranks' calls differ, and check.c sees only
 * the ranks of this machine. So with MUSTER_GUARD_STREAMS the stream also waits for a word, which
 * is written once the host backend has compared the calls, or else at the release.
 *
 * A thread of its own writes the words. Any thread that calls CUDA can be held up by a copy to
 * pageable memory, and that copy may be waiting for a word. */
#include "gpu/hold.h"

#include "gpu/check.h"
#include "gpu/lane.h"
#include "gpu/words.h"
#include "host/shm/segment.h"

/* The thread naps between looks. Polling would keep the ledger's lock from the next post, and a
 * sleep would cost each post a system call. It sleeps only once a peer is late. */
#define NAP_NS (25 * MU_US)
#define LATE_NS (2 * MU_MS)
#define LINGER_NS (200 * MU_MS)

static mu_task *unchecked_at(const mu_list *node) {
    return MU_CONTAINER(node, mu_task, in_unchecked);
}

/* Returns whether there were any. */
static bool open_those(mu_gpu *gpu, bool all) {
    bool opened = false;
    MU_LIST_EACH(node, &gpu->holds.unchecked) {
        mu_task *task = unchecked_at(node);
        if (!all && !mu_task_is_checked(task))
            continue;
        *task->hold_word = task->use.hold_value;
        mu_list_remove(node);
        mu_task_drop(task);
        opened = true;
    }
    return opened;
}

static bool open_checked(const void *arg) {
    mu_gpu *gpu = (mu_gpu *)arg;
    mu_ledger_lock(gpu->ledger);
    bool opened = !gpu->stopping && open_those(gpu, false);
    mu_ledger_unlock(gpu->ledger);
    return opened;
}

/* Returns with the lock: once the group stops, or has long had nothing to wait for. */
static void serve(mu_gpu *gpu) {
    int64_t idle_ns = mu_now();
    for (int64_t opened_ns = idle_ns;; mu_sleep_until(mu_now() + NAP_NS)) {
        mu_ledger_lock(gpu->ledger);
        int64_t now = mu_now();
        idle_ns = mu_list_empty(&gpu->holds.unchecked) ? now : idle_ns;
        if (gpu->stopping || (idle_ns == now && now - opened_ns > LINGER_NS))
            return;
        if (idle_ns != now)
            mu_ledger_drain(gpu->ledger);
        opened_ns = !gpu->stopping && open_those(gpu, false) ? now : opened_ns;
        mu_ledger_unlock(gpu->ledger);
        if (now - MU_MAX(idle_ns, opened_ns) > LATE_NS) {
            (void)mu_gpu_await_host(gpu, open_checked, gpu, MU_NEVER);
            opened_ns = mu_now();
        }
    }
}

static void *run(void *arg) {
    mu_gpu *gpu = arg;
    serve(gpu);
    gpu->holds.has_thread = false;
    mu_ledger_unlock(gpu->ledger);
    mu_ledger_release(gpu->ledger);
    return NULL;
}

static muster_status start_thread(mu_gpu *gpu) {
    mu_thread thread;
    if (gpu->holds.has_thread)
        return MUSTER_OK;
    MU_TRY(mu_thread_start(&thread, "muster-check", run, gpu));
    mu_thread_detach(&thread);
    mu_ledger_retain(gpu->ledger);
    gpu->holds.has_thread = true;
    return MUSTER_OK;
}

static bool receives_from_afar(const mu_task *task) {
    const mu_op *op = task->op;
    if (!mu_task_is_transfer(task))
        return true;
    return op->signature.kind == MU_RECV &&
           mu_segment_index_of(task->lane->gpu->segment, op->peer) < 0;
}

/* A task's word only rises, since a stream may come to an old wait after the task is reused. */
muster_status mu_hold_begin(mu_task *task) {
    mu_gpu *gpu = task->lane->gpu;
    if (!receives_from_afar(task) || mu_task_is_checked(task))
        return MUSTER_OK;
    MU_TRY(mu_lane_take_word(task->lane, &task->hold_word));
    mu_ledger_lock(gpu->ledger);
    muster_status status = gpu->stopping ? mu_gpu_refuse_stopped(gpu) : start_thread(gpu);
    if (status == MUSTER_OK) {
        task->use.held = true;
        task->use.hold_value = *task->hold_word + 1;
        task->references++;
        mu_list_append(&gpu->holds.unchecked, &task->in_unchecked);
    }
    mu_ledger_unlock(gpu->ledger);
    return status;
}

muster_status mu_hold_stream(const mu_task *task, mu_stream *stream) {
    if (mu_task_is_checked(task))
        return MUSTER_OK;
    return MU_CUDA(&task->lane->gpu->cuda, cuStreamWaitValue32_v2, stream, (void *)task->hold_word,
                   task->use.hold_value, MU_CUDA_WAIT_AT_LEAST);
}

void mu_holds_open_all(mu_gpu *gpu) {
    mu_ledger_lock(gpu->ledger);
    open_those(gpu, true);
    mu_ledger_unlock(gpu->ledger);
}
