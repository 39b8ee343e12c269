/* Device memory is the host's, so the sanitizers watch over it. */
#include "stand_in/cuda/device.h"

#include <stdlib.h>
#include <string.h>

enum { JUNK = 0xd7, DEVICE_MEMORY = 2 };

typedef struct allocation {
    mu_list link;
    char *data;
    size_t bytes;
} allocation;

static mu_list allocations = {&allocations, &allocations};

static allocation *find(const void *pointer) {
    MU_LIST_EACH(node, &allocations) {
        allocation *block = MU_CONTAINER(node, allocation, link);
        if ((uintptr_t)pointer - (uintptr_t)block->data < block->bytes)
            return block;
    }
    return NULL;
}

static int allocate(void **data, size_t bytes) {
    if (bytes == 0)
        return MU_CUDA_INVALID_VALUE;
    *data = malloc(bytes);
    if (!*data)
        return OUT_OF_MEMORY;
    allocation *block = stand_in_alloc(sizeof *block);
    block->data = memset(*data, JUNK, bytes);
    block->bytes = bytes;
    mu_list_append(&allocations, &block->link);
    stand_in.live_objects++;
    return MU_CUDA_SUCCESS;
}

void memory_free(void *data) {
    allocation *block = find(data);
    if (!block || block->data != data)
        stand_in_die("memory was freed that was not allocated");
    mu_list_remove(&block->link);
    free(block->data);
    free(block);
    stand_in.live_objects--;
}

static int allocate_outside_capture(void **data, size_t bytes) {
    int result = capture_check_safe();
    return result == MU_CUDA_SUCCESS ? allocate(data, bytes) : result;
}

int cuMemAlloc_v2(void **data, size_t bytes) {
    BEGIN_CALL();
    return device_unlock(allocate_outside_capture(data, bytes));
}

int cuMemHostAlloc(void **data, size_t bytes, unsigned flags) {
    (void)flags;
    BEGIN_CALL();
    return device_unlock(allocate_outside_capture(data, bytes));
}

int cuMemFree_v2(void *data) {
    device_lock();
    device_await(NULL, false);
    memory_free(data);
    return device_unlock(RELEASED());
}

int cuMemFreeHost(void *data) {
    return cuMemFree_v2(data);
}

int cuMemAllocAsync(void **data, size_t bytes, mu_stream *stream) {
    (void)stream;
    BEGIN_CALL();
    return device_unlock(allocate(data, bytes));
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

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    *available = *total = 4096 * MU_MIB;
    return RELEASED();
}

int cuPointerGetAttribute(void *value, int attribute, const void *pointer) {
    BEGIN_CALL();
    *(int *)value = DEVICE_MEMORY;
    bool known = attribute == MU_CUDA_POINTER_MEMORY_TYPE && find(pointer);
    return device_unlock(known ? MU_CUDA_SUCCESS : MU_CUDA_INVALID_VALUE);
}

int cuMemcpyAsync(void *to, const void *from, size_t bytes, mu_stream *stream) {
    BEGIN_CALL();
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
