/* Device memory is the host's, so the sanitizers watch over it. Large allocations are files in
 * memory instead, which other processes can map. */
#include "stand_in/cuda/device.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { JUNK = 0xd7, HOST_MEMORY = 1, DEVICE_MEMORY = 2 };

mu_list allocations = {&allocations, &allocations};

static allocation *find_byte(const void *data) {
    MU_LIST_EACH(node, &allocations) {
        allocation *block = MU_CONTAINER(node, allocation, link);
        size_t offset = (uintptr_t)data - (uintptr_t)block->data;
        if (offset < block->bytes)
            return block;
    }
    return NULL;
}

allocation *memory_find(const void *data, size_t bytes) {
    allocation *first = find_byte(data);
    for (const allocation *block = first;
         block && block->data + block->bytes < (const char *)data + bytes;) {
        block = find_byte(block->data + block->bytes);
        if (!block || !first->reservation || block->reservation != first->reservation)
            return NULL;
    }
    return first;
}

allocation *memory_add(int kind, char *data, size_t bytes) {
    static uint64_t ids_given;
    allocation *block = stand_in_alloc(sizeof *block);
    *block = (allocation){.kind = kind, .data = data, .bytes = bytes, .id = ++ids_given, .fd = -1};
    block->device = stand_in_device();
    mu_list_append(&allocations, &block->link);
    stand_in.live_objects++;
    return block;
}

void memory_forget(allocation *block) {
    mu_list_remove(&block->link);
    free(block);
    stand_in.live_objects--;
}

static void *map_new_file(size_t bytes, int *fd) {
    *fd = memfd_create("stand-in", MFD_CLOEXEC);
    if (*fd < 0 || ftruncate(*fd, (off_t)bytes))
        stand_in_die("no file can be made for device memory");
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    return data == MAP_FAILED ? NULL : data;
}

static int allocate(void **data, size_t bytes, int kind) {
    size_t largest_small = stand_in_setting("STAND_IN_SMALL_BYTES", MU_MIB);
    int fd = -1;
    if (bytes == 0)
        return MU_CUDA_INVALID_VALUE;
    *data = kind == ON_DEVICE && bytes > largest_small ? map_new_file(bytes, &fd) : malloc(bytes);
    if (!*data)
        return OUT_OF_MEMORY;
    /* Touching all of a large file would take longer than most tests. */
    memset(*data, JUNK, fd < 0 ? bytes : MU_MIN(bytes, 64 * MU_KIB));
    memory_add(kind, *data, bytes)->fd = fd;
    return MU_CUDA_SUCCESS;
}

void memory_free(void *data) {
    allocation *block = memory_find(data, 0);
    if (!block || block->data != data || block->kind >= REGISTERED)
        stand_in_die("memory was freed that was not allocated");
    if (block->fd < 0) {
        free(data);
    } else {
        munmap(data, block->bytes);
        close(block->fd);
    }
    memory_forget(block);
}

static int allocate_outside_capture(void **data, size_t bytes, int kind) {
    int result = capture_check_safe();
    return result == MU_CUDA_SUCCESS ? allocate(data, bytes, kind) : result;
}

int cuMemAlloc_v2(void **data, size_t bytes) {
    BEGIN_CALL();
    return device_unlock(allocate_outside_capture(data, bytes, ON_DEVICE));
}

int cuMemHostAlloc(void **data, size_t bytes, unsigned flags) {
    (void)flags;
    BEGIN_CALL();
    return device_unlock(allocate_outside_capture(data, bytes, PINNED));
}

int cuMemFree_v2(void *data) {
    device_lock();
    device_quiesce();
    memory_free(data);
    return device_unlock(RELEASED());
}

int cuMemFreeHost(void *data) {
    return cuMemFree_v2(data);
}

int cuMemAllocAsync(void **data, size_t bytes, mu_stream *stream) {
    (void)stream;
    BEGIN_CALL();
    return device_unlock(allocate(data, bytes, POOLED));
}

int cuMemFreeAsync(void *data, mu_stream *stream) {
    device_lock();
    mu_cuda_graph *graph = device_resolve(stream)->graph;
    if (graph)
        graph_own(graph, memory_free, data);
    else
        device_queue(stream, (command){.kind = FREE, .to = data});
    return device_unlock(RELEASED());
}

