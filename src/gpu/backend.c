#include "gpu/backend.h"

#include <sched.h>

/* Peers that keep up answer within microseconds. Sleeping would cost each of them a system call. */
#define YIELDING_NS (300 * MU_US)
/* Nothing wakes a sleeper for a peer that is only under suspicion. */
#define LONGEST_SLEEP_NS (50 * MU_MS)

static muster_status load_device(mu_gpu *gpu) {
    if (gpu->has_device)
        return MUSTER_OK;
    MU_TRY(mu_cuda_load(&gpu->cuda));
    MU_TRY(mu_cuda_choose(&gpu->cuda, gpu->config.ordinal, gpu->config.local_rank));
    gpu->has_device = true;
    return MUSTER_OK;
}

static muster_status load_context(mu_gpu *gpu) {
    if (gpu->has_context)
        return MUSTER_OK;
    MU_TRY(load_device(gpu));
    MU_TRY(MU_CUDA(&gpu->cuda, cuDevicePrimaryCtxRetain, &gpu->cuda.context, gpu->cuda.device));
    gpu->has_context = true;
    return MUSTER_OK;
}

muster_status mu_gpu_load_context(mu_gpu *gpu) {
    mu_lock_take(&gpu->loading);
    muster_status status = load_context(gpu);
    mu_lock_drop(&gpu->loading);
    return status;
}

int mu_gpu_ordinal(mu_gpu *gpu) {
    mu_lock_take(&gpu->loading);
    muster_status status = load_device(gpu);
    mu_lock_drop(&gpu->loading);
    return status == MUSTER_OK ? gpu->cuda.ordinal : -1;
}

muster_status mu_gpu_enter_relaxed(mu_gpu *gpu, bool *pushed) {
    MU_TRY(mu_gpu_need_context(gpu));
    MU_TRY(mu_cuda_enter(&gpu->cuda, pushed));
    mu_cuda_relax(&gpu->cuda);
    return MUSTER_OK;
}

muster_status mu_gpu_refuse_stopped(const mu_gpu *gpu) {
    if (mu_ledger_failure(gpu->ledger) != MUSTER_OK)
        return mu_ledger_report(gpu->ledger, NULL);
    return mu_error(MUSTER_ERR_INVALID, "another thread has closed group %s", gpu->ledger->label);
}

bool mu_gpu_is_suspended(const mu_gpu *gpu) {
    return gpu->suspension.phase != MU_ACTIVE;
}

muster_status mu_gpu_refuse_suspended(const mu_gpu *gpu) {
    if (MU_LIKELY(!mu_gpu_is_suspended(gpu)))
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_INVALID,
                    "group %s is suspended on rank %d, and takes no device memory until it has "
                    "resumed",
                    gpu->ledger->label, mu_ledger_own_job_rank(gpu->ledger));
}

static bool has_no_transition(const void *arg) {
    const mu_gpu *gpu = arg;
    int phase = gpu->suspension.phase;
    return phase == MU_ACTIVE || phase == MU_SUSPENDED || gpu->stopping;
}

void mu_gpu_await_transition(mu_gpu *gpu) {
    mu_progress_until(gpu->ledger, has_no_transition, gpu, MU_NEVER);
}

muster_status mu_gpu_check_phase(const mu_gpu *gpu, const mu_op *op) {
    if (mu_op_on_device(op))
        return mu_gpu_refuse_suspended(gpu);
    if (!mu_kind_is_transition(op->signature.kind) || has_no_transition(gpu))
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_INVALID, "group %s cannot %s until its pending %s is done",
                    gpu->ledger->label, mu_kinds[op->signature.kind].name,
                    gpu->suspension.phase == MU_SUSPENDING ? "suspend" : "resume");
}

muster_status mu_gpu_fail_op(mu_gpu *gpu, const mu_op *op, muster_status status) {
    if (mu_ledger_failure(gpu->ledger) == MUSTER_OK)
        mu_ledger_fail_here(gpu->ledger, status);
    return mu_ledger_report(gpu->ledger, op);
}

static bool is_transport_final(const void *arg) {
    const mu_gpu *gpu = arg;
    return gpu->transport != gpu->provisional || gpu->ledger->set_up || gpu->stopping;
}

const mu_transport *mu_gpu_await_transport(mu_gpu *gpu) {
    if (!is_transport_final(gpu))
        mu_progress_until(gpu->ledger, is_transport_final, gpu, MU_NEVER);
    return gpu->transport;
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
        mu_event_count *wakeups = ledger->wakeups;
        uint32_t ticket = sleeps ? mu_event_count_prepare(wakeups) : 0;
        drive_host(ledger);
        if (reached(arg) || gpu->stopping || wakeups != ledger->wakeups)
            continue;
        if (sleeps)
            mu_event_count_wait(wakeups, ticket, MU_MIN(deadline, now + LONGEST_SLEEP_NS));
        else
            sched_yield();
    }
    return MUSTER_OK;
}

bool mu_gpu_is_released(const mu_gpu *gpu) {
    return gpu->released;
}

void mu_gpu_await_release(mu_gpu *gpu) {
    while (!gpu->released)
        mu_futex_wait(&gpu->released, false, MU_NEVER);
}
