/* Compiler and processor features that C11 has no name for. */
#ifndef MU_BASE_COMPILER_H
#define MU_BASE_COMPILER_H

#include <stddef.h>

#define MU_CACHE_LINE 64
#define MU_PRINTF(format_index, first_argument) \
    __attribute__((format(printf, format_index, first_argument)))
#define MU_COLD __attribute__((cold, noinline))
#define MU_ALWAYS_INLINE inline __attribute__((always_inline))
#define MU_NEVER_INLINE __attribute__((noinline))
#define MU_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define MU_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define MU_LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define MU_MIN(a, b) ((a) < (b) ? (a) : (b))
#define MU_MAX(a, b) ((a) > (b) ? (a) : (b))
#define MU_CONTAINER(pointer, type, member) \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define MU_KIB ((size_t)1 << 10)
#define MU_MIB ((size_t)1 << 20)

static inline size_t mu_round_up(size_t value, size_t unit) {
    return (value + unit - 1) / unit * unit;
}

static inline void mu_prefetch_for_write(const void *line) {
#if defined(__x86_64__)
    /* Compilers emit it only under a flag, though processors that lack it ignore it. */
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
}

static inline void mu_cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
