/* Conversions between f32 and the smaller floats, each of which has a 32-bit lane to itself. */
#ifndef MU_HOST_REDUCE_SMALL_FLOATS_H
#define MU_HOST_REDUCE_SMALL_FLOATS_H

#include "host/reduce/vector.h"

enum { F32_FRACTION_BITS = 23, F32_BIAS = 127, F32_INFINITY = 0x7f800000 };

typedef struct small_float {
    int bits;
    int fraction_bits;
    int bias;
    int first_special; /* the least magnitude that is infinite or NaN */
    int nan;
} small_float;

#define F16_FORMAT ((small_float){16, 10, 15, 0x7c00, 0x7e00})
#define E5M2_FORMAT ((small_float){8, 2, 15, 0x7c, 0x7f})
#define E4M3_FORMAT ((small_float){8, 3, 7, 0x7f, 0x7f})

INLINE vector power_of_two(int exponent) {
    return splat((uint32_t)(exponent + F32_BIAS) << F32_FRACTION_BITS);
}

/* Drops low bits, rounding to nearest even. */
INLINE vector round_off(vector value, int dropped) {
    return (value + ((1u << (dropped - 1)) - 1) + ((value >> dropped) & 1)) >> dropped;
}

/* Bits above the small float's own are ignored. */
INLINE vector decode(vector small, small_float format) {
    i32v magnitude = (i32v)(small & ((1u << (format.bits - 1)) - 1));
    vector sign = small >> (format.bits - 1) << 31;
    vector normal = ((vector)magnitude << (F32_FRACTION_BITS - format.fraction_bits)) +
                    power_of_two(-format.bias);
    f32v denormal = __builtin_convertvector(magnitude, f32v) *
                    (f32v)power_of_two(1 - format.bias - format.fraction_bits);
    vector special = (vector)(magnitude >= format.first_special) & F32_INFINITY;
    return sign | special | CHOOSE(magnitude < (1 << format.fraction_bits), denormal, normal);
}

INLINE vector encode(vector value, small_float format) {
    int dropped = F32_FRACTION_BITS - format.fraction_bits;
    i32v magnitude = (i32v)(value & INT32_MAX);
    vector sign = value >> 31 << (format.bits - 1);
    vector normal = round_off((vector)magnitude - power_of_two(-format.bias), dropped);
    /* The anchor's last bit is worth one denormal step, so the addition does the rounding. */
    vector anchor = power_of_two(1 - format.bias + dropped);
    vector denormal = (vector)((f32v)magnitude + (f32v)anchor) - anchor;
    vector small = CHOOSE(magnitude < (i32v)power_of_two(1 - format.bias), denormal, normal);
    small = CHOOSE((i32v)small > format.first_special, splat(format.first_special), small);
    i32v is_nan = (magnitude > F32_INFINITY) | ((i32v)small == format.nan);
    return CHOOSE(is_nan, splat(format.nan), sign | small);
}

#endif
