/* The kernel's conversions between f32 and the bits of the floating types. They need no instruction
 * that an older GPU, or the processor that runs the stand-in, would lack. */
#ifndef MU_GPU_IPC_KERNEL_FLOATS_H
#define MU_GPU_IPC_KERNEL_FLOATS_H

#include "gpu/ipc/kernel/arguments.h"

#ifdef __CUDA__
#define ON_GPU static inline __attribute__((device, always_inline))
#define UNROLLED _Pragma("unroll")
#else
#define ON_GPU static inline
#define UNROLLED
#endif

#define REINTERPRET(name, to, from)                   \
    ON_GPU to name(from given) {                      \
        to same;                                      \
        __builtin_memcpy(&same, &given, sizeof same); \
        return same;                                  \
    }

REINTERPRET(f32_of, float, uint32_t)
REINTERPRET(f64_of, double, uint64_t)
REINTERPRET(bits_of_f32, uint32_t, float)
REINTERPRET(bits_of_f64, uint64_t, double)

#define MAGNITUDE_OF_INFINITY 0x7f800000U

typedef struct layout {
    int sign_bit;
    int fraction_bits;
    int bias;
    uint32_t overflow; /* infinity or, in e4m3, NaN */
    uint32_t nan;
} layout;

ON_GPU layout layout_of(int dtype) {
    bool is_half = dtype == MUSTER_F16;
    bool is_e4m3 = dtype == MUSTER_F8E4M3;
    layout small = {is_half ? 15 : 7, is_half ? 10 : 2 + is_e4m3, is_e4m3 ? 7 : 15,
                    is_half ? 0x7c00U : 0x7cU + 3 * is_e4m3, is_half ? 0x7e00U : 0x7fU};
    return small;
}

ON_GPU float two_to_the(int exponent) {
    return f32_of((uint32_t)(127 + exponent) << 23);
}

/* With its fields in f32's places, a small float lacks only the difference of the biases. That
 * holds for denormals too. */
ON_GPU float widen(uint32_t bits, int dtype) {
    if (dtype == MUSTER_F32 || dtype == MUSTER_BF16)
        return f32_of(dtype == MUSTER_F32 ? bits : bits << 16);
    layout small = layout_of(dtype);
    uint32_t magnitude = bits & ((1U << small.sign_bit) - 1);
    uint32_t placed = magnitude << (23 - small.fraction_bits);
    uint32_t wide = magnitude >= small.overflow
                        ? placed | MAGNITUDE_OF_INFINITY
                        : bits_of_f32(f32_of(placed) * two_to_the(127 - small.bias));
    return f32_of(wide | bits >> small.sign_bit << 31);
}

ON_GPU uint32_t shift_to_nearest_even(uint32_t bits, int shift) {
    return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

ON_GPU uint32_t narrow(float value, int dtype) {
    uint32_t bits = __builtin_isnan(value) ? 0x7fc00000U : bits_of_f32(value);
    if (dtype == MUSTER_F32 || dtype == MUSTER_BF16)
        return dtype == MUSTER_F32 ? bits : shift_to_nearest_even(bits, 16);
    layout small = layout_of(dtype);
    int shift = 23 - small.fraction_bits;
    uint32_t magnitude = bits & 0x7fffffffU;
    /* Next to this number, f32's steps are those of the small type's denormals. */
    float coarse = two_to_the(1 - small.bias + shift);
    uint32_t rounded =
        f32_of(magnitude) < two_to_the(1 - small.bias)
            ? bits_of_f32(f32_of(magnitude) + coarse) - bits_of_f32(coarse)
            : shift_to_nearest_even(magnitude - bits_of_f32(two_to_the(-small.bias)), shift);
    rounded = rounded < small.overflow ? rounded : small.overflow;
    if (magnitude > MAGNITUDE_OF_INFINITY || rounded == small.nan)
        return small.nan;
    return rounded | bits >> 31 << small.sign_bit;
}

#endif
