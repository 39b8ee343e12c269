/* The ops, on vectors. */
#ifndef MU_HOST_REDUCE_ARITHMETIC_H
#define MU_HOST_REDUCE_ARITHMETIC_H

#include "host/reduce/vector.h"

#define OPERATION(name, lanes, result)              \
    PASSED vector name(vector left, vector right) { \
        lanes a = (lanes)left, b = (lanes)right;    \
        return (vector)(result);                    \
    }

/* Signed integers use the unsigned forms, which wrap to the same bits. */
#define SUM_AND_PRODUCT(type)               \
    OPERATION(sum_##type, type##v, (a + b)) \
    OPERATION(prod_##type, type##v, (a * b))

#define INTEGER_EXTREMES(type)                          \
    OPERATION(min_##type, type##v, CHOOSE(a < b, a, b)) \
    OPERATION(max_##type, type##v, CHOOSE(a > b, a, b))

/* Where neither is less, min is the OR of both: -0 for zeros of both signs, and a NaN if either is
 * one. Dividing by a power of two is an exact multiplication, which is much quicker. */
#define FLOAT_OPERATIONS(type, scalar)                                                     \
    OPERATION(min_##type, type##v, (left & ~(vector)(b < a)) | (right & ~(vector)(a < b))) \
    OPERATION(max_##type, type##v, -(type##v)min_##type((vector)-a, (vector)-b))           \
    PASSED vector divide_##type(vector sum, int divisor) {                                 \
        if (divisor & (divisor - 1))                                                       \
            return (vector)((type##v)sum / (scalar)divisor);                               \
        return (vector)((type##v)sum * (1 / (scalar)divisor));                             \
    }

/* NOLINTBEGIN(misc-redundant-expression): only a NaN differs from itself */
SUM_AND_PRODUCT(u8)
SUM_AND_PRODUCT(u16)
SUM_AND_PRODUCT(u32)
SUM_AND_PRODUCT(u64)
SUM_AND_PRODUCT(f32)
SUM_AND_PRODUCT(f64)
INTEGER_EXTREMES(i8)
INTEGER_EXTREMES(u8)
INTEGER_EXTREMES(i16)
INTEGER_EXTREMES(i32)
INTEGER_EXTREMES(u32)
INTEGER_EXTREMES(i64)
INTEGER_EXTREMES(u64)
FLOAT_OPERATIONS(f32, float)
FLOAT_OPERATIONS(f64, double)
OPERATION(and_bits, vector, (a & b))
OPERATION(or_bits, vector, (a | b))
OPERATION(xor_bits, vector, (a ^ b))

/* Which NaN an instruction gives depends on the processor and on the order of its operands. */
INLINE vector canonical_f32(vector value) {
    return CHOOSE((f32v)value != (f32v)value, splat(0x7fc00000), value);
}

INLINE vector canonical_f64(vector value) {
    return CHOOSE((f64v)value != (f64v)value, (u64v){0} + (UINT64_C(0x7ff8) << 48), value);
}
/* NOLINTEND(misc-redundant-expression) */

#endif
