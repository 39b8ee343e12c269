/* The reduction kernel: one thread's work, under the rules of host/reduce/reduce.h.
 *
 * It is plain C, so the stand-in driver runs this very code. generate.sh compiles it to the PTX
 * that the library embeds; run that after a change. */
#ifndef MU_GPU_IPC_KERNEL_REDUCE_H
#define MU_GPU_IPC_KERNEL_REDUCE_H

#include "gpu/ipc/kernel/floats.h"

/* ---- Elements, as their bits ---- */

ON_GPU uint64_t load_bits(const mu_kernel_arguments *a, int source, size_t index) {
    const void *data = a->sources[source];
    switch (a->element_size) {
    case 1:
        return ((const uint8_t *)data)[index];
    case 2:
        return ((const uint16_t *)data)[index];
    case 4:
        return ((const uint32_t *)data)[index];
    default:
        return ((const uint64_t *)data)[index];
    }
}

ON_GPU void store_bits(const mu_kernel_arguments *a, size_t index, uint64_t bits) {
    void *data = a->out;
    switch (a->element_size) {
    case 1:
        ((uint8_t *)data)[index] = (uint8_t)bits;
        break;
    case 2:
        ((uint16_t *)data)[index] = (uint16_t)bits;
        break;
    case 4:
        ((uint32_t *)data)[index] = (uint32_t)bits;
        break;
    default:
        ((uint64_t *)data)[index] = bits;
    }
}

/* ---- Integers and bools ---- */

ON_GPU bool is_signed(int dtype) {
    return dtype == MUSTER_I8 || dtype == MUSTER_I16 || dtype == MUSTER_I32 || dtype == MUSTER_I64;
}

/* Widened to 64 bits. */
ON_GPU uint64_t load_integer(const mu_kernel_arguments *a, int source, size_t index) {
    uint64_t bits = load_bits(a, source, index);
    uint64_t sign = (uint64_t)is_signed(a->dtype) << (8 * a->element_size - 1);
    return a->dtype == MUSTER_BOOL ? bits != 0 : (bits ^ sign) - sign;
}

ON_GPU uint64_t combine_integers(uint64_t left, uint64_t right, int dtype, int op) {
    bool is_less = is_signed(dtype) ? (int64_t)left < (int64_t)right : left < right;
    switch (op) {
    case MUSTER_SUM:
        return dtype == MUSTER_BOOL ? left | right : left + right;
    case MUSTER_PROD:
        return left * right;
    case MUSTER_MIN:
        return is_less ? left : right;
    case MUSTER_MAX:
        return is_less ? right : left;
    case MUSTER_BAND:
        return left & right;
    case MUSTER_BOR:
        return left | right;
    default:
        return left ^ right;
    }
}

ON_GPU uint64_t fold_integers(const mu_kernel_arguments *a, size_t index) {
    uint64_t total = load_integer(a, 0, index);
    for (int source = 1; source < a->source_count; source++)
        total = combine_integers(total, load_integer(a, source, index), a->dtype, a->op);
    return total;
}

/* The true sum needs more than 64 bits, so its upper and lower halves are added up apart. */
ON_GPU uint64_t average_integers(const mu_kernel_arguments *a, size_t index) {
    int64_t upper = 0;
    int64_t lower = 0;
    for (int source = 0; source < a->source_count; source++) {
        uint64_t value = load_integer(a, source, index);
        upper += is_signed(a->dtype) ? (int64_t)value >> 32 : (int64_t)(value >> 32);
        lower += (uint32_t)value;
    }
    bool negative = upper + (lower >> 32) < 0;
    upper = negative ? -upper : upper;
    lower = negative ? -lower : lower;
    uint64_t high = (uint64_t)(upper + (lower >> 32));
    uint64_t divisor = (uint64_t)a->source_count;
    uint64_t quotient = (high / divisor << 32) + (high % divisor << 32 | (uint32_t)lower) / divisor;
    return negative ? -quotient : quotient;
}

/* ---- Floats ---- */

/* Of two equal values the minimum is the OR of their bits, and the maximum the AND: -0 is below +0.
 */
