/* Background work for groups on a shared GPU.
 *
 * One sweeper for the process looks for freed memory, and never waits for a stream. What can wait
 * is left to the group's cleanup job: unmapping, and keeping streams going after a failure. */
#include "gpu/ipc/state.h"

/* A peer's mapping can keep freed memory from the GPU for twice this long. */
#define SWEEP_NS (100 * MU_MS)
#define SHORTEST_FORCING_NS (50 * MU_US)
#define LONGEST_FORCING_NS (5 * MU_MS)

static void sweep_while_shared(void *unused);

static struct {
    mu_lock lock;
    mu_list groups;
    mu_job job;
    mu_event_count wakeups;
} sweeper = {.lock.level = MU_LOCK_OUTER,
             .groups = {&sweeper.groups, &sweeper.groups},
             .job = {.kind = MU_THREAD_IPC, .run = sweep_while_shared}};

static bool has_failed(const mu_ipc *ipc) {
    return mu_ledger_failure(ipc->gpu->ledger) != MUSTER_OK;
}

static bool enter(const mu_ipc *ipc, bool *pushed) {
    muster_status status = mu_cuda_enter(ipc->cuda, pushed);
    if (status == MUSTER_OK)
        mu_cuda_relax(ipc->cuda);
    else
        mu_ledger_fail_here(ipc->gpu->ledger, status);
    return status == MUSTER_OK;
}

/* ---- The sweeper ---- */

/* Returns whether the group still shares memory. */
static bool sweep(mu_ipc *ipc) {
    bool pushed = false;
    if (has_failed(ipc) || !enter(ipc, &pushed))
        return false;
    bool has_exports = mu_exports_withdraw_freed(ipc->exporter);
    mu_cuda_leave(ipc->cuda, pushed);
    mu_mappings mappings = mu_imports_check(ipc->importer);
    if (mappings == MU_SOME_WITHDRAWN)
        (void)mu_job_schedule(&ipc->cleanup);
    return has_exports || mappings != MU_NO_MAPPINGS;
}

static void sweep_while_shared(void *unused) {
    (void)unused;
    for (;;) {
        uint32_t ticket = mu_event_count_prepare(&sweeper.wakeups);
        bool any_shared = false;
        mu_lock_take(&sweeper.lock);
        MU_LIST_EACH(node, &sweeper.groups)
            any_shared |= sweep(MU_CONTAINER(node, mu_ipc, in_sweeper));
        mu_lock_drop(&sweeper.lock);
        if (!any_shared)
            return;
        mu_event_count_wait(&sweeper.wakeups, ticket, mu_now() + SWEEP_NS);
    }
}

void mu_sweeper_wake(void) {
    mu_event_count_notify(&sweeper.wakeups);
    (void)mu_job_schedule(&sweeper.job);
}

/* ---- A group's cleanup job ---- */

static void force_until_the_end(mu_ipc *ipc) {
    for (int64_t nap = SHORTEST_FORCING_NS; !ipc->ending; mu_sleep_until(mu_now() + nap))
        nap = mu_signals_force(ipc) ? SHORTEST_FORCING_NS : MU_MIN(2 * nap, LONGEST_FORCING_NS);
}

static void clean_up(void *arg) {
    mu_ipc *ipc = arg;
    bool pushed = false;
    if (!ipc->ending && !has_failed(ipc) && enter(ipc, &pushed)) {
        mu_imports_unmap_withdrawn(ipc->importer);
        mu_team_notify(ipc->teams);
        mu_cuda_leave(ipc->cuda, pushed);
    }
    if (has_failed(ipc) && mu_gpu_is_released(ipc->gpu))
        force_until_the_end(ipc);
}

void mu_cleanup_on_request(void *gpu, int peer, const void *data, size_t length) {
    (void)peer;
    (void)data;
    (void)length;
    (void)mu_job_schedule(&((mu_gpu *)gpu)->ipc->cleanup);
}

/* The cleanup job may be inside CUDA, waiting for the very streams that this releases. */
void mu_ipc_release(mu_gpu *gpu) {
    mu_ipc *ipc = gpu->ipc;
    mu_signals_force(ipc);
    (void)mu_job_schedule(&ipc->cleanup);
}

muster_status mu_cleanup_start(mu_ipc *ipc) {
    MU_TRY(mu_pool_prepare(MU_THREAD_IPC));
    ipc->cleanup = mu_ledger_job(ipc->gpu->ledger, MU_THREAD_IPC, clean_up, ipc);
    mu_lock_take(&sweeper.lock);
    mu_list_append(&sweeper.groups, &ipc->in_sweeper);
    mu_lock_drop(&sweeper.lock);
    return MUSTER_OK;
}

void mu_cleanup_stop(mu_ipc *ipc) {
    ipc->ending = true;
    mu_lock_take(&sweeper.lock);
    mu_list_remove(&ipc->in_sweeper);
    mu_lock_drop(&sweeper.lock);
    mu_event_count_notify(&sweeper.wakeups);
    mu_job_wait(&ipc->cleanup, MU_NEVER);
}
