/* Which of this rank's memory its peers may map.
 *
 * Mapping is slow, so the peers keep their mappings. An export therefore goes by the driver's name
 * for the memory, and not by its address, which may be used again. A mapping keeps freed memory
 * from the GPU, so each rank withdraws the exports of what it has freed, and its peers then unmap
 * them.
 */
#include "gpu/ipc/state.h"

#include <stdlib.h>

/* For each lane that this rank can give through. */
enum { STAGING_SLOTS = MU_STAGING_USES * MU_IPC_MOST_RANKS };
/* To one peer in one call. Linux limits the descriptors that a user has under way. */
enum { MOST_CHUNKS_SENT = 64 };

typedef struct entry {
    const char *base;
    size_t bytes;
    /* An allocation's id, or a chunk's handle. The entry holds that handle, so that no other chunk
     * can get it. */
    uint64_t driver_id;
    mu_ipc_handle handle; /* an allocation's */
    bool is_chunk;
    uint32_t sent_to; /* a chunk's; a bit for each rank */
} entry;

struct mu_exporter {
    mu_ipc *ipc;
    mu_exports *shared;
    mu_lock lock;
    uint64_t ids_given;
    uint32_t slots_used;
    uint32_t last_found;
    entry entries[MU_IPC_MOST_EXPORTS];
};

/* What the driver knows of an address. */
typedef struct memory {
    uint64_t id;      /* an allocation's */
    const char *base; /* of the allocation, or of a chunk's reservation */
    size_t bytes;
    int ordinal;
    int has_ipc_handle;
    uint64_t handle_types;
} memory;

mu_exporter *mu_exporter_create(mu_ipc *ipc) {
    mu_exporter *exporter = calloc(1, sizeof *exporter);
    if (exporter) {
        exporter->ipc = ipc;
        exporter->lock.level = MU_LOCK_OUTER;
        exporter->shared = &ipc->exports[ipc->gpu->ledger->rank];
    }
    return exporter;
}

static bool is_chunk(const memory *found) {
    return !found->has_ipc_handle && (found->handle_types & MU_CUDA_HANDLE_IS_DESCRIPTOR);
}

static bool look_up(const mu_cuda *cuda, const void *data, memory *found) {
    int attributes[] = {MU_CUDA_POINTER_BUFFER_ID,      MU_CUDA_POINTER_RANGE_START,
                        MU_CUDA_POINTER_RANGE_SIZE,     MU_CUDA_POINTER_DEVICE_ORDINAL,
                        MU_CUDA_POINTER_IS_IPC_CAPABLE, MU_CUDA_POINTER_HANDLE_TYPES};
    void *values[] = {&found->id,      (void *)&found->base,   &found->bytes,
                      &found->ordinal, &found->has_ipc_handle, &found->handle_types};
    *found = (memory){0};
    return MU_CUDA(cuda, cuPointerGetAttributes, MU_LENGTH(attributes), attributes, values, data) ==
           MUSTER_OK;
}

/* ---- The table, under the lock ---- */

static void withdraw(mu_exporter *exporter, uint32_t slot) {
    if (exporter->entries[slot].is_chunk)
        exporter->ipc->cuda->cuMemRelease(exporter->entries[slot].driver_id);
    exporter->shared->ids[slot] = 0;
    exporter->shared->withdrawals++;
}

static bool is_freed(const mu_cuda *cuda, const entry *known) {
    memory now;
    uint64_t handle = 0;
    if (!known->is_chunk)
        return look_up(cuda, known->base, &now) && now.id != known->driver_id;
    int result = cuda->cuMemRetainAllocationHandle(&handle, known->base);
    if (result != MU_CUDA_SUCCESS)
        return result == MU_CUDA_INVALID_VALUE;
    cuda->cuMemRelease(handle);
    return handle != known->driver_id;
}

/* Returns whether any is left. */
static bool withdraw_freed(mu_exporter *exporter) {
    bool any_left = false;
    for (uint32_t slot = 0; slot < exporter->slots_used; slot++) {
        if (exporter->shared->ids[slot] && is_freed(exporter->ipc->cuda, &exporter->entries[slot]))
            withdraw(exporter, slot);
        any_left |= exporter->shared->ids[slot] != 0;
    }
    return any_left;
}

