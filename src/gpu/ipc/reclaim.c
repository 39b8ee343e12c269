/* Getting memory back from the peers' mappings: what the program has freed, and in a suspend the
 * group's own. */
#include "gpu/ipc/state.h"

typedef struct request {
    const mu_ipc *ipc;
    uint64_t withdrawals;
} request;

/* A rank that has closed the group answers no more, and its close unmaps everything. */
static bool has_yet_to_unmap(int rank, const void *arg) {
    const request *asked = arg;
    const mu_gpu *gpu = asked->ipc->gpu;
    int self = gpu->ledger->rank;
    return rank != self && asked->ipc->exports[self].heeded[rank] < asked->withdrawals &&
           !mu_health_is_gone(gpu->health, rank);
}

static bool have_all_unmapped(const void *arg) {
    const request *asked = arg;
    for (int rank = 0; rank < asked->ipc->gpu->ledger->size; rank++) {
        if (has_yet_to_unmap(rank, asked))
            return false;
    }
    return true;
}

static muster_status blame(const request *asked) {
    const mu_ledger *ledger = asked->ipc->gpu->ledger;
    const mu_naming *naming = ledger->naming;
    char storage[256];
    mu_text text = MU_TEXT(storage);
    if (mu_text_add_job_ranks(&text, naming->job_ranks, ledger->size, has_yet_to_unmap, asked) == 0)
        return MUSTER_OK;
    mu_text_add(&text, " did not unmap freed memory within ");
    mu_text_add_duration(&text, ledger->timeout_ns);
    return mu_error(MUSTER_ERR_TIMEOUT, "%s; unmapping waits for a process's queued GPU work",
                    storage);
}

/* The group's deadline counts from the first call that waits for these withdrawals. */
static muster_status await_unmapping(mu_ipc *ipc, int64_t deadline) {
    mu_gpu *gpu = ipc->gpu;
    mu_ledger *ledger = gpu->ledger;
    request asked = {ipc, ipc->exports[ledger->rank].withdrawals};
    mu_ledger_lock(ledger);
    bool is_new = asked.withdrawals > ipc->asked.withdrawals;
    if (is_new) {
        ipc->asked.withdrawals = asked.withdrawals;
        ipc->asked.due_ns = mu_now() + ledger->timeout_ns;
    }
    int64_t due = ipc->asked.due_ns;
    mu_ledger_unlock(ledger);
    for (int rank = 0; is_new && rank < ledger->size; rank++) {
        if (has_yet_to_unmap(rank, &asked))
            mu_health_send(gpu->health, rank, MU_TOPIC_GPU, "", 1);
    }
    muster_status status = mu_gpu_await_host(gpu, have_all_unmapped, &asked, MU_MIN(deadline, due));
    return status == MUSTER_PENDING && due <= deadline ? blame(&asked) : status;
}

muster_status mu_ipc_reclaim(mu_gpu *gpu, int64_t deadline) {
    bool pushed = false;
    MU_TRY(mu_cuda_enter(&gpu->cuda, &pushed));
    int mode = mu_cuda_relax(&gpu->cuda);
    mu_exports_withdraw_freed(gpu->ipc->exporter);
    mu_cuda_restore_mode(&gpu->cuda, mode);
    mu_cuda_leave(&gpu->cuda, pushed);
    return await_unmapping(gpu->ipc, deadline);
}

/* ---- Suspending ---- */

static void each_staging(mu_ipc *ipc, bool of_graphs, void (*act)(mu_ipc *, mu_staging *)) {
    for (mu_team *team = ipc->teams; team < ipc->teams + ipc->team_count; team++) {
        for (int use = 0; use < (of_graphs ? MU_STAGING_USES : MU_FOR_GRAPHS); use++) {
            if (team->staging[use].data)
                act(ipc, &team->staging[use]);
        }
    }
}

static void withdraw_staging(mu_ipc *ipc, mu_staging *staging) {
    mu_exports_withdraw(ipc->exporter, staging->data);
}

static void free_staging(mu_ipc *ipc, mu_staging *staging) {
    ipc->cuda->cuMemFree_v2(staging->data);
    *staging = (mu_staging){0};
}

void mu_ipc_free_memory(mu_ipc *ipc) {
    each_staging(ipc, true, free_staging);
    if (ipc->module)
        ipc->cuda->cuModuleUnload(ipc->module);
    ipc->module = NULL;
    ipc->kernel = NULL;
}

/* The collective lane acts for all. Whatever it frees is made again when it is first needed. Graphs
 * hold the addresses of their own staging, of the kernel, and of any mapping of a buffer. */
muster_status mu_ipc_suspend(mu_lane *lane) {
    mu_ipc *ipc = lane->gpu->ipc;
    bool keeps_graphs = lane->gpu->suspension.method == MU_KEEP_FOR_GRAPHS;
    if (lane->kind != MU_LANE_COLLECTIVE)
        return MUSTER_OK;
    if (keeps_graphs)
        each_staging(ipc, false, withdraw_staging);
    else
        mu_exports_withdraw(ipc->exporter, NULL);
    MU_TRY(await_unmapping(ipc, MU_NEVER));
    if (keeps_graphs)
        each_staging(ipc, false, free_staging);
    else
        mu_ipc_free_memory(ipc);
    return MUSTER_OK;
}
