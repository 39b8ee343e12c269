/* Every kernel, written once. Each instruction set's file includes this to get its `kernels`. */
#ifndef MU_HOST_REDUCE_TEMPLATE_H
#define MU_HOST_REDUCE_TEMPLATE_H

#include "base/compiler.h"
#include "host/reduce/converters.h"
#include "host/reduce/loops.h"

static const mu_kernel_set kernels;

/* ---- Formats ---- */

PASSED totals unpack_plain(const void *elements) {
    return (totals){.first = load(elements)};
}

PASSED vector pack_plain(totals values) {
    return values.first;
}

PASSED totals unpack_bool(const void *elements) {
    return (totals){.first = (vector)((u8v)load(elements) != 0) & 0x01010101};
}

PASSED totals unpack_f16(const void *elements) {
    const halves *both = elements;
    return (totals){widen_f16(both[0]), widen_f16(both[1])};
}

PASSED vector pack_f16(totals values) {
    return join_halves(narrow_f16(values.first), narrow_f16(values.second));
}

/* Even elements go to `first` and odd ones to `second`, so none has to leave its lane. */
PASSED totals unpack_bf16(const void *elements) {
    return (totals){load(elements) << 16, load(elements) & 0xffff0000};
}

/* Rounds both accumulators at once, in 16-bit lanes. */
PASSED vector pack_bf16(totals values) {
    u16v kept = (u16v)interleave(values.first >> 16, values.second);
    u16v dropped = (u16v)interleave(values.first, values.second << 16);
    return (vector)(kept + (subtract_or_zero(dropped, ~kept & 1) >> 15));
}

#define AS_INTEGERS(size) ((format){size, INTEGERS, false, unpack_plain, pack_plain})
#define AS_BOOL ((format){1, INTEGERS, false, unpack_bool, pack_plain})
#define AS_F16 ((format){2, FLOATS, true, unpack_f16, pack_f16})
#define AS_BF16 ((format){2, FLOATS, true, unpack_bf16, pack_bf16})
#define AS_F32 ((format){4, FLOATS, false, unpack_plain, pack_plain})
#define AS_F64 ((format){8, DOUBLES, false, unpack_plain, pack_plain})

/* ---- Kernels ---- */

#define LOOPS(name, type, combine, average)                                                    \
    static TARGET size_t name##_blocks(const mu_reduction *reduction, size_t at, size_t end) { \
        return fold_blocks(reduction, at, end, type, combine, average);                        \
    }                                                                                          \
    static TARGET void name##_edge(const mu_reduction *reduction, size_t at, size_t end) {     \
        fold_edge(reduction, at, end, type, combine, average);                                 \
    }

