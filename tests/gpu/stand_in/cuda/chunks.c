/* Virtual memory. A chunk is a file in memory, and a handle is its number, which the next chunk
 * gets again. As on a real GPU, unmapping does not wait for the streams: whatever still reads it
 * faults. */
#include "stand_in/cuda/device.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_CHUNKS = 512 };

static chunk chunks[MOST_CHUNKS];
static mu_list reservations = {&reservations, &reservations};

static int duplicate(int fd) {
    return fcntl(fd, F_DUPFD_CLOEXEC, 0);
}

static chunk *hold(chunk *held) {
    held->references++;
    stand_in.live_objects++;
    return held;
}

static void drop(chunk *held) {
    if (held->references == 0)
        stand_in_die("a handle was released that was not held");
    if (--held->references == 0)
        close(held->fd);
    stand_in.live_objects--;
}

static uint64_t add_chunk(chunk fresh) {
    for (uint64_t handle = 0; handle < MOST_CHUNKS && fresh.fd >= 0; handle++) {
        if (chunks[handle].references == 0) {
            chunks[handle] = fresh;
            hold(&chunks[handle]);
            return handle;
        }
    }
    stand_in_die("there is no room for another chunk");
}

int cuMemCreate(uint64_t *handle, size_t bytes, const chunk_properties *properties,
                uint64_t flags) {
    BEGIN_CALL();
    int fd = memfd_create("stand-in", MFD_CLOEXEC);
    if (flags || fd < 0 || ftruncate(fd, (off_t)bytes))
        stand_in_die("no file can be made for a chunk");
    *handle = add_chunk((chunk){.fd = fd, .is_exportable = properties->handle_types != 0});
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuMemRetainAllocationHandle(uint64_t *handle, const void *pointer) {
    BEGIN_CALL();
    const allocation *block = memory_find(pointer, 0);
    if (!block || !block->chunk)
        return device_unlock(MU_CUDA_INVALID_VALUE);
    *handle = hold(block->chunk) - chunks;
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuMemExportToShareableHandle(int *fd, uint64_t handle, int type, uint64_t flags) {
    BEGIN_CALL();
    if (type != MU_CUDA_HANDLE_IS_DESCRIPTOR || flags || !chunks[handle].is_exportable)
        return device_unlock(MU_CUDA_INVALID_VALUE);
    *fd = duplicate(chunks[handle].fd);
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuMemImportFromShareableHandle(uint64_t *handle, intptr_t fd, int type) {
    BEGIN_CALL();
    if (type != MU_CUDA_HANDLE_IS_DESCRIPTOR)
        return device_unlock(MU_CUDA_INVALID_VALUE);
    *handle = add_chunk((chunk){.fd = duplicate((int)fd), .is_foreign = true});
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuMemRelease(uint64_t handle) {
    device_lock();
    drop(&chunks[handle]);
    return device_unlock(RELEASED());
}

static void *map_nothing(void *base, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (base ? MAP_FIXED : 0);
    void *data = mmap(base, bytes, PROT_NONE, flags, -1, 0);
    if (data == MAP_FAILED)
        stand_in_die("no addresses can be reserved");
    return data;
}

int cuMemAddressReserve(void **base, size_t bytes, size_t alignment, void *hint, uint64_t flags) {
    if (alignment || hint || flags)
        return MU_CUDA_INVALID_VALUE;
    BEGIN_CALL();
    reservation *made = stand_in_alloc(sizeof *made);
    *made = (reservation){.data = map_nothing(NULL, bytes), .bytes = bytes};
    mu_list_append(&reservations, &made->link);
    stand_in.live_objects++;
    *base = made->data;
    return device_unlock(MU_CUDA_SUCCESS);
}

static reservation *find_reservation(const char *base, size_t bytes) {
    MU_LIST_EACH(node, &reservations) {
        reservation *range = MU_CONTAINER(node, reservation, link);
        if (base >= range->data && base + bytes <= range->data + range->bytes)
            return range;
    }
    stand_in_die("these addresses were not reserved");
}

static bool has_chunk_within(const char *base, size_t bytes) {
    MU_LIST_EACH(node, &allocations) {
        const allocation *block = MU_CONTAINER(node, allocation, link);
        if (block->data < base + bytes && base < block->data + block->bytes)
            return true;
    }
    return false;
}

int cuMemAddressFree(void *base, size_t bytes) {
    device_lock();
    reservation *range = find_reservation(base, bytes);
    if (range->bytes != bytes || has_chunk_within(base, bytes))
        stand_in_die("a reservation was freed in part, or with chunks in it");
    munmap(base, bytes);
    mu_list_remove(&range->link);
    free(range);
    stand_in.live_objects--;
    return device_unlock(RELEASED());
}

int cuMemMap(void *base, size_t bytes, size_t offset, uint64_t handle, uint64_t flags) {
    struct stat file;
    BEGIN_CALL();
    int fd = chunks[handle].fd;
    if (offset || flags || fstat(fd, &file) || (size_t)file.st_size != bytes ||
        has_chunk_within(base, bytes))
        return device_unlock(MU_CUDA_INVALID_VALUE);
    const reservation *range = find_reservation(base, bytes);
    if (mmap(base, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
        stand_in_die("a chunk cannot be mapped");
    allocation *block = memory_add(CHUNK, base, bytes);
    block->reservation = range;
    block->chunk = hold(&chunks[handle]);
    stand_in.mappings += block->chunk->is_foreign;
    stand_in.mappings_made += block->chunk->is_foreign;
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuMemSetAccess(void *base, size_t bytes, const mu_cuda_access *access, size_t count) {
    BEGIN_CALL();
    int protection = PROT_READ | (access->rights == MAY_READ_AND_WRITE ? PROT_WRITE : 0);
    bool is_set = count == 1 && access->location == stand_in_device() && memory_find(base, bytes) &&
                  mprotect(base, bytes, protection) == 0;
    return device_unlock(is_set ? MU_CUDA_SUCCESS : MU_CUDA_INVALID_VALUE);
}

int cuMemUnmap(void *base, size_t bytes) {
    device_lock();
    allocation *block = memory_find(base, 0);
    if (!block || block->kind != CHUNK || block->data != base || block->bytes != bytes)
        stand_in_die("a chunk was unmapped that was not mapped");
    map_nothing(base, bytes);
    stand_in.mappings -= block->chunk->is_foreign;
    drop(block->chunk);
    memory_forget(block);
    return device_unlock(RELEASED());
}
