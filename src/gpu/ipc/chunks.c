/* Sharing CUDA's virtual memory, of which PyTorch's expandable segments are made.
 *
 * Such memory has no IPC handle. It is a reserved range of addresses into which chunks are mapped
 * one by one, and a chunk can be exported only as a descriptor. The owner connects to the reader's
 * inbox, writes a parcel of descriptors and hangs up, without waiting for the reader. That reserves
 * a range of the same size, a mirror, so that a buffer of many chunks is in one piece there too. */
#include "gpu/ipc/state.h"

#include "base/fork.h"
#include "base/hash.h"
#include "base/socket.h"

#include <poll.h>
#include <stdlib.h>

/* For a parcel that is still being written. */
#define PATIENCE_NS MU_SECOND

typedef struct label {
    uint8_t secret[MU_SECRET_SIZE];
    uint64_t owner;
} label;

struct mu_mirror {
    mu_list link;
    const char *reservation;
    size_t bytes;
    char *base;
    size_t chunks;
};

/* ---- Parcels ---- */

static bool send_chunk(const mu_cuda *cuda, int parcel, const mu_chunk *chunk) {
    int fd = -1;
    bool is_sent = MU_CUDA(cuda, cuMemExportToShareableHandle, &fd, chunk->handle,
                           MU_CUDA_HANDLE_IS_DESCRIPTOR, 0) == MUSTER_OK &&
                   mu_socket_send(parcel, chunk, sizeof *chunk, 0, -1) &&
                   mu_unix_send_fd(parcel, fd);
    mu_fd_close(&fd);
    return is_sent;
}

size_t mu_chunks_send(const mu_ipc *ipc, int rank, const mu_chunk *chunks, size_t count) {
    mu_exports *theirs = &ipc->exports[rank];
    label own = {.owner = ipc->gpu->ledger->rank};
    size_t sent = 0;
    memcpy(own.secret, theirs->inbox.secret, sizeof own.secret);
    int parcel = mu_handout_connect(&theirs->inbox);
    if (parcel >= 0 && mu_socket_send(parcel, &own, sizeof own, 0, -1)) {
        while (sent < count && send_chunk(ipc->cuda, parcel, &chunks[sent]))
            sent++;
    }
    mu_fd_close(&parcel);
    theirs->parcels++;
    return sent;
}

static bool read_label(const mu_ipc *ipc, int parcel, label *found) {
    const mu_ledger *ledger = ipc->gpu->ledger;
    return mu_socket_receive(parcel, found, sizeof *found, mu_now() + PATIENCE_NS, -1) &&
           mu_secrets_equal(found->secret, ipc->exports[ledger->rank].inbox.secret,
                            sizeof found->secret);
}

/* -1 at the parcel's end. */
static int read_chunk(int parcel, mu_chunk *chunk) {
    int64_t deadline = mu_now() + PATIENCE_NS;
    return mu_socket_receive(parcel, chunk, sizeof *chunk, deadline, -1) &&
                   mu_socket_wait(parcel, POLLIN, deadline, -1)
               ? mu_unix_receive_fd(parcel)
               : -1;
}

void mu_chunks_receive(const mu_ipc *ipc, int inbox,
                       void (*take)(void *arg, int owner, const mu_chunk *chunk, int fd),
                       void *arg) {
    for (int parcel = 0; (parcel = mu_socket_accept(inbox)) >= 0; mu_fd_close(&parcel)) {
        label found;
        mu_chunk chunk;
        if (!read_label(ipc, parcel, &found))
            continue;
        for (int fd = 0; (fd = read_chunk(parcel, &chunk)) >= 0; mu_fd_close(&fd))
            take(arg, (int)found.owner, &chunk, fd);
    }
}

/* ---- Mirrors ---- */

static muster_status find_or_make_mirror(const mu_cuda *cuda, mu_list *mirrors,
                                         const mu_chunk *chunk, mu_mirror **mirror) {
    MU_LIST_EACH(node, mirrors) {
        *mirror = MU_CONTAINER(node, mu_mirror, link);
        if ((*mirror)->reservation == chunk->reservation &&
            (*mirror)->bytes == chunk->reserved_bytes)
            return MUSTER_OK;
    }
    mu_mirror *made = *mirror = calloc(1, sizeof *made);
    if (!made)
        return mu_out_of_memory();
    *made = (mu_mirror){.reservation = chunk->reservation, .bytes = chunk->reserved_bytes};
    muster_status status =
        MU_CUDA(cuda, cuMemAddressReserve, (void **)&made->base, made->bytes, 0, NULL, 0);
    status == MUSTER_OK ? mu_list_append(mirrors, &made->link) : free(made);
    return status;
}

static void free_if_empty(const mu_cuda *cuda, mu_mirror *mirror) {
    if (mirror->chunks > 0)
        return;
    cuda->cuMemAddressFree(mirror->base, mirror->bytes);
    mu_list_remove(&mirror->link);
    free(mirror);
}

static muster_status map_for_reading(const mu_cuda *cuda, int fd, void *base, size_t bytes) {
    const mu_cuda_access reading = {MU_CUDA_LOCATION_IS_DEVICE, cuda->device, MU_CUDA_MAY_READ};
    uint64_t handle = 0;
    MU_TRY(
        MU_CUDA(cuda, cuMemImportFromShareableHandle, &handle, fd, MU_CUDA_HANDLE_IS_DESCRIPTOR));
    muster_status status = MU_CUDA(cuda, cuMemMap, base, bytes, 0, handle, 0);
    cuda->cuMemRelease(handle); /* a mapping keeps the memory */
    MU_TRY(status);
    status = MU_CUDA(cuda, cuMemSetAccess, base, bytes, &reading, 1);
    if (status != MUSTER_OK)
        cuda->cuMemUnmap(base, bytes);
    return status;
}

muster_status mu_chunk_map(const mu_cuda *cuda, mu_list *mirrors, const mu_chunk *chunk, int fd,
                           mu_mirror **mirror, void **base) {
    MU_TRY(find_or_make_mirror(cuda, mirrors, chunk, mirror));
    *base = (*mirror)->base + chunk->offset;
    muster_status status = map_for_reading(cuda, fd, *base, chunk->bytes);
    (*mirror)->chunks += status == MUSTER_OK;
    free_if_empty(cuda, *mirror);
    return status;
}

void mu_chunk_unmap(const mu_cuda *cuda, mu_mirror *mirror, void *base, size_t bytes) {
    cuda->cuMemUnmap(base, bytes);
    mirror->chunks--;
    free_if_empty(cuda, mirror);
}
