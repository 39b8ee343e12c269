/* The kernels for any processor: the compiler's generic vectors, which become SSE2 or NEON. */
#define VECTOR_BYTES 16
#define TARGET
#include "host/reduce/template.h"

#if defined(__aarch64__)

#include <arm_neon.h>

INLINE vector widen_f16(halves elements) {
    return (vector)vcvt_f32_f16((float16x4_t)elements);
}

INLINE halves narrow_f16(vector values) {
    return (halves)vcvt_f16_f32((float32x4_t)values);
}

#else

/* Calls, because copies of these in every loop would double the time to compile. */
static __attribute__((noinline)) vector decode_f16(vector lanes) {
    return decode(lanes, F16_FORMAT);
}

static __attribute__((noinline)) vector encode_f16(vector values) {
    return encode(values, F16_FORMAT);
}

INLINE vector widen_f16(halves elements) {
    return decode_f16(__builtin_convertvector(elements, vector));
}

INLINE halves narrow_f16(vector values) {
    return __builtin_convertvector(encode_f16(values), halves);
}

#endif

INLINE void store_streaming(void *to, vector value) {
    store(to, value);
}

INLINE bool any_set(u64v mask) {
    return mask[0] | mask[1];
}

/* NOLINTBEGIN(misc-redundant-expression): only a NaN differs from itself */
INLINE unsigned any_f32_nan(vector a, vector b) {
    return any_set((u64v)((f32v)a != (f32v)a) | (u64v)((f32v)b != (f32v)b));
}

INLINE unsigned any_f64_nan(vector a, vector b) {
    return any_set((u64v)((f64v)a != (f64v)a) | (u64v)((f64v)b != (f64v)b));
}
/* NOLINTEND(misc-redundant-expression) */

INLINE vector join_halves(halves lower, halves upper) {
    return (vector)(u64v){(uint64_t)lower, (uint64_t)upper};
}

INLINE vector interleave(vector even, vector odd) {
    return (even & 0xffff) | (odd & 0xffff0000);
}

INLINE u16v subtract_or_zero(u16v from, u16v amount) {
    return (from - amount) & (u16v)(from > amount);
}

const mu_kernel_set *mu_kernels_portable(void) {
    return &kernels;
}
