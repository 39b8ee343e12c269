#include "model/serial.h"

#include <math.h>

__extension__ typedef __int128 wide;

static const struct {
    size_t size;
    bool is_signed;
    int fraction_bits; /* 0: not a float */
    int bias;
    double largest;
    uint64_t infinity; /* 0: it has none */
    uint64_t nan;
} types[SERIAL_DTYPES] = {
    [MUSTER_I8] = {.size = 1, .is_signed = true},
    [MUSTER_U8] = {.size = 1},
    [MUSTER_I16] = {.size = 2, .is_signed = true},
    [MUSTER_I32] = {.size = 4, .is_signed = true},
    [MUSTER_U32] = {.size = 4},
    [MUSTER_I64] = {.size = 8, .is_signed = true},
    [MUSTER_U64] = {.size = 8},
    [MUSTER_F16] = {2, true, 10, 15, 65504, 0x7c00, 0x7e00},
    [MUSTER_BF16] = {2, true, 7, 127, 0x1.fep127, 0x7f80, 0x7fc0},
    [MUSTER_F32] = {4, true, 23, 127, 0x1.fffffep127, 0x7f800000, 0x7fc00000},
    [MUSTER_F64] = {8, true, 52, 1023, 0x1.fffffffffffffp1023, 0x7ffull << 52, 0x7ff8ull << 48},
    [MUSTER_F8E4M3] = {1, true, 3, 7, 448, 0, 0x7f},
    [MUSTER_F8E5M2] = {1, true, 2, 15, 57344, 0x7c, 0x7f},
    [MUSTER_BOOL] = {.size = 1},
};

size_t serial_size(muster_dtype dtype) {
    return types[dtype].size;
}

bool serial_is_float(muster_dtype dtype) {
    return types[dtype].fraction_bits > 0;
}

bool serial_is_signed(muster_dtype dtype) {
    return types[dtype].is_signed;
}

bool serial_applies(muster_dtype dtype, muster_op op) {
    if (op == MUSTER_BAND || op == MUSTER_BOR || op == MUSTER_BXOR)
        return !serial_is_float(dtype);
    return dtype != MUSTER_BOOL || op != MUSTER_AVG;
}

uint64_t serial_get(const void *data, size_t index, muster_dtype dtype) {
    const uint8_t *bytes = (const uint8_t *)data + index * types[dtype].size;
    uint64_t bits = 0;
    for (size_t i = 0; i < types[dtype].size; i++)
        bits |= (uint64_t)bytes[i] << 8 * i;
    return bits;
}

void serial_put(void *data, size_t index, muster_dtype dtype, uint64_t bits) {
    uint8_t *bytes = (uint8_t *)data + index * types[dtype].size;
    for (size_t i = 0; i < types[dtype].size; i++)
        bytes[i] = (uint8_t)(bits >> 8 * i);
}

static uint64_t sign_bit(muster_dtype dtype) {
    return UINT64_C(1) << (8 * types[dtype].size - 1) % 64;
}

double serial_decode(uint64_t bits, muster_dtype dtype) {
    uint64_t magnitude = bits & (sign_bit(dtype) - 1);
    uint64_t one = UINT64_C(1) << types[dtype].fraction_bits;
    int exponent = (int)(magnitude >> types[dtype].fraction_bits);
    uint64_t steps = (magnitude & (one - 1)) + (exponent ? one : 0);
    int scale = (exponent ? exponent : 1) - types[dtype].bias - types[dtype].fraction_bits;
    double value = ldexp((double)steps, scale);
    if (value > types[dtype].largest)
        value = magnitude == types[dtype].infinity ? INFINITY : NAN;
    return bits & sign_bit(dtype) ? -value : value;
}

uint64_t serial_encode(double value, muster_dtype dtype) {
    if (isnan(value))
        return types[dtype].nan;
    uint64_t sign = signbit(value) ? sign_bit(dtype) : 0;
    int fraction_bits = types[dtype].fraction_bits;
    int least = 1 - types[dtype].bias;
    int exponent = value == 0 || isinf(value) || ilogb(value) < least ? least : ilogb(value);
    double steps = rint(ldexp(fabs(value), fraction_bits - exponent));
    if (ldexp(steps, exponent - fraction_bits) > types[dtype].largest)
        return types[dtype].infinity ? sign | types[dtype].infinity : types[dtype].nan;
    return sign | (((uint64_t)(exponent - least) << fraction_bits) + (uint64_t)steps);
}

static double combine_floats(double a, double b, muster_op op) {
    if (op == MUSTER_SUM || op == MUSTER_AVG)
        return a + b;
    if (op == MUSTER_PROD)
        return a * b;
    if (isnan(a) || isnan(b))
        return NAN;
    bool a_is_less = a == b ? signbit(a) : a < b;
    return a_is_less == (op == MUSTER_MIN) ? a : b;
}

/* A double has over twice a float's digits, so rounding its result is float arithmetic. */
static double as_accumulator(double value, muster_dtype dtype) {
    return dtype == MUSTER_F64 ? value : (float)value;
}

static uint64_t reduce_floats(const void *const *sources, int source_count, size_t index,
                              muster_dtype dtype, muster_op op) {
    double total = serial_decode(serial_get(sources[0], index, dtype), dtype);
    for (int i = 1; i < source_count; i++) {
        double next = serial_decode(serial_get(sources[i], index, dtype), dtype);
        total = as_accumulator(combine_floats(total, next, op), dtype);
    }
    if (op == MUSTER_AVG)
        total = as_accumulator(total / source_count, dtype);
    return serial_encode(total, dtype);
}

static wide integer_at(const void *data, size_t index, muster_dtype dtype) {
    uint64_t bits = serial_get(data, index, dtype);
    if (dtype == MUSTER_BOOL)
        return bits != 0;
    bool negative = types[dtype].is_signed && (bits & sign_bit(dtype));
    return negative ? bits - 2 * (wide)sign_bit(dtype) : bits;
}

static wide combine_integers(wide a, wide b, muster_op op) {
    switch (op) {
    case MUSTER_PROD:
        return (uint64_t)a * (uint64_t)b;
    case MUSTER_MIN:
        return a < b ? a : b;
    case MUSTER_MAX:
        return a > b ? a : b;
    case MUSTER_BAND:
        return a & b;
    case MUSTER_BOR:
        return a | b;
    case MUSTER_BXOR:
        return a ^ b;
    default:
        return a + b;
    }
}

static uint64_t reduce_integers(const void *const *sources, int source_count, size_t index,
                                muster_dtype dtype, muster_op op) {
    wide total = integer_at(sources[0], index, dtype);
    for (int i = 1; i < source_count; i++)
        total = combine_integers(total, integer_at(sources[i], index, dtype), op);
    if (op == MUSTER_AVG)
        total /= source_count;
    return dtype == MUSTER_BOOL ? total != 0 : (uint64_t)total;
}

void serial_reduce(void *out, const void *const *sources, int source_count, size_t count,
                   muster_dtype dtype, muster_op op) {
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = serial_get(sources[0], i, dtype);
        if (!serial_is_float(dtype))
            bits = reduce_integers(sources, source_count, i, dtype, op);
        else if (source_count > 1)
            bits = reduce_floats(sources, source_count, i, dtype, op);
        serial_put(out, i, dtype, bits);
    }
}
