/* The memory of muster_alloc: one sparse memfd for the process, which its peers on the machine map
 * whole and read-only. It stays mapped for good, so that no read of it can ever fault. */
#ifndef MU_HOST_HEAP_HEAP_H
#define MU_HOST_HEAP_HEAP_H

#include "host/shm/handout.h"

#include <stdatomic.h>

typedef struct mu_heap_extent {
    char *base;
    _Atomic size_t bytes; /* 0 until the first allocation; set last */
} mu_heap_extent;

extern mu_heap_extent mu_heap;

#define MU_NOT_IN_HEAP UINT64_MAX

/* Where the bytes lie in the heap, or MU_NOT_IN_HEAP. */
static inline uint64_t mu_heap_offset(const void *data, size_t bytes) {
    size_t size = mu_heap.bytes;
    if (size == 0 || bytes > size || (uintptr_t)data - (uintptr_t)mu_heap.base > size - bytes)
        return MU_NOT_IN_HEAP;
    return (uintptr_t)data - (uintptr_t)mu_heap.base;
}

muster_status mu_heap_allocate(size_t bytes, void **data);
/* How far the allocation that starts there reaches; 0 if none does. */
size_t mu_heap_reach(const void *data);
void mu_heap_free(void *data);

/* From the first of these until the last, a thread hands the heap to whoever has the invitation.
 * The heap must exist. */
muster_status mu_heap_begin_sharing(mu_invitation *invitation);
void mu_heap_end_sharing(void);

#endif
