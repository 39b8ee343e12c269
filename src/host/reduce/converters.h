/* Arrays of half and fp8 types to f32 and back, for reductions in stages. */
#ifndef MU_HOST_REDUCE_CONVERTERS_H
#define MU_HOST_REDUCE_CONVERTERS_H

#include "host/reduce/arithmetic.h"
#include "host/reduce/small_floats.h"

typedef void lane_converter(void *to, const void *from);

/* Each byte becomes the upper one of a 16-bit lane. */
INLINE halves load_quarters(const void *from) {
    return __builtin_convertvector(*(const quarters *)from, halves) << 8;
}

/* Compilers convert well only to half the width, hence the step through `halves`. */
INLINE void store_quarters(void *to, vector lanes) {
    *(quarters *)to = __builtin_convertvector(__builtin_convertvector(lanes, halves), quarters);
}

PASSED void widen_f16_lanes(void *to, const void *from) {
    store(to, widen_f16(*(const halves *)from));
}

PASSED void narrow_f16_lanes(void *to, const void *from) {
    *(halves *)to = narrow_f16(canonical_f32(load(from)));
}

PASSED void widen_bf16_lanes(void *to, const void *from) {
    store(to, __builtin_convertvector(*(const halves *)from, vector) << 16);
}

PASSED void narrow_bf16_lanes(void *to, const void *from) {
    *(halves *)to = __builtin_convertvector(round_off(canonical_f32(load(from)), 16), halves);
}

/* With one more bit of exponent, an e4m3 is an f16 of a 256th of its value. Only NaN's magnitude
 * carries into that bit when it is incremented, which makes it f16's NaN. */
PASSED void widen_e4m3_lanes(void *to, const void *from) {
    halves bits = load_quarters(from);
    halves magnitude = (bits & 0x7f00) >> 1;
    halves scaled = (bits & 0x8000) | ((magnitude + 0x80) & 0x4000) | magnitude;
    store(to, (vector)((f32v)widen_f16(scaled) * 256));
}

PASSED void narrow_e4m3_lanes(void *to, const void *from) {
    store_quarters(to, encode(load(from), E4M3_FORMAT));
}

/* An e5m2 is the upper byte of an f16. */
PASSED void widen_e5m2_lanes(void *to, const void *from) {
    store(to, widen_f16(load_quarters(from)));
}

PASSED void narrow_e5m2_lanes(void *to, const void *from) {
    store_quarters(to, encode(load(from), E5M2_FORMAT));
}

INLINE void convert(char *to, size_t to_size, const char *from, size_t from_size, size_t count,
                    lane_converter *convert_lanes) {
    for (; count >= LANES; count -= LANES, to += LANES * to_size, from += LANES * from_size)
        convert_lanes(to, from);
    if (count > 0) {
        char rest[sizeof(vector)] = {0};
        memcpy(rest, from, count * from_size);
        convert_lanes(rest, rest);
        memcpy(to, rest, count * to_size);
    }
}

#define CONVERTERS(type, size)                                                           \
    static TARGET void widen_##type##_array(void *to, const void *from, size_t count) {  \
        convert(to, sizeof(float), from, size, count, widen_##type##_lanes);             \
    }                                                                                    \
    static TARGET void narrow_##type##_array(void *to, const void *from, size_t count) { \
        convert(to, size, from, sizeof(float), count, narrow_##type##_lanes);            \
    }

CONVERTERS(f16, 2)
CONVERTERS(bf16, 2)
CONVERTERS(e4m3, 1)
CONVERTERS(e5m2, 1)

#endif
