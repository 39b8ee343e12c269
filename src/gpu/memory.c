/* The caller's device memory: registering it with NCCL, and reading it for the NaN check. */
#include "gpu/backend.h"

#include <stdlib.h>

/* The list belongs to whoever is inside the collective lane. */
typedef struct registration {
    mu_list link;
    void *data;
    void *handle; /* NULL where NCCL has nothing to register with */
} registration;

static registration *find(mu_gpu *gpu, const void *data) {
    MU_LIST_EACH(node, &gpu->registrations) {
        if (MU_CONTAINER(node, registration, link)->data == data)
            return MU_CONTAINER(node, registration, link);
    }
    return NULL;
}

static muster_status add(mu_lane *lane, void *data, size_t bytes) {
    mu_gpu *gpu = lane->gpu;
    if (find(gpu, data))
        return mu_error(MUSTER_ERR_INVALID, "the buffer at %p is registered already", data);
    MU_TRY(mu_cuda_check_memory(&gpu->cuda, data));
    registration *entry = calloc(1, sizeof *entry);
    if (!entry)
        return mu_out_of_memory();
    entry->data = data;
    mu_list_append(&gpu->registrations, &entry->link);
    if (!mu_lane_uses_nccl(lane) || !gpu->nccl.quirks.registers)
        return MUSTER_OK;
    return MU_NCCL(&gpu->nccl, ncclCommRegister, lane->comm.working, data, bytes, &entry->handle);
}

static muster_status remove_entry(mu_gpu *gpu, registration *entry, bool deregister) {
    void *handle = entry->handle;
    const mu_lane *lane = gpu->collective_lane;
    mu_list_remove(&entry->link);
    free(entry);
    if (!handle || !deregister)
        return MUSTER_OK;
    return MU_NCCL(&gpu->nccl, ncclCommDeregister, lane->comm.working, handle);
}

static muster_status remove_buffer(mu_lane *lane, void *data, size_t bytes) {
    (void)bytes;
    registration *entry = find(lane->gpu, data);
    if (!entry)
        return mu_error(MUSTER_ERR_INVALID, "the buffer at %p is not registered", data);
    return remove_entry(lane->gpu, entry, true);
}

void mu_registrations_clear(mu_gpu *gpu, bool deregister) {
    MU_LIST_EACH(node, &gpu->registrations)
        remove_entry(gpu, MU_CONTAINER(node, registration, link), deregister);
}

/* Forming, and whatever keeps the lane busy, have deadlines that fail the group. */
static muster_status claim_collective_lane(mu_gpu *gpu, mu_lane **lane) {
    MU_TRY(mu_lane_get(gpu, MU_LANE_COLLECTIVE, 0, lane));
    for (;; mu_sleep_until(mu_now() + 200 * MU_US)) {
        mu_ledger_lock(gpu->ledger);
        bool stopping = gpu->stopping;
        bool claimed = !stopping && (*lane)->state == MU_LANE_READY && !(*lane)->busy;
        (*lane)->busy |= claimed;
        mu_ledger_unlock(gpu->ledger);
        if (claimed || stopping)
            return claimed ? MUSTER_OK : mu_ledger_report(gpu->ledger, NULL);
    }
}

static muster_status change(mu_gpu *gpu, muster_status (*act)(mu_lane *, void *, size_t),
                            void *data, size_t bytes) {
    mu_lane *lane = NULL;
    bool pushed = false;
    MU_TRY(claim_collective_lane(gpu, &lane));
    muster_status status = mu_cuda_enter(&gpu->cuda, &pushed);
    if (status == MUSTER_OK)
        status = act(lane, data, bytes);
    mu_cuda_leave(&gpu->cuda, pushed);
    mu_ledger_lock(gpu->ledger);
    mu_lane_leave(lane);
    mu_ledger_unlock(gpu->ledger);
    if (status == MUSTER_OK || status == MUSTER_ERR_INVALID)
        return status;
    return mu_ledger_fail_here(gpu->ledger, status);
}

muster_status mu_gpu_register(mu_gpu *gpu, void *data, size_t bytes) {
    return change(gpu, add, data, bytes);
}

muster_status mu_gpu_deregister(mu_gpu *gpu, void *data) {
    return change(gpu, remove_buffer, data, 0);
}

static muster_status read_back(const mu_cuda *cuda, mu_stream *stream, const void *data, void *copy,
                               size_t bytes) {
    mu_capture capture;
    MU_TRY(mu_cuda_get_capture(cuda, stream, &capture));
    if (capture.graph)
        return mu_error(MUSTER_ERR_UNSUPPORTED, "a stream that is being captured cannot be read");
    if (bytes > 0)
        MU_TRY(mu_cuda_check_memory(cuda, data));
    MU_TRY(mu_cuda_copy(cuda, copy, data, bytes, stream));
    return MU_CUDA(cuda, cuStreamSynchronize, stream);
}

muster_status mu_gpu_read(mu_gpu *gpu, void *stream, const void *data, void *copy, size_t bytes) {
    bool pushed = false;
    MU_TRY(mu_gpu_need_context(gpu));
    MU_TRY(mu_cuda_enter(&gpu->cuda, &pushed));
    int mode = mu_cuda_relax(&gpu->cuda);
    muster_status status = read_back(&gpu->cuda, stream, data, copy, bytes);
    mu_cuda_restore_mode(&gpu->cuda, mode);
    mu_cuda_leave(&gpu->cuda, pushed);
    return status;
}
