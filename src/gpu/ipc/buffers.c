/* Which of this rank's allocations its peers may map, and which of theirs it has mapped.
 *
 * Mapping is slow, so mappings are kept. They go by the driver's id of an allocation, which is
 * never used twice, and not by its address. A mapping keeps freed memory from the GPU, so each rank
 * withdraws the ids of what it has freed, and its peers then unmap them. */
#include "gpu/ipc/state.h"

#include <stdlib.h>

/* For each lane that this rank can give through. */
enum { STAGING_SLOTS = MU_STAGING_USES * MU_IPC_MOST_RANKS };
/* Enough for another group of this process to sweep away its mapping of a freed allocation. */
#define STALE_WAIT_NS (2 * MU_SECOND)

typedef struct export {
    const char *base;
    mu_ipc_handle handle;
}
export;

typedef struct mapping {
    uint64_t id; /* 0: none */
    void *base;
} mapping;

typedef struct imports {
    uint32_t slots_used;
    mapping mappings[MU_IPC_MOST_EXPORTS];
} imports;

struct mu_buffers {
    mu_ipc *ipc;
    void (*on_shared)(void);
    _Atomic uint64_t *own_ids;
    mu_lock exporting;
    uint32_t slots_used;
    export exports[MU_IPC_MOST_EXPORTS];
    mu_lock importing;
    imports peers[];
};

typedef struct allocation {
    uint64_t id; /* 0 if there is none */
    const char *base;
    size_t bytes;
    int ordinal;
    int exportable;
} allocation;

mu_buffers *mu_buffers_create(mu_ipc *ipc, void (*on_shared)(void)) {
    const mu_ledger *ledger = ipc->gpu->ledger;
    mu_buffers *buffers = calloc(1, sizeof *buffers + ledger->size * sizeof(imports));
    if (buffers) {
        buffers->ipc = ipc;
        buffers->on_shared = on_shared;
        buffers->exporting.level = buffers->importing.level = MU_LOCK_OUTER;
        buffers->own_ids = ipc->exports[ledger->rank].ids;
    }
    return buffers;
}

static bool look_up(const mu_cuda *cuda, const void *data, allocation *found) {
    int attributes[] = {MU_CUDA_POINTER_BUFFER_ID, MU_CUDA_POINTER_RANGE_START,
                        MU_CUDA_POINTER_RANGE_SIZE, MU_CUDA_POINTER_DEVICE_ORDINAL,
                        MU_CUDA_POINTER_IS_IPC_CAPABLE};
    void *values[] = {&found->id, (void *)&found->base, &found->bytes, &found->ordinal,
                      &found->exportable};
    *found = (allocation){0};
    return MU_CUDA(cuda, cuPointerGetAttributes, MU_LENGTH(attributes), attributes, values, data) ==
           MUSTER_OK;
}

/* ---- Exports ---- */

static void withdraw(mu_buffers *buffers, uint32_t slot) {
    buffers->own_ids[slot] = 0;
    buffers->ipc->exports[buffers->ipc->gpu->ledger->rank].withdrawals++;
}

/* Returns how many are left. */
static uint32_t withdraw_freed(mu_buffers *buffers) {
    uint32_t left = 0;
    for (uint32_t slot = 0; slot < buffers->slots_used; slot++) {
        allocation now;
        uint64_t id = buffers->own_ids[slot];
        if (id && look_up(buffers->ipc->cuda, buffers->exports[slot].base, &now) && now.id != id)
            withdraw(buffers, slot);
        left += buffers->own_ids[slot] != 0;
    }
    return left;
}

/* `slots_used` if no slot holds the id. */
static uint32_t find_slot(const mu_buffers *buffers, uint64_t id) {
    uint32_t slot = 0;
    while (slot < buffers->slots_used && buffers->own_ids[slot] != id)
        slot++;
    return slot;
}

static bool add_export(mu_buffers *buffers, const allocation *fresh, bool is_staging,
                       uint32_t *slot) {
    if (withdraw_freed(buffers) >= MU_IPC_MOST_EXPORTS - (is_staging ? 0 : STAGING_SLOTS))
        return false;
    *slot = find_slot(buffers, 0);
    export *entry = &buffers->exports[*slot];
    if (MU_CUDA(buffers->ipc->cuda, cuIpcGetMemHandle, &entry->handle, fresh->base) != MUSTER_OK)
        return false;
    entry->base = fresh->base;
    buffers->own_ids[*slot] = fresh->id;
    buffers->slots_used = MU_MAX(buffers->slots_used, *slot + 1);
    buffers->on_shared();
    return true;
}

static bool can_export(const mu_cuda *cuda, const allocation *found, const char *data,
                       size_t bytes) {
    if (found->exportable && found->id && found->ordinal == cuda->ordinal &&
        (size_t)(data - found->base) + bytes <= found->bytes)
        return true;
    mu_error_set("the driver does not offer CUDA IPC for it");
    return false;
}

static bool export_range(mu_buffers *buffers, const void *data, size_t bytes, bool is_staging,
                         mu_ipc_place *place) {
    const mu_cuda *cuda = buffers->ipc->cuda;
    allocation found;
    if (!look_up(cuda, data, &found) || !can_export(cuda, &found, data, bytes))
        return false;
    mu_lock_take(&buffers->exporting);
    uint32_t slot = find_slot(buffers, found.id);
    bool exported = slot < buffers->slots_used || add_export(buffers, &found, is_staging, &slot);
    if (exported)
        *place = (mu_ipc_place){data, (const char *)data - found.base, slot, found.id,
                                buffers->exports[slot].handle};
    mu_lock_drop(&buffers->exporting);
    return exported;
}

