/* Vectors of one instruction set. The including file defines VECTOR_BYTES and TARGET, the attribute
 * that lets a function use the set. */
#ifndef MU_HOST_REDUCE_VECTOR_H
#define MU_HOST_REDUCE_VECTOR_H

#include "host/reduce/kernels.h"

/* Checks on each pointer in these loops would double the time to compile a sanitized build. The
 * address sanitizer still sees every access. */
#define PLAIN_POINTERS no_sanitize("null", "alignment", "pointer-overflow", "object-size")
#define INLINE static inline TARGET __attribute__((always_inline, PLAIN_POINTERS))
/* For functions that are passed to a loop, whose inlining at -O0 and -Og cannot be demanded. */
#define PASSED static inline TARGET __attribute__((PLAIN_POINTERS))

typedef int8_t i8v __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t u8v __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t i16v __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t u16v __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t i32v __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t u32v __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t i64v __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t u64v __attribute__((vector_size(VECTOR_BYTES)));
typedef float f32v __attribute__((vector_size(VECTOR_BYTES)));
typedef double f64v __attribute__((vector_size(VECTOR_BYTES)));

/* Elements of whatever type. */
typedef u32v vector;
typedef vector unaligned_vector __attribute__((aligned(1), may_alias));

enum { LANES = VECTOR_BYTES / sizeof(float) };

/* As many small floats as a vector has f32 lanes. */
typedef uint16_t halves __attribute__((vector_size(LANES * 2), aligned(1), may_alias));
typedef uint8_t quarters __attribute__((vector_size(LANES), aligned(1), may_alias));

/* The accumulators for one vector of elements. Only the 16-bit floats need the second. */
typedef struct totals {
    vector first;
    vector second;
} totals;

INLINE vector load(const void *from) {
    return *(const unaligned_vector *)from;
}

INLINE void store(void *to, vector value) {
    *(unaligned_vector *)to = value;
}

INLINE vector splat(uint32_t value) {
    return (vector){0} + value;
}

/* `mask` is the result of a comparison. */
#define CHOOSE(mask, yes, no) (((vector)(mask) & (vector)(yes)) | (~(vector)(mask) & (vector)(no)))

/* ---- What each set provides ---- */

/* `to` is aligned. */
INLINE void store_streaming(void *to, vector value);
/* Not zero if there is one. */
INLINE unsigned any_f32_nan(vector a, vector b);
INLINE unsigned any_f64_nan(vector a, vector b);
INLINE vector widen_f16(halves elements);
INLINE halves narrow_f16(vector values);
INLINE vector join_halves(halves lower, halves upper);
/* The even 16-bit lanes of one vector and the odd ones of another. */
INLINE vector interleave(vector even, vector odd);
INLINE u16v subtract_or_zero(u16v from, u16v amount);

#endif
