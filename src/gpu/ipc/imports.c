/* Which of the peers' exports this rank has mapped. */
#include "gpu/ipc/state.h"

#include "base/fork.h"
#include "base/log.h"

#include <stdlib.h>

/* Enough for another group of this process to sweep away its mapping of a freed allocation. */
#define STALE_WAIT_NS (2 * MU_SECOND)

typedef struct mapping {
    uint64_t id; /* 0: none */
    void *base;
    size_t bytes; /* these two are a chunk's */
    mu_mirror *mirror;
} mapping;

typedef struct imports {
    uint32_t slots_used;
    mu_list mirrors;
    mapping mappings[MU_IPC_MOST_EXPORTS];
} imports;

struct mu_importer {
    mu_ipc *ipc;
    mu_lock lock;
    int inbox;
    uint64_t parcels_seen;
    bool has_warned;
    imports peers[];
};

muster_status mu_importer_create(mu_ipc *ipc, mu_importer **made) {
    const mu_ledger *ledger = ipc->gpu->ledger;
    mu_importer *importer = *made = calloc(1, sizeof *importer + ledger->size * sizeof(imports));
    if (!importer)
        return mu_out_of_memory();
    importer->ipc = ipc;
    importer->lock.level = MU_LOCK_OUTER;
    importer->inbox = -1;
    for (int rank = 0; rank < ledger->size; rank++)
        mu_list_init(&importer->peers[rank].mirrors);
    return mu_handout_listen(&ipc->exports[ledger->rank].inbox, &importer->inbox);
}

void mu_importer_destroy(mu_importer *importer) {
    if (importer)
        mu_fd_close(&importer->inbox);
    free(importer);
}

/* ---- Under the lock ---- */

/* What a peer has freed is read by nothing here, since its operations ended only after our reads,
 * unless they failed. */
static bool is_withdrawn(const mu_importer *importer, int rank, uint32_t slot) {
    const mu_ipc *ipc = importer->ipc;
    return importer->peers[rank].mappings[slot].id != ipc->exports[rank].ids[slot] &&
           !mu_ledger_machine_has_failure(ipc->gpu->ledger);
}

static void unmap(const mu_cuda *cuda, mapping *entry) {
    if (entry->mirror)
        mu_chunk_unmap(cuda, entry->mirror, entry->base, entry->bytes);
    else
        cuda->cuIpcCloseMemHandle(entry->base);
    *entry = (mapping){0};
}

static void unmap_withdrawn(mu_importer *importer, bool all) {
    const mu_ipc *ipc = importer->ipc;
    for (int rank = 0; rank < ipc->gpu->ledger->size; rank++) {
        for (uint32_t slot = 0; slot < importer->peers[rank].slots_used; slot++) {
            mapping *entry = &importer->peers[rank].mappings[slot];
            if (entry->id && (all || is_withdrawn(importer, rank, slot)))
                unmap(ipc->cuda, entry);
        }
    }
}

static void keep(mu_importer *importer, int rank, uint32_t slot, mapping fresh) {
    imports *peer = &importer->peers[rank];
    peer->mappings[slot] = fresh;
    peer->slots_used = MU_MAX(peer->slots_used, slot + 1);
    importer->ipc->on_shared();
}

/* The driver may refuse an allocation while an earlier one at its address is mapped. */
static muster_status open_handle(const mu_ipc *ipc, mu_ipc_handle handle, void **base) {
    const mu_cuda *cuda = ipc->cuda;
    for (int64_t deadline = mu_now() + STALE_WAIT_NS;; mu_sleep_until(mu_now() + 10 * MU_MS)) {
        int result = cuda->cuIpcOpenMemHandle_v2(base, handle, MU_CUDA_IPC_LAZY_PEER_ACCESS);
        if (result != MU_CUDA_ALREADY_MAPPED || mu_now() >= deadline || ipc->gpu->stopping)
            return mu_cuda_check(cuda, "cuIpcOpenMemHandle", result);
    }
}