/* Buffers tend to come in the order in which they came before. */
static bool find_slot(mu_exporter *exporter, const char *data, uint64_t driver_id, bool of_chunk,
                      uint32_t *slot) {
    for (uint32_t step = 0; step < exporter->slots_used; step++) {
        *slot = (exporter->last_found + step) % exporter->slots_used;
        const entry *known = &exporter->entries[*slot];
        if (known->driver_id == driver_id && known->is_chunk == of_chunk &&
            exporter->shared->ids[*slot] &&
            (uintptr_t)data - (uintptr_t)known->base < known->bytes) {
            exporter->last_found = *slot;
            return true;
        }
    }
    return false;
}

static bool add(mu_exporter *exporter, const entry *fresh, bool is_staging, uint32_t *slot) {
    uint32_t most = MU_IPC_MOST_EXPORTS - (is_staging ? 0 : STAGING_SLOTS);
    for (*slot = 0; *slot < most && exporter->shared->ids[*slot];)
        ++*slot;
    if (*slot == most)
        return false;
    exporter->entries[*slot] = *fresh;
    exporter->shared->ids[*slot] = ++exporter->ids_given;
    exporter->slots_used = MU_MAX(exporter->slots_used, *slot + 1);
    exporter->ipc->on_shared();
    return true;
}

static mu_ipc_place place_in(const mu_exporter *exporter, uint32_t slot, const char *data) {
    const entry *known = &exporter->entries[slot];
    return (mu_ipc_place){data, data - known->base, slot, exporter->shared->ids[slot],
                          known->handle};
}

/* ---- Allocations ---- */

static bool offer_allocation(mu_exporter *exporter, const char *data, const memory *found,
                             bool is_staging, mu_ipc_place *place) {
    uint32_t slot = 0;
    if (!find_slot(exporter, data, found->id, false, &slot)) {
        entry fresh = {.base = found->base, .bytes = found->bytes, .driver_id = found->id};
        withdraw_freed(exporter);
        if (MU_CUDA(exporter->ipc->cuda, cuIpcGetMemHandle, &fresh.handle, fresh.base) !=
                MUSTER_OK ||
            !add(exporter, &fresh, is_staging, &slot))
            return false;
    }
    *place = place_in(exporter, slot, data);
    return true;
}

/* ---- Chunks ---- */

/* One buffer's way through its chunks. */
typedef struct walk {
    mu_exporter *exporter;
    memory reservation;
    uint32_t readers;
    bool has_withdrawn;
    bool is_mapped; /* by all readers, so far */
    size_t unsent_count;
    mu_chunk unsent[MOST_CHUNKS_SENT]; /* to at least one of them */
} walk;

static bool add_chunk(walk *w, const char *data, uint64_t handle, uint32_t *slot) {
    const mu_cuda *cuda = w->exporter->ipc->cuda;
    entry fresh = {.driver_id = handle, .is_chunk = true};
    memory found;
    if (!look_up(cuda, data, &found) || !is_chunk(&found) || found.ordinal != cuda->ordinal)
        return false;
    /* The peers must unmap whatever was at these addresses before. */
    if (!w->has_withdrawn)
        withdraw_freed(w->exporter);
    w->has_withdrawn = true;
    return MU_CUDA(cuda, cuMemGetAddressRange_v2, (void **)&fresh.base, &fresh.bytes, data) ==
               MUSTER_OK &&
           add(w->exporter, &fresh, false, slot);
}

static bool find_or_add_chunk(walk *w, const char *data, uint32_t *slot) {
    const mu_cuda *cuda = w->exporter->ipc->cuda;
    uint64_t handle = 0;
    if (MU_CUDA(cuda, cuMemRetainAllocationHandle, &handle, data) != MUSTER_OK)
        return false;
    bool is_known = find_slot(w->exporter, data, handle, true, slot);
    if (!is_known && add_chunk(w, data, handle, slot))
        return true;
    cuda->cuMemRelease(handle);
    return is_known;
}

static void note_chunk(walk *w, uint32_t slot) {
    const mu_exports *shared = w->exporter->shared;
    const entry *known = &w->exporter->entries[slot];
    MU_EACH_MEMBER(rank, w->readers)
        w->is_mapped &= shared->mapped[rank][slot] == shared->ids[slot];
    if ((w->readers & ~known->sent_to) && w->unsent_count < MOST_CHUNKS_SENT)
        w->unsent[w->unsent_count++] = (mu_chunk){.reservation = w->reservation.base,
                                                  .reserved_bytes = w->reservation.bytes,
                                                  .offset = known->base - w->reservation.base,
                                                  .bytes = known->bytes,
                                                  .handle = known->driver_id,
                                                  .id = shared->ids[slot],
                                                  .slot = slot};
}

