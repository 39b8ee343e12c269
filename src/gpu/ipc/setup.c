/* Choosing the transport, and its life from then on. */
#include "gpu/ipc/state.h"

#include "base/hash.h"
#include "base/log.h"
#include "op/progress.h"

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

static bool is_willing(const mu_ledger *ledger) {
    return ledger->settings.gpu_transport == MU_GPU_TRANSPORT_AUTO && !ledger->peers;
}

static muster_status choose(mu_gpu *gpu, candidate *all, bool *chosen) {
    int size = gpu->ledger->size;
    candidate own = {.willing = is_willing(gpu->ledger)};
    *chosen = size <= MU_IPC_MOST_RANKS && gpu->segment->count == size;
    if (!*chosen)
        return MUSTER_OK;
    memcpy(own.uuid, gpu->cuda.uuid, sizeof own.uuid);
    MU_TRY(identify_process(&own.process));
    MU_TRY(mu_health_all_gather(gpu->health, NULL, size, MU_KEY_GPU | UINT64_C(8) << 56, &own,
                                sizeof own, all));
    for (int rank = 0; rank < size; rank++)
        *chosen &= all[rank].willing && memcmp(all[rank].uuid, own.uuid, sizeof own.uuid) == 0;
    return MUSTER_OK;
}

static bool has_formed_or_stopped(const void *arg) {
    const mu_gpu *gpu = arg;
    return gpu->ipc || gpu->ledger->set_up || gpu->stopping;
}

bool mu_ipc_is_chosen(mu_gpu *gpu) {
    mu_ledger *ledger = gpu->ledger;
    if (is_willing(ledger) && ledger->size > 1 && ledger->size <= MU_IPC_MOST_RANKS)
        mu_progress_until(ledger, has_formed_or_stopped, gpu, MU_NEVER);
    return gpu->ipc != NULL;
}

/* ---- Setting up ---- */

static void make_parties(mu_ipc *ipc, int rank, int size) {
    mu_party *all = &ipc->parties[0];
    *all = (mu_party){.ipc = ipc, .count = size, .self = rank};
    for (int peer = 0; peer < size; peer++) {
        all->ranks[peer] = peer;
        for (int role = MU_SENDER; role <= MU_RECEIVER; role++) {
            mu_party *pair = &ipc->parties[1 + 2 * peer + role];
            *pair = (mu_party){.ipc = ipc, .count = 2, .self = role};
            pair->ranks[role] = rank;
            pair->ranks[1 - role] = peer;
            pair->first_seat =
                size + 2 * (pair->ranks[MU_SENDER] * size + pair->ranks[MU_RECEIVER]);
        }
    }
}