static muster_status map_allocation(mu_importer *importer, int rank, const mu_ipc_place *place) {
    mapping fresh = {.id = place->id};
    unmap_withdrawn(importer, false);
    /* Only in a group that has failed is a withdrawn export still mapped. */
    if (importer->peers[rank].mappings[place->slot].id)
        return mu_error(MU_SYMPTOM, "a rank has failed");
    if (open_handle(importer->ipc, place->handle, &fresh.base) != MUSTER_OK)
        return mu_error(MU_SYMPTOM,
                        "the GPU memory of rank %d cannot be mapped: %s; where CUDA IPC does not "
                        "work, use MUSTER_GPU_TRANSPORT=nccl and `muster run --share-gpu`",
                        mu_ledger_job_rank(importer->ipc->gpu->ledger, rank), muster_last_error());
    keep(importer, rank, place->slot, fresh);
    return MUSTER_OK;
}

static void map_chunk(void *arg, int rank, const mu_chunk *chunk, int fd) {
    mu_importer *importer = arg;
    const mu_ledger *ledger = importer->ipc->gpu->ledger;
    mu_exports *theirs = &importer->ipc->exports[rank];
    imports *peer = &importer->peers[rank];
    mapping fresh = {.id = chunk->id, .bytes = chunk->bytes};
    unmap_withdrawn(importer, false);
    if (theirs->ids[chunk->slot] != chunk->id || peer->mappings[chunk->slot].id)
        return;
    if (mu_chunk_map(importer->ipc->cuda, &peer->mirrors, chunk, fd, &fresh.mirror, &fresh.base) ==
        MUSTER_OK) {
        keep(importer, rank, chunk->slot, fresh);
        theirs->mapped[ledger->rank][chunk->slot] = chunk->id;
    } else if (!importer->has_warned) {
        importer->has_warned = true;
        mu_log(MUSTER_LOG_WARN,
               "rank %d cannot map some GPU memory of rank %d, which therefore goes through "
               "staging: %s",
               mu_ledger_own_job_rank(ledger), mu_ledger_job_rank(ledger, rank),
               muster_last_error());
    }
}

static void open_parcels(mu_importer *importer) {
    const mu_ipc *ipc = importer->ipc;
    uint64_t parcels = ipc->exports[ipc->gpu->ledger->rank].parcels;
    if (parcels != importer->parcels_seen)
        mu_chunks_receive(ipc, importer->inbox, map_chunk, importer);
    importer->parcels_seen = parcels;
}

/* ---- Taking the lock ---- */

muster_status mu_import(mu_importer *importer, int rank, const mu_ipc_place *place,
                        const char **address) {
    const mu_ipc *ipc = importer->ipc;
    *address = place->address;
    if (ipc->processes[rank] == ipc->processes[ipc->gpu->ledger->rank])
        return MUSTER_OK;
    const mapping *entry = &importer->peers[rank].mappings[place->slot];
    mu_lock_take(&importer->lock);
    open_parcels(importer);
    muster_status status =
        entry->id == place->id ? MUSTER_OK : map_allocation(importer, rank, place);
    if (status == MUSTER_OK)
        *address = (const char *)entry->base + place->offset;
    mu_lock_drop(&importer->lock);
    return status;
}

mu_mappings mu_imports_check(mu_importer *importer) {
    if (!mu_lock_try(&importer->lock))
        return MU_SOME_MAPPINGS;
    mu_mappings found = MU_NO_MAPPINGS;
    for (int rank = 0; rank < importer->ipc->gpu->ledger->size; rank++) {
        for (uint32_t slot = 0; slot < importer->peers[rank].slots_used; slot++) {
            if (found != MU_SOME_WITHDRAWN && importer->peers[rank].mappings[slot].id)
                found = is_withdrawn(importer, rank, slot) ? MU_SOME_WITHDRAWN : MU_SOME_MAPPINGS;
        }
    }
    mu_lock_drop(&importer->lock);
    return found;
}

void mu_imports_unmap_withdrawn(mu_importer *importer) {
    const mu_ipc *ipc = importer->ipc;
    const mu_ledger *ledger = ipc->gpu->ledger;
    uint64_t seen[MU_IPC_MOST_RANKS] = {0};
    mu_lock_take(&importer->lock);
    for (int rank = 0; rank < ledger->size; rank++)
        seen[rank] = ipc->exports[rank].withdrawals;
    unmap_withdrawn(importer, false);
    for (int rank = 0; rank < ledger->size && !mu_ledger_machine_has_failure(ledger); rank++)
        ipc->exports[rank].heeded[ledger->rank] = seen[rank];
    mu_lock_drop(&importer->lock);
}

void mu_imports_clear(mu_importer *importer) {
    mu_fd_close(&importer->inbox);
    unmap_withdrawn(importer, true);
}