static bool is_device_memory(const allocation *block) {
    return block->kind == ON_DEVICE || block->kind == POOLED ||
           (block->kind == CHUNK && !block->chunk->is_foreign);
}

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    BEGIN_CALL();
    int64_t left = STAND_IN_DEVICE_BYTES - stand_in_get_node()->device_bytes[stand_in_device()];
    MU_LIST_EACH(node, &allocations) {
        const allocation *block = MU_CONTAINER(node, allocation, link);
        left -= is_device_memory(block) && block->device == stand_in_device() ? block->bytes : 0;
    }
    *available = MU_MAX(left, 0);
    *total = STAND_IN_DEVICE_BYTES;
    return device_unlock(MU_CUDA_SUCCESS);
}

void stand_in_check_memory(const void *data, size_t bytes, int device) {
    if (bytes == 0)
        return;
    device_lock();
    const allocation *block = memory_find(data, bytes);
    if (!block)
        stand_in_die("a kernel reaches outside the memory that CUDA knows");
    if (is_device_memory(block) && block->device != device)
        stand_in_die("a kernel is for one device, and its buffer is on another");
    device_unlock(0);
}

static int memory_type(const allocation *block) {
    if (!block->data)
        return 0;
    return block->kind == PINNED || block->kind == REGISTERED ? HOST_MEMORY : DEVICE_MEMORY;
}

static void write_attribute(void *value, int attribute, const allocation *block) {
    if (attribute == MU_CUDA_POINTER_MEMORY_TYPE)
        *(int *)value = memory_type(block);
    else if (attribute == MU_CUDA_POINTER_IS_MANAGED)
        *(bool *)value = false;
    else if (attribute == MU_CUDA_POINTER_BUFFER_ID)
        *(uint64_t *)value = block->reservation ? 1 : block->id; /* promised only of allocations */
    else if (attribute == MU_CUDA_POINTER_RANGE_START)
        *(char **)value = block->reservation ? block->reservation->data : block->data;
    else if (attribute == MU_CUDA_POINTER_RANGE_SIZE)
        *(size_t *)value = block->reservation ? block->reservation->bytes : block->bytes;
    else if (attribute == MU_CUDA_POINTER_HANDLE_TYPES)
        *(uint64_t *)value =
            block->chunk && block->chunk->is_exportable ? MU_CUDA_HANDLE_IS_DESCRIPTOR : 0;
    else if (attribute == MU_CUDA_POINTER_DEVICE_ORDINAL)
        *(int *)value = block->device;
    else if (attribute == MU_CUDA_POINTER_IS_IPC_CAPABLE)
        *(bool *)value = block->data && block->kind == ON_DEVICE;
    else
        stand_in_die("it does not know this attribute of a pointer");
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **values, const void *pointer) {
    static const allocation none = {.device = -2};
    BEGIN_CALL();
    const allocation *block = memory_find(pointer, 0);
    for (unsigned i = 0; i < count; i++)
        write_attribute(values[i], attributes[i], block ? block : &none);
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuMemGetAddressRange_v2(void **base, size_t *bytes, const void *pointer) {
    BEGIN_CALL();
    const allocation *block = memory_find(pointer, 0);
    if (!block)
        return device_unlock(NOT_FOUND);
    *base = block->data;
    *bytes = block->bytes;
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuMemcpyAsync(void *to, const void *from, size_t bytes, mu_stream *stream) {
    BEGIN_CALL();
    if ((memory_find(to, 0) && !memory_find(to, bytes)) ||
        (memory_find(from, 0) && !memory_find(from, bytes)))
        return device_unlock(MU_CUDA_INVALID_VALUE);
    device_queue(stream, (command){.kind = COPY, .to = to, .from = from, .size = bytes});
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuMemcpyHtoD_v2(void *to, const void *from, size_t bytes) {
    BEGIN_CALL();
    device_await(NULL, true);
    if (bytes > 0)
        memcpy(to, from, bytes);
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes) {
    return cuMemcpyHtoD_v2(to, from, bytes);
}