static void send_chunks(const walk *w, int rank) {
    entry *entries = w->exporter->entries;
    mu_chunk lacked[MOST_CHUNKS_SENT];
    size_t count = 0;
    for (size_t i = 0; i < w->unsent_count; i++) {
        if (!(entries[w->unsent[i].slot].sent_to >> rank & 1))
            lacked[count++] = w->unsent[i];
    }
    size_t sent = count ? mu_chunks_send(w->exporter->ipc, rank, lacked, count) : 0;
    for (size_t i = 0; i < sent; i++)
        entries[lacked[i].slot].sent_to |= 1U << rank;
}

/* A buffer is offered as it is only once its readers have mapped all its chunks. So a reader that
 * cannot map them costs speed and nothing else. */
static bool offer_chunks(walk *w, const char *data, size_t bytes, mu_ipc_place *place) {
    const entry *entries = w->exporter->entries;
    uint32_t slot = 0;
    for (const char *at = data; at < data + bytes; at = entries[slot].base + entries[slot].bytes) {
        if (!find_or_add_chunk(w, at, &slot))
            return false;
        if (at == data)
            *place = place_in(w->exporter, slot, data);
        note_chunk(w, slot);
    }
    MU_EACH_MEMBER(rank, w->readers)
        send_chunks(w, (int)rank);
    return w->is_mapped;
}

/* ---- Offering ---- */

static bool can_export(const mu_cuda *cuda, const memory *found, const char *data, size_t bytes) {
    if (((found->has_ipc_handle && found->id) || is_chunk(found)) &&
        found->ordinal == cuda->ordinal && (size_t)(data - found->base) + bytes <= found->bytes)
        return true;
    mu_error_set("the driver does not offer CUDA IPC for it");
    return false;
}

static uint32_t in_other_processes(const mu_ipc *ipc, uint32_t ranks) {
    uint32_t others = 0;
    MU_EACH_MEMBER(rank, ranks)
        others |= (uint32_t)(ipc->processes[rank] != ipc->processes[ipc->gpu->ledger->rank])
                  << rank;
    return others;
}

static bool offer(mu_exporter *exporter, const void *data, size_t bytes, uint32_t readers,
                  bool is_staging, mu_ipc_place *place) {
    const mu_ipc *ipc = exporter->ipc;
    memory found;
    if (!look_up(ipc->cuda, data, &found) || !can_export(ipc->cuda, &found, data, bytes) ||
        (is_chunk(&found) && !readers))
        return false;
    mu_lock_take(&exporter->lock);
    bool is_offered = found.has_ipc_handle
                          ? offer_allocation(exporter, data, &found, is_staging, place)
                          : offer_chunks(&(walk){.exporter = exporter,
                                                 .reservation = found,
                                                 .readers = in_other_processes(ipc, readers),
                                                 .is_mapped = true},
                                         data, bytes, place);
    mu_lock_drop(&exporter->lock);
    return is_offered;
}

bool mu_export(mu_exporter *exporter, const void *data, size_t bytes, uint32_t readers,
               mu_ipc_place *place) {
    return offer(exporter, data, bytes, readers, false, place);
}

muster_status mu_export_staging(mu_exporter *exporter, mu_staging *staging, size_t bytes,
                                mu_ipc_place *place) {
    if (!staging->data) {
        void *data = NULL;
        MU_TRY(MU_CUDA(exporter->ipc->cuda, cuMemAlloc_v2, &data, bytes));
        *staging = (mu_staging){data, bytes};
    }
    if (offer(exporter, staging->data, staging->bytes, 0, true, place))
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_DEVICE, "a staging buffer cannot be shared: %s",
                    muster_last_error());
}

/* ---- Withdrawing ---- */

bool mu_exports_withdraw_freed(mu_exporter *exporter) {
    mu_lock_take(&exporter->lock);
    bool any_left = withdraw_freed(exporter);
    mu_lock_drop(&exporter->lock);
    return any_left;
}

void mu_exports_withdraw(mu_exporter *exporter, const void *base) {
    mu_lock_take(&exporter->lock);
    for (uint32_t slot = 0; slot < exporter->slots_used; slot++) {
        if (exporter->shared->ids[slot] && (!base || exporter->entries[slot].base == base))
            withdraw(exporter, slot);
    }
    mu_lock_drop(&exporter->lock);
}
