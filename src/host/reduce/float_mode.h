/* A caller may flush denormals, round another way or trap; a reduction must do none of these. The
 * arithmetic between enter and leave must be in functions that the compiler cannot inline. */
#ifndef MU_HOST_REDUCE_FLOAT_MODE_H
#define MU_HOST_REDUCE_FLOAT_MODE_H

#include "base/compiler.h"

#include <stdint.h>

#if defined(__x86_64__)

enum { MU_FLOAT_MODE_DEFAULT = 0x1f80, MU_FLOAT_STATUS_FLAGS = 0x3f };

static inline uint64_t mu_float_mode_get(void) {
    uint32_t mode;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    return mode;
}

static inline void mu_float_mode_set(uint64_t mode) {
    uint32_t word = (uint32_t)mode;
    __asm__ volatile("ldmxcsr %0" : : "m"(word) : "memory");
}

#elif defined(__aarch64__)

enum { MU_FLOAT_MODE_DEFAULT = 0, MU_FLOAT_STATUS_FLAGS = 0 };

static inline uint64_t mu_float_mode_get(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void mu_float_mode_set(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#else
#error "muster supports x86-64 and aarch64"
#endif

static inline int mu_float_mode_is_default(uint64_t mode) {
    return (mode & ~(uint64_t)MU_FLOAT_STATUS_FLAGS) == MU_FLOAT_MODE_DEFAULT;
}

/* Returns the caller's mode. */
static inline uint64_t mu_float_mode_enter(void) {
    uint64_t mode = mu_float_mode_get();
    if (MU_UNLIKELY(!mu_float_mode_is_default(mode)))
        mu_float_mode_set(MU_FLOAT_MODE_DEFAULT);
    return mode;
}

static inline void mu_float_mode_leave(uint64_t mode) {
    if (MU_UNLIKELY(!mu_float_mode_is_default(mode)))
        mu_float_mode_set(mode);
}

#endif
