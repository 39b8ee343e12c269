/* Preloaded beside AddressSanitizer, which cannot see what PyTorch's own code does to freed memory.
 * This takes away access to the pages of large freed blocks, so that any code faults on them. */
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SMALLEST_BYTES = 32 << 10 };

int __sanitizer_install_malloc_and_free_hooks(void (*allocated)(const void *, size_t),
                                              void (*freed)(const void *));
int __sanitizer_get_ownership(const void *block);
size_t __sanitizer_get_allocated_size(const void *block);

static uintptr_t page_bytes;

static uintptr_t page_of(uintptr_t address) {
    return address - address % page_bytes;
}

/* A smaller block may get the place of a guarded one. */
static void lift_guard(const void *block, size_t bytes) {
    uintptr_t start = page_of((uintptr_t)block);
    if (bytes >= SMALLEST_BYTES / 2)
        mprotect((void *)start, (uintptr_t)block + bytes - start, PROT_READ | PROT_WRITE);
}

/* Its first page stays, as the allocator may put the next block's header there. */
static void guard(const void *block) {
    size_t bytes = __sanitizer_get_ownership(block) ? __sanitizer_get_allocated_size(block) : 0;
    uintptr_t start = page_of((uintptr_t)block + 2 * page_bytes - 1);
    uintptr_t end = page_of((uintptr_t)block + bytes);
    if (bytes >= SMALLEST_BYTES && start < end)
        mprotect((void *)start, end - start, PROT_NONE);
}

__attribute__((constructor)) static void install(void) {
    page_bytes = sysconf(_SC_PAGESIZE);
    __sanitizer_install_malloc_and_free_hooks(lift_guard, guard);
}