#define REDUCER(name, loops, size, copies_lone_source)                                            \
    static void name(const mu_reduction *reduction) {                                             \
        static const mu_kernel kernel = {loops##_blocks, loops##_edge, size, copies_lone_source}; \
        mu_kernel_run(reduction, &kernel);                                                        \
    }

#define KERNEL(name, size, type, combine, average) \
    LOOPS(name, type, combine, average) REDUCER(name, name, size, true)

/* The rarer reductions, whose accumulators take four vectors or more, have no loop of their own. */
#define STAGED_KERNEL(name, dtype, op)                                                    \
    static void name(const mu_reduction *reduction) {                                     \
        mu_kernels_reduce_stage(&kernels, reduction, dtype, op, MU_ELEMENTS_TO_ELEMENTS); \
    }

#define WIDTH_KERNELS(bits)                                                          \
    KERNEL(w##bits##_sum, (bits) / 8, AS_INTEGERS((bits) / 8), sum_u##bits, false)   \
    KERNEL(w##bits##_prod, (bits) / 8, AS_INTEGERS((bits) / 8), prod_u##bits, false) \
    REDUCER(w##bits##_band, band, (bits) / 8, true)                                  \
    REDUCER(w##bits##_bor, bor, (bits) / 8, true)                                    \
    REDUCER(w##bits##_bxor, bxor, (bits) / 8, true)

#define INTEGER_KERNELS(name, dtype, size)                         \
    KERNEL(name##_min, size, AS_INTEGERS(size), min_##name, false) \
    KERNEL(name##_max, size, AS_INTEGERS(size), max_##name, false) \
    STAGED_KERNEL(name##_avg, dtype, MUSTER_AVG)

#define FLOAT_KERNELS(name, size, type, accumulator)           \
    KERNEL(name##_sum, size, type, sum_##accumulator, false)   \
    KERNEL(name##_prod, size, type, prod_##accumulator, false) \
    KERNEL(name##_min, size, type, min_##accumulator, false)   \
    KERNEL(name##_max, size, type, max_##accumulator, false)   \
    KERNEL(name##_avg, size, type, sum_##accumulator, true)

#define FP8_KERNELS(name, dtype)                   \
    STAGED_KERNEL(name##_sum, dtype, MUSTER_SUM)   \
    STAGED_KERNEL(name##_prod, dtype, MUSTER_PROD) \
    STAGED_KERNEL(name##_min, dtype, MUSTER_MIN)   \
    STAGED_KERNEL(name##_max, dtype, MUSTER_MAX)   \
    STAGED_KERNEL(name##_avg, dtype, MUSTER_AVG)

#define LOGIC_KERNELS(name)                            \
    LOOPS(b##name, AS_INTEGERS(1), name##_bits, false) \
    LOOPS(bool_##name, AS_BOOL, name##_bits, false)    \
    REDUCER(bool_##name, bool_##name, 1, false)

LOGIC_KERNELS(and)
LOGIC_KERNELS(or)
LOGIC_KERNELS(xor)
WIDTH_KERNELS(8)
WIDTH_KERNELS(16)
WIDTH_KERNELS(32)
WIDTH_KERNELS(64)
INTEGER_KERNELS(i8, MUSTER_I8, 1)
INTEGER_KERNELS(u8, MUSTER_U8, 1)
INTEGER_KERNELS(i16, MUSTER_I16, 2)
INTEGER_KERNELS(i32, MUSTER_I32, 4)
INTEGER_KERNELS(u32, MUSTER_U32, 4)
INTEGER_KERNELS(i64, MUSTER_I64, 8)
INTEGER_KERNELS(u64, MUSTER_U64, 8)
FLOAT_KERNELS(f16, 2, AS_F16, f32)
FLOAT_KERNELS(bf16, 2, AS_BF16, f32)
FLOAT_KERNELS(f32, 4, AS_F32, f32)
FLOAT_KERNELS(f64, 8, AS_F64, f64)
FP8_KERNELS(e4m3, MUSTER_F8E4M3)
FP8_KERNELS(e5m2, MUSTER_F8E5M2)

static TARGET void stream_lines(void *to, const void *from, size_t bytes) {
    for (size_t at = 0; at < bytes; at += sizeof(vector))
        store_streaming((char *)to + at, load((const char *)from + at));
}

/* ---- The table: a row's columns are in the order of muster_op ---- */

#define INTEGER_ROW(name, width)                                                                  \
    {                                                                                             \
        width##_sum, width##_prod, name##_min, name##_max, name##_avg, width##_band, width##_bor, \
            width##_bxor                                                                          \
    }
#define FLOAT_ROW(name) \
    { name##_sum, name##_prod, name##_min, name##_max, name##_avg }
#define CONVERTER_ROW(way)                                                     \
    {                                                                          \
        [MUSTER_F16] = way##_f16_array, [MUSTER_BF16] = way##_bf16_array,      \
        [MUSTER_F8E4M3] = way##_e4m3_array, [MUSTER_F8E5M2] = way##_e5m2_array \
    }

static const mu_kernel_set kernels = {
    .reducers =
        {
            [MUSTER_I8] = INTEGER_ROW(i8, w8),
            [MUSTER_U8] = INTEGER_ROW(u8, w8),
            [MUSTER_I16] = INTEGER_ROW(i16, w16),
            [MUSTER_I32] = INTEGER_ROW(i32, w32),
            [MUSTER_U32] = INTEGER_ROW(u32, w32),
            [MUSTER_I64] = INTEGER_ROW(i64, w64),
            [MUSTER_U64] = INTEGER_ROW(u64, w64),
            [MUSTER_F16] = FLOAT_ROW(f16),
            [MUSTER_BF16] = FLOAT_ROW(bf16),
            [MUSTER_F32] = FLOAT_ROW(f32),
            [MUSTER_F64] = FLOAT_ROW(f64),
            [MUSTER_F8E4M3] = FLOAT_ROW(e4m3),
            [MUSTER_F8E5M2] = FLOAT_ROW(e5m2),
            [MUSTER_BOOL] = {bool_or, bool_and, bool_and, bool_or, NULL, bool_and, bool_or,
                             bool_xor},
        },
    .widen = CONVERTER_ROW(widen),
    .narrow = CONVERTER_ROW(narrow),
    .stream_lines = stream_lines,
};

#endif
