#include "gpu/registrations.h"

#include "base/hash.h"

#include <stdlib.h>

/* Only whoever is inside the collective lane changes the list, and does so with the lock. */
typedef struct registration {
    mu_list link;
    void *data;
    size_t bytes;
    void *handle; /* NULL where the transport has nothing to register with */
} registration;

static registration *find(mu_gpu *gpu, const void *data) {
    MU_LIST_EACH(node, &gpu->registrations) {
        if (MU_CONTAINER(node, registration, link)->data == data)
            return MU_CONTAINER(node, registration, link);
    }
    return NULL;
}

static void set_handle(mu_gpu *gpu, registration *entry, void *handle) {
    mu_ledger_lock(gpu->ledger);
    gpu->registered += (handle != NULL) - (entry->handle != NULL);
    entry->handle = handle;
    mu_ledger_unlock(gpu->ledger);
}

static muster_status tell_transport(mu_lane *lane, registration *entry) {
    const mu_transport *transport = mu_lane_transport(lane);
    void *handle = NULL;
    if (!mu_lane_has_peers(lane) || !transport->register_buffer)
        return MUSTER_OK;
    MU_TRY(transport->register_buffer(lane, entry->data, entry->bytes, &handle));
    set_handle(lane->gpu, entry, handle);
    return MUSTER_OK;
}

muster_status mu_registrations_add(mu_lane *lane, void *data, size_t bytes) {
    mu_gpu *gpu = lane->gpu;
    MU_TRY(mu_gpu_refuse_suspended(gpu));
    if (find(gpu, data))
        return mu_error(MUSTER_ERR_INVALID, "the buffer at %p is registered already", data);
    MU_TRY(mu_cuda_check_memory(&gpu->cuda, data, true));
    registration *entry = calloc(1, sizeof *entry);
    if (!entry)
        return mu_out_of_memory();
    entry->data = data;
    entry->bytes = bytes;
    mu_ledger_lock(gpu->ledger);
    mu_list_append(&gpu->registrations, &entry->link);
    mu_ledger_unlock(gpu->ledger);
    return tell_transport(lane, entry);
}

static muster_status remove_entry(mu_gpu *gpu, registration *entry, bool deregister) {
    void *handle = entry->handle;
    mu_lane *lane = gpu->collective_lane;
    mu_ledger_lock(gpu->ledger);
    mu_list_remove(&entry->link);
    gpu->registered -= handle != NULL;
    mu_ledger_unlock(gpu->ledger);
    free(entry);
    if (!handle || !deregister)
        return MUSTER_OK;
    return mu_lane_transport(lane)->deregister_buffer(lane, handle);
}

muster_status mu_registrations_remove(mu_lane *lane, void *data) {
    registration *entry = find(lane->gpu, data);
    if (!entry)
        return mu_error(MUSTER_ERR_INVALID, "the buffer at %p is not registered", data);
    return remove_entry(lane->gpu, entry, true);
}

muster_status mu_registrations_suspend(mu_lane *lane) {
    MU_LIST_EACH(node, &lane->gpu->registrations) {
        registration *entry = MU_CONTAINER(node, registration, link);
        void *handle = entry->handle;
        set_handle(lane->gpu, entry, NULL);
        if (handle)
            MU_TRY(mu_lane_transport(lane)->deregister_buffer(lane, handle));
    }
    return MUSTER_OK;
}

muster_status mu_registrations_resume(mu_lane *lane) {
    MU_LIST_EACH(node, &lane->gpu->registrations) {
        registration *entry = MU_CONTAINER(node, registration, link);
        if (mu_cuda_check_memory(&lane->gpu->cuda, entry->data, true) != MUSTER_OK)
            return mu_error(MUSTER_ERR_DEVICE,
                            "the registered buffer at %p was freed while the group was suspended; "
                            "deregister it first",
                            entry->data);
        MU_TRY(tell_transport(lane, entry));
    }
    return MUSTER_OK;
}

void mu_registrations_clear(mu_gpu *gpu, bool deregister) {
    MU_LIST_EACH(node, &gpu->registrations)
        remove_entry(gpu, MU_CONTAINER(node, registration, link), deregister);
}

static void sign_buffer(mu_gpu *gpu, mu_signature *signature, const char *data, size_t bytes,
                        int flag, bool with_offset) {
    MU_LIST_EACH(node, &gpu->registrations) {
        const registration *known = MU_CONTAINER(node, registration, link);
        size_t offset = (uintptr_t)data - (uintptr_t)known->data;
        if (!known->handle || offset >= known->bytes || bytes > known->bytes - offset)
            continue;
        signature->flags |= flag;
        if (with_offset)
            signature->digest = mu_hash_word(signature->digest, offset);
        return;
    }
}

/* NCCL leaves it undefined if only some ranks pass registered memory. Its multicast, which rooted
 * collectives do not use, also needs equal offsets; a rank's own block of a call in place follows
 * from the whole. Transfers, and what is made of them, register each end by itself. */
void mu_registrations_sign(mu_gpu *gpu, mu_op *entry) {
    mu_signature *signature = &entry->signature;
    const mu_kind_info *kind = &mu_kinds[signature->kind];
    if (!kind->collective || mu_is_made_of_transfers(signature->kind) ||
        (signature->flags & MU_UNEVEN))
        return;
    size_t in_bytes = mu_op_in_bytes(entry);
    size_t out_bytes = mu_op_out_bytes(entry);
    bool multicasts = !mu_kind_is_rooted(signature->kind);
    bool in_is_part =
        in_bytes < out_bytes && (uintptr_t)entry->in - (uintptr_t)entry->out < out_bytes;
    bool out_is_part =
        out_bytes < in_bytes && (uintptr_t)entry->out - (uintptr_t)entry->in < in_bytes;
    mu_ledger_lock(gpu->ledger);
    if (!kind->in.root_only)
        sign_buffer(gpu, signature, entry->in, in_bytes, MU_REGISTERED_IN,
                    multicasts && !in_is_part);
    if (!kind->out.root_only)
        sign_buffer(gpu, signature, entry->out, out_bytes, MU_REGISTERED_OUT,
                    multicasts && !out_is_part);
    mu_ledger_unlock(gpu->ledger);
}