#define COMBINE_FLOATS(type, scalar)                                                       \
    ON_GPU scalar combine_##type(scalar left, scalar right, int op) {                      \
        if (op == MUSTER_PROD)                                                             \
            return left * right;                                                           \
        if ((op != MUSTER_MIN && op != MUSTER_MAX) || __builtin_isunordered(left, right))  \
            return left + right;                                                           \
        if (left != right)                                                                 \
            return (left < right) == (op == MUSTER_MIN) ? left : right;                    \
        return type##_of(op == MUSTER_MIN ? bits_of_##type(left) | bits_of_##type(right)   \
                                          : bits_of_##type(left) & bits_of_##type(right)); \
    }

COMBINE_FLOATS(f32, float)
COMBINE_FLOATS(f64, double)

ON_GPU uint64_t fold_f64(const mu_kernel_arguments *a, size_t index) {
    double total = f64_of(load_bits(a, 0, index));
    for (int source = 1; source < a->source_count; source++)
        total = combine_f64(total, f64_of(load_bits(a, source, index)), a->op);
    if (a->op == MUSTER_AVG)
        total /= a->source_count;
    return __builtin_isnan(total) ? UINT64_C(0x7ff8) << 48 : bits_of_f64(total);
}

ON_GPU uint32_t finish_f32(const mu_kernel_arguments *a, float total, int dtype) {
    if (a->op == MUSTER_AVG) {
        __asm__ volatile(""); /* or clang drops the branch, and has every sum divided by 1 */
        total /= (float)a->source_count;
    }
    return narrow(total, dtype);
}

ON_GPU uint32_t fold_f32(const mu_kernel_arguments *a, size_t index) {
    float total = 0;
    for (int source = 0; source < a->source_count; source++) {
        float value = widen((uint32_t)load_bits(a, source, index), a->dtype);
        total = source > 0 ? combine_f32(total, value, a->op) : value;
    }
    return finish_f32(a, total, a->dtype);
}

/* ---- Sums in wide units, which it takes to keep the GPU's memory busy ---- */

enum { WIDE_WORDS = MU_KERNEL_WIDE_BYTES / 4 };
typedef uint32_t wide_unit __attribute__((vector_size(MU_KERNEL_WIDE_BYTES), may_alias));

/* `dtype` is a constant. A word holds one f32, or two elements of 16 bits. */
ON_GPU void sum_wide(const mu_kernel_arguments *a, size_t unit, int dtype) {
    bool paired = dtype != MUSTER_F32;
    /* Adding to -0 changes nothing. */
    float lower[WIDE_WORDS] = {-0.0F, -0.0F, -0.0F, -0.0F};
    float upper[WIDE_WORDS] = {-0.0F, -0.0F, -0.0F, -0.0F};
    for (int source = 0; source < a->source_count; source++) {
        wide_unit words = ((const wide_unit *)(const void *)a->sources[source])[unit];
        UNROLLED
        for (int i = 0; i < WIDE_WORDS; i++) {
            lower[i] += widen(paired ? words[i] & 0xffff : words[i], dtype);
            upper[i] += paired ? widen(words[i] >> 16, dtype) : 0;
        }
    }
    wide_unit result = {0};
    UNROLLED
    for (int i = 0; i < WIDE_WORDS; i++)
        result[i] =
            finish_f32(a, lower[i], dtype) | (paired ? finish_f32(a, upper[i], dtype) << 16 : 0);
    ((wide_unit *)(void *)a->out)[unit] = result;
}

/* ---- The thread ---- */

ON_GPU uint64_t fold(const mu_kernel_arguments *a, size_t index) {
    switch (a->dtype) {
    case MUSTER_F64:
        return fold_f64(a, index);
    case MUSTER_F32:
    case MUSTER_F16:
    case MUSTER_BF16:
    case MUSTER_F8E4M3:
    case MUSTER_F8E5M2:
        return fold_f32(a, index);
    default:
        return a->op == MUSTER_AVG ? average_integers(a, index) : fold_integers(a, index);
    }
}

ON_GPU void mu_kernel_thread(const mu_kernel_arguments *a, size_t thread, size_t threads) {
    for (size_t unit = thread; unit < a->wide_units; unit += threads) {
        if (a->dtype == MUSTER_F32)
            sum_wide(a, unit, MUSTER_F32);
        else if (a->dtype == MUSTER_BF16)
            sum_wide(a, unit, MUSTER_BF16);
        else
            sum_wide(a, unit, MUSTER_F16);
    }
    for (size_t index = a->first_single + thread; index < a->count; index += threads)
        store_bits(a, index, fold(a, index));
}

#endif