static muster_status share_memory(mu_ipc *ipc) {
    mu_gpu *gpu = ipc->gpu;
    size_t size = gpu->ledger->size;
    size_t seats = size + 2 * size * size;
    size_t words_bytes = mu_round_up(seats * sizeof(mu_words), PAGE_BYTES);
    ipc->shared_bytes = words_bytes + seats * sizeof(mu_seat) + size * sizeof(mu_exports);
    MU_TRY(
        mu_segment_share(gpu->segment, gpu->ledger, gpu->health, ipc->shared_bytes, &ipc->shared));
    ipc->words = ipc->shared;
    ipc->seats = (void *)((char *)ipc->shared + words_bytes);
    ipc->exports = (void *)(ipc->seats + seats);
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

/* From here on the collective lane's teardown undoes everything. */
static muster_status start(mu_ipc *ipc) {
    mu_gpu *gpu = ipc->gpu;
    mu_lane *lane = NULL;
    MU_TRY(mu_lane_get(gpu, MU_LANE_COLLECTIVE, 0, &lane));
    MU_TRY(mu_keeper_start(ipc));
    mu_ledger_lock(gpu->ledger);
    bool has_stopped = gpu->stopping;
    if (!has_stopped) {
        gpu->ipc = ipc;
        gpu->ledger->device.matched = mu_ipc_on_match;
        mu_ipc_adopt_tasks(gpu);
    }
    mu_ledger_unlock(gpu->ledger);
    if (!has_stopped)
        return MUSTER_OK;
    mu_keeper_stop(ipc);
    return mu_error(MUSTER_ERR_ABORTED, "group %s has stopped", gpu->ledger->label);
}

static muster_status set_up(mu_ipc *ipc, const candidate *all) {
    const mu_ledger *ledger = ipc->gpu->ledger;
    for (int rank = 0; rank < ledger->size; rank++)
        ipc->processes[rank] = all[rank].process;
    make_parties(ipc, ledger->rank, ledger->size);
    MU_TRY(share_memory(ipc));
    MU_TRY(mu_marks_allocate(ipc));
    ipc->buffers = mu_buffers_create(ipc);
    if (!ipc->buffers)
        return mu_out_of_memory();
    mu_log(MUSTER_LOG_INFO, "rank %d of group %s uses CUDA IPC, as all its ranks share cuda:%d",
           ledger->rank, ledger->label, ipc->cuda->ordinal);
    return start(ipc);
}

muster_status mu_ipc_form(mu_gpu *gpu) {
    candidate all[MU_IPC_MOST_RANKS];
    bool chosen = false;
    MU_TRY(choose(gpu, all, &chosen));
    if (!chosen)
        return MUSTER_OK;
    int party_count = 1 + 2 * gpu->ledger->size;
    mu_ipc *ipc = calloc(1, sizeof *ipc + party_count * sizeof(mu_party));
    if (!ipc)
        return mu_out_of_memory();
    ipc->gpu = gpu;
    ipc->cuda = &gpu->cuda;
    ipc->party_count = party_count;
    muster_status status = set_up(ipc, all);
    if (status != MUSTER_OK) {
        unpin(ipc);
        mu_ipc_destroy(ipc);
    }
    return status;
}

/* ---- Ending ---- */

/* Only after a failure is anything left on a stream. The keeper may be held up behind it. */
static void await_party(mu_party *party) {
    const mu_gpu *gpu = party->ipc->gpu;
    while (party->last[false] &&
           party->ipc->cuda->cuEventQuery(party->last[false]) == MU_CUDA_NOT_READY) {
        if (mu_ledger_failure(gpu->ledger) != MUSTER_OK && mu_gpu_is_released(gpu))
            mu_signals_force(party->ipc);
        mu_sleep_until(mu_now() + MU_MS);
    }
}

static void free_party(mu_party *party) {
    const mu_cuda *cuda = party->ipc->cuda;
    for (int captured = 0; captured < 2; captured++) {
        if (party->last[captured])
            cuda->cuEventDestroy_v2(party->last[captured]);
        for (int large = 0; large < 2; large++) {
            if (party->staging[captured][large].data)
                cuda->cuMemFree_v2(party->staging[captured][large].data);
        }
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

void mu_ipc_end_lane(mu_lane *lane) {
    mu_ipc *ipc = lane->gpu->ipc;
    bool pushed = false;
    if (!ipc || lane->kind == MU_LANE_SELF)
        return;
    /* What is left waits for the program's own streams, which close need not. */
    lane->end = MU_LANE_FREEING;
    (void)mu_cuda_enter(ipc->cuda, &pushed);
    mu_cuda_relax(ipc->cuda);
    await_party(mu_party_of(lane));
    if (lane->kind == MU_LANE_COLLECTIVE) {
        await_other_lanes(lane);
        mu_keeper_stop(ipc);
        mu_buffers_clear(ipc->buffers);
        for (int index = 0; index < ipc->party_count; index++)
            free_party(&ipc->parties[index]);
        if (ipc->module)
            ipc->cuda->cuModuleUnload(ipc->module);
        unpin(ipc);
    }
    mu_cuda_leave(ipc->cuda, pushed);
}

void mu_ipc_destroy(mu_ipc *ipc) {
    if (!ipc)
        return;
    if (ipc->shared)
        munmap(ipc->shared, ipc->shared_bytes);
    free(ipc->buffers);
    free(ipc);
}
