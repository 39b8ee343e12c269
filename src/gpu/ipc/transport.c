/* The transport's life: finding that the ranks can use it, setting it up, and ending it. */
#include "gpu/ipc/state.h"

#include "base/hash.h"
#include "base/log.h"
#include "gpu/worker.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* The largest that Linux has on the processors that CUDA runs on. */
#define PAGE_BYTES (64 * MU_KIB)

/* ---- Choosing ---- */

typedef struct candidate {
    uint8_t uuid[MU_UUID_SIZE];
    uint64_t process;
    uint64_t willing;
} candidate;

/* Containers can have equal pids, and a forked child has its parent's memory. */
static muster_status identify_process(uint64_t *process) {
    static _Atomic uint64_t chosen;
    uint64_t none = 0;
    MU_TRY(mu_random_bytes(process, sizeof *process));
    atomic_compare_exchange_strong(&chosen, &none, *process);
    *process = mu_hash_word(chosen, getpid());
    return MUSTER_OK;
}

bool mu_ipc_is_possible(const mu_gpu *gpu) {
    const mu_ledger *ledger = gpu->ledger;
    return ledger->settings.gpu_transport == MU_GPU_TRANSPORT_AUTO && !gpu->layout->needs_nccl &&
           ledger->size > 1 && ledger->size <= MU_IPC_MOST_RANKS;
}

static muster_status choose(mu_gpu *gpu, candidate *all, bool *chosen) {
    int size = gpu->ledger->size;
    candidate own = {.willing = mu_ipc_is_possible(gpu)};
    *chosen = size <= MU_IPC_MOST_RANKS && gpu->segment->count == size;
    if (!*chosen)
        return MUSTER_OK;
    memcpy(own.uuid, gpu->cuda.uuid, sizeof own.uuid);
    MU_TRY(identify_process(&own.process));
    MU_TRY(mu_health_all_gather(gpu->health, NULL, size, MU_GPU_KEY(MU_SHARE_GPUS), &own,
                                sizeof own, all));
    for (int rank = 0; rank < size; rank++)
        *chosen &= all[rank].willing && memcmp(all[rank].uuid, own.uuid, sizeof own.uuid) == 0;
    return MUSTER_OK;
}

/* ---- Setting up ---- */

static void make_teams(mu_ipc *ipc, int rank, int size) {
    mu_team *all = &ipc->teams[0];
    *all = (mu_team){.ipc = ipc, .count = size, .self = rank};
    for (int peer = 0; peer < size; peer++) {
        all->ranks[peer] = peer;
        for (int role = MU_SENDER; role <= MU_RECEIVER; role++) {
            mu_team *pair = &ipc->teams[1 + 2 * peer + role];
            *pair = (mu_team){.ipc = ipc, .count = 2, .self = role};
            pair->ranks[role] = rank;
            pair->ranks[1 - role] = peer;
            pair->first_area =
                size + 2 * (pair->ranks[MU_SENDER] * size + pair->ranks[MU_RECEIVER]);
        }
    }
}

static muster_status share_memory(mu_ipc *ipc) {
    mu_gpu *gpu = ipc->gpu;
    size_t size = gpu->ledger->size;
    size_t areas = size + 2 * size * size;
    size_t words_bytes = mu_round_up(areas * sizeof(mu_words), PAGE_BYTES);
    ipc->shared_bytes = words_bytes + areas * sizeof(mu_member_area) + size * sizeof(mu_exports);
    MU_TRY(
        mu_segment_share(gpu->segment, gpu->ledger, gpu->health, ipc->shared_bytes, &ipc->shared));
    ipc->words = ipc->shared;
    ipc->areas = (void *)((char *)ipc->shared + words_bytes);
    ipc->exports = (void *)(ipc->areas + areas);
    MU_TRY(MU_CUDA(ipc->cuda, cuMemHostRegister_v2, ipc->words, words_bytes,
                   MU_CUDA_HOST_PORTABLE_AND_MAPPED));
    ipc->registered = true;
    return MU_CUDA(ipc->cuda, cuMemHostGetDevicePointer_v2, (void **)&ipc->device_words, ipc->words,
                   0);
}

static void unpin(mu_ipc *ipc) {
    mu_marks_free(ipc);
    if (ipc->registered)
        ipc->cuda->cuMemHostUnregister(ipc->words);
}

static muster_status set_up(mu_ipc *ipc, const candidate *all) {
    const mu_ledger *ledger = ipc->gpu->ledger;
    for (int rank = 0; rank < ledger->size; rank++)
        ipc->processes[rank] = all[rank].process;
    make_teams(ipc, ledger->rank, ledger->size);
    MU_TRY(share_memory(ipc));
    MU_TRY(mu_marks_allocate(ipc));
    ipc->on_shared = mu_sweeper_wake;
    ipc->exporter = mu_exporter_create(ipc);
    if (!ipc->exporter)
        return mu_out_of_memory();
    MU_TRY(mu_importer_create(ipc, &ipc->importer));
    mu_log(MUSTER_LOG_INFO, "rank %d of group %s uses CUDA IPC, as all its ranks share cuda:%d",
           mu_ledger_own_job_rank(ledger), ledger->label, ipc->cuda->ordinal);
    /* Its teardown is what undoes all this. */
    mu_lane *lane = NULL;
    MU_TRY(mu_lane_get(ipc->gpu, MU_LANE_COLLECTIVE, 0, &lane));
    return mu_cleanup_start(ipc);
}