bool mu_buffers_export(mu_buffers *buffers, const void *data, size_t bytes, mu_ipc_place *place) {
    return export_range(buffers, data, bytes, false, place);
}

muster_status mu_buffers_export_staging(mu_buffers *buffers, mu_staging *staging, size_t bytes,
                                        mu_ipc_place *place) {
    if (!staging->data) {
        void *data = NULL;
        MU_TRY(MU_CUDA(buffers->ipc->cuda, cuMemAlloc_v2, &data, bytes));
        *staging = (mu_staging){data, bytes};
    }
    if (export_range(buffers, staging->data, staging->bytes, true, place))
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_DEVICE, "a staging buffer cannot be shared: %s",
                    muster_last_error());
}

/* ---- Imports ---- */

/* What a peer has freed is read by nothing here, since its operations ended only after our reads,
 * unless they failed. */
static bool is_withdrawn(const mu_buffers *buffers, int rank, uint32_t slot) {
    const mu_ipc *ipc = buffers->ipc;
    return buffers->peers[rank].mappings[slot].id != ipc->exports[rank].ids[slot] &&
           !mu_ledger_machine_has_failure(ipc->gpu->ledger);
}

static void unmap_withdrawn(mu_buffers *buffers, bool all) {
    const mu_ipc *ipc = buffers->ipc;
    for (int rank = 0; rank < ipc->gpu->ledger->size; rank++) {
        for (uint32_t slot = 0; slot < buffers->peers[rank].slots_used; slot++) {
            mapping *entry = &buffers->peers[rank].mappings[slot];
            if (entry->id && (all || is_withdrawn(buffers, rank, slot))) {
                ipc->cuda->cuIpcCloseMemHandle(entry->base);
                entry->id = 0;
            }
        }
    }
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

static muster_status add_mapping(mu_buffers *buffers, int rank, const mu_ipc_place *place) {
    imports *peer = &buffers->peers[rank];
    unmap_withdrawn(buffers, false);
    if (open_handle(buffers->ipc, place->handle, &peer->mappings[place->slot].base) != MUSTER_OK)
        return mu_error(MU_SYMPTOM,
                        "the GPU memory of rank %d cannot be mapped: %s; where CUDA IPC does not "
                        "work, use MUSTER_GPU_TRANSPORT=nccl and `muster run --share-gpu`",
                        mu_ledger_job_rank(buffers->ipc->gpu->ledger, rank), muster_last_error());
    peer->mappings[place->slot].id = place->id;
    peer->slots_used = MU_MAX(peer->slots_used, place->slot + 1);
    buffers->on_shared();
    return MUSTER_OK;
}

muster_status mu_buffers_import(mu_buffers *buffers, int rank, const mu_ipc_place *place,
                                const char **address) {
    const mu_ipc *ipc = buffers->ipc;
    *address = place->address;
    if (ipc->processes[rank] == ipc->processes[ipc->gpu->ledger->rank])
        return MUSTER_OK;
    const mapping *entry = &buffers->peers[rank].mappings[place->slot];
    mu_lock_take(&buffers->importing);
    muster_status status = entry->id == place->id ? MUSTER_OK : add_mapping(buffers, rank, place);
    if (status == MUSTER_OK)
        *address = (const char *)entry->base + place->offset;
    mu_lock_drop(&buffers->importing);
    return status;
}

/* ---- Tidying ---- */

bool mu_buffers_withdraw_freed(mu_buffers *buffers) {
    mu_lock_take(&buffers->exporting);
    bool any_left = withdraw_freed(buffers) > 0;
    mu_lock_drop(&buffers->exporting);
    return any_left;
}

void mu_buffers_withdraw(mu_buffers *buffers, const void *base) {
    mu_lock_take(&buffers->exporting);
    for (uint32_t slot = 0; slot < buffers->slots_used; slot++) {
        if (buffers->own_ids[slot] && (!base || buffers->exports[slot].base == base))
            withdraw(buffers, slot);
    }
    mu_lock_drop(&buffers->exporting);
}

mu_mappings mu_buffers_check_mappings(mu_buffers *buffers) {
    if (!mu_lock_try(&buffers->importing))
        return MU_SOME_MAPPINGS;
    mu_mappings found = MU_NO_MAPPINGS;
    for (int rank = 0; rank < buffers->ipc->gpu->ledger->size; rank++) {
        for (uint32_t slot = 0; slot < buffers->peers[rank].slots_used; slot++) {
            if (found != MU_SOME_WITHDRAWN && buffers->peers[rank].mappings[slot].id)
                found = is_withdrawn(buffers, rank, slot) ? MU_SOME_WITHDRAWN : MU_SOME_MAPPINGS;
        }
    }
    mu_lock_drop(&buffers->importing);
    return found;
}

void mu_buffers_unmap_withdrawn(mu_buffers *buffers) {
    const mu_ipc *ipc = buffers->ipc;
    const mu_ledger *ledger = ipc->gpu->ledger;
    uint64_t seen[MU_IPC_MOST_RANKS] = {0};
    mu_lock_take(&buffers->importing);
    for (int rank = 0; rank < ledger->size; rank++)
        seen[rank] = ipc->exports[rank].withdrawals;
    unmap_withdrawn(buffers, false);
    for (int rank = 0; rank < ledger->size && !mu_ledger_machine_has_failure(ledger); rank++)
        ipc->exports[rank].heeded[ledger->rank] = seen[rank];
    mu_lock_drop(&buffers->importing);
}

void mu_buffers_clear(mu_buffers *buffers) {
    for (uint32_t slot = 0; slot < buffers->slots_used; slot++)
        buffers->own_ids[slot] = 0;
    unmap_withdrawn(buffers, true);
}
