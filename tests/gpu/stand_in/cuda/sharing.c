/* Memory that crosses processes: IPC handles, and registered host memory. As on a real GPU, a
 * mapping keeps its memory when the exporter frees it or dies. */
#include "stand_in/cuda/device.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct origin {
    int64_t pid;
    int64_t fd;
    uint64_t inode;
    const char *base;
    size_t bytes;
} origin;

static origin origin_of(const mu_ipc_handle *handle) {
    origin source;
    memcpy(&source, handle, sizeof source);
    return source;
}

int cuIpcGetMemHandle(mu_ipc_handle *handle, const void *base) {
    struct stat file;
    BEGIN_CALL();
    const allocation *block = memory_find(base, 0);
    if (!block || block->kind != ON_DEVICE || block->data != base)
        return device_unlock(MU_CUDA_INVALID_VALUE);
    if (block->fd < 0 || fstat(block->fd, &file))
        stand_in_die("a small allocation was exported, and with it its neighbours");
    origin source = {getpid(), block->fd, file.st_ino, block->data, block->bytes};
    *handle = (mu_ipc_handle){{0}};
    memcpy(handle, &source, sizeof source);
    return device_unlock(MU_CUDA_SUCCESS);
}

/* An import whose exporter had it at some of the same addresses. */
static allocation *find_overlap(origin wanted) {
    MU_LIST_EACH(node, &allocations) {
        allocation *block = MU_CONTAINER(node, allocation, link);
        origin source = origin_of(&block->handle);
        if (block->kind == IMPORTED && source.pid == wanted.pid &&
            source.base < wanted.base + wanted.bytes && wanted.base < source.base + source.bytes)
            return block;
    }
    return NULL;
}

/* Read-only, since muster promises not to write to a peer's memory. */
static char *map_origin(origin source) {
    char path[64];
    struct stat file;
    void *data = MAP_FAILED;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)source.pid, (int)source.fd);
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd >= 0 && !fstat(fd, &file) && file.st_ino == source.inode)
        data = mmap(NULL, source.bytes, PROT_READ, MAP_SHARED, fd, 0);
    if (fd >= 0)
        close(fd);
    return data == MAP_FAILED ? NULL : data;
}

static int open_handle(void **base, const mu_ipc_handle *handle) {
    origin source = origin_of(handle);
    allocation *block = find_overlap(source);
    if (source.pid == getpid())
        return INVALID_CONTEXT;
    if (block && memcmp(&block->handle, handle, sizeof *handle) != 0)
        return MU_CUDA_ALREADY_MAPPED;
    if (!block) {
        char *data = map_origin(source);
        if (!data)
            return INVALID_HANDLE;
        block = memory_add(IMPORTED, data, source.bytes);
        block->handle = *handle;
        stand_in.mappings++;
        stand_in.mappings_made++;
    }
    block->opens++;
    *base = block->data;
    return MU_CUDA_SUCCESS;
}

int cuIpcOpenMemHandle_v2(void **base, mu_ipc_handle handle, unsigned flags) {
    if (flags != MU_CUDA_IPC_LAZY_PEER_ACCESS)
        return MU_CUDA_INVALID_VALUE;
    BEGIN_CALL();
    int result = capture_check_safe();
    return device_unlock(result == MU_CUDA_SUCCESS ? open_handle(base, &handle) : result);
}

int cuIpcCloseMemHandle(void *base) {
    device_lock();
    capture_check_safe();
    device_quiesce();
    allocation *block = memory_find(base, 0);
    if (!block || block->kind != IMPORTED || block->data != base)
        stand_in_die("a mapping was closed that was not open");
    if (--block->opens == 0) {
        munmap(base, block->bytes);
        memory_forget(block);
        stand_in.mappings--;
    }
    return device_unlock(RELEASED());
}

int stand_in_mappings(void) {
    return stand_in.mappings;
}

static allocation *find_registered(const void *host_data) {
    MU_LIST_EACH(node, &allocations) {
        if (MU_CONTAINER(node, allocation, link)->host_data == host_data)
            return MU_CONTAINER(node, allocation, link);
    }
    return NULL;
}

/* The device gets an address of its own, as it does on some systems. ThreadSanitizer cannot follow
 * that. */
static char *map_again(void *data, size_t bytes) {
#ifdef __SANITIZE_THREAD__
    (void)bytes;
    return data;
#else
    void *again = mremap(data, 0, bytes, MREMAP_MAYMOVE);
    return again == MAP_FAILED ? data : again;
#endif
}

int cuMemHostRegister_v2(void *data, size_t bytes, unsigned flags) {
    BEGIN_CALL();
    if (flags != MU_CUDA_HOST_PORTABLE_AND_MAPPED || find_registered(data))
        return device_unlock(MU_CUDA_INVALID_VALUE);
    int result = capture_check_safe();
    if (result == MU_CUDA_SUCCESS)
        memory_add(REGISTERED, map_again(data, bytes), bytes)->host_data = data;
    return device_unlock(result);
}

int cuMemHostGetDevicePointer_v2(void **on_device, void *data, unsigned flags) {
    BEGIN_CALL();
    const allocation *block = find_registered(data);
    if (!block || flags)
        return device_unlock(MU_CUDA_INVALID_VALUE);
    *on_device = block->data;
    return device_unlock(MU_CUDA_SUCCESS);
}

/* The driver does not promise to wait for streams here, so neither does this. */
int cuMemHostUnregister(void *data) {
    device_lock();
    allocation *block = find_registered(data);
    if (!block)
        stand_in_die("memory was unregistered that was not registered");
    if (block->data != data)
        munmap(block->data, block->bytes);
    memory_forget(block);
    return device_unlock(RELEASED());
}