muster_status mu_ipc_create(mu_gpu *gpu, mu_ipc **made) {
    candidate all[MU_IPC_MOST_RANKS];
    bool chosen = false;
    MU_TRY(choose(gpu, all, &chosen));
    if (!chosen)
        return MUSTER_OK;
    int team_count = 1 + 2 * gpu->ledger->size;
    mu_ipc *ipc = calloc(1, sizeof *ipc + team_count * sizeof(mu_team));
    if (!ipc)
        return mu_out_of_memory();
    ipc->gpu = gpu;
    ipc->cuda = &gpu->cuda;
    ipc->team_count = team_count;
    muster_status status = set_up(ipc, all);
    if (status != MUSTER_OK) {
        unpin(ipc);
        mu_ipc_destroy(ipc);
        return status;
    }
    *made = ipc;
    return MUSTER_OK;
}

void mu_ipc_attach(mu_ipc *ipc) {
    ipc->gpu->ipc = ipc;
    ipc->gpu->ledger->device.matched = mu_ipc_on_match;
}

void mu_ipc_discard(mu_ipc *ipc) {
    mu_cleanup_stop(ipc);
    unpin(ipc);
    mu_ipc_destroy(ipc);
}

/* ---- Ending ---- */

/* Only after a failure is anything left on a stream. The cleanup job may be held up behind it. */
static void await_team(mu_team *team) {
    const mu_gpu *gpu = team->ipc->gpu;
    while (team->last[false] &&
           team->ipc->cuda->cuEventQuery(team->last[false]) == MU_CUDA_NOT_READY) {
        if (mu_ledger_failure(gpu->ledger) != MUSTER_OK && mu_gpu_is_released(gpu))
            mu_signals_force(team->ipc);
        mu_sleep_until(mu_now() + MU_MS);
    }
}

static void destroy_events(mu_team *team) {
    for (int captured = 0; captured < 2; captured++) {
        if (team->last[captured])
            team->ipc->cuda->cuEventDestroy_v2(team->last[captured]);
    }
}

/* Once the group is stopping, its list of lanes is fixed. */
static void await_other_lanes(const mu_lane *own) {
    MU_LIST_EACH(node, &own->gpu->lanes) {
        const mu_lane *lane = MU_CONTAINER(node, mu_lane, link);
        while (lane != own && lane->end != MU_LANE_ENDED)
            mu_sleep_until(mu_now() + MU_MS);
    }
}

static void free_lane(mu_lane *lane) {
    mu_ipc *ipc = lane->gpu->ipc;
    bool pushed = false;
    if (lane->kind == MU_LANE_SELF)
        return;
    /* What is left waits for the program's own streams, which close need not. */
    lane->end = MU_LANE_FREEING;
    (void)mu_cuda_enter(ipc->cuda, &pushed);
    mu_cuda_relax(ipc->cuda);
    await_team(mu_team_of(lane));
    if (lane->kind == MU_LANE_COLLECTIVE) {
        await_other_lanes(lane);
        mu_cleanup_stop(ipc);
        mu_exports_withdraw(ipc->exporter, NULL);
        mu_imports_clear(ipc->importer);
        for (int index = 0; index < ipc->team_count; index++)
            destroy_events(&ipc->teams[index]);
        mu_ipc_free_memory(ipc);
        unpin(ipc);
    }
    mu_cuda_leave(ipc->cuda, pushed);
}

void mu_ipc_destroy(mu_ipc *ipc) {
    if (!ipc)
        return;
    if (ipc->shared)
        munmap(ipc->shared, ipc->shared_bytes);
    free(ipc->exporter);
    mu_importer_destroy(ipc->importer);
    free(ipc);
}

const mu_transport mu_ipc_transport = {.name = "ipc",
                                       .await_peers = mu_ipc_await_peers,
                                       .launches_at_once = mu_ipc_launches_at_once,
                                       .may_launch = mu_ipc_may_launch,
                                       .choose_followers = mu_ipc_choose_followers,
                                       .await_match = mu_ipc_await_match,
                                       .launch = mu_ipc_launch,
                                       .before_record = mu_ipc_mark,
                                       .before_wait = mu_ipc_await_mark,
                                       .may_end = mu_ipc_may_end,
                                       .is_over = mu_ipc_is_taken,
                                       .suspend = mu_ipc_suspend,
                                       .reclaim = mu_ipc_reclaim,
                                       .on_message = mu_cleanup_on_request,
                                       .release = mu_ipc_release,
                                       .free_lane = free_lane};
