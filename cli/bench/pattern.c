#include "bench/pattern.h"

#include <math.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "an element is its value's low bytes");

enum { LARGEST_OPERAND = 127 };

typedef struct float_format {
    int mantissa_bits; /* 0 for integers */
    int bias;
} float_format;

static const float_format formats[MUSTER_BOOL + 1] = {
    [MUSTER_F16] = {10, 15},   [MUSTER_BF16] = {7, 127}, [MUSTER_F32] = {23, 127},
    [MUSTER_F64] = {52, 1023}, [MUSTER_F8E4M3] = {3, 7}, [MUSTER_F8E5M2] = {2, 15},
};

bool bench_can_reduce(muster_dtype dtype, muster_op op) {
    if (op == MUSTER_AVG)
        return dtype != MUSTER_BOOL;
    return op < MUSTER_BAND || !formats[dtype].mantissa_bits;
}

static uint64_t scramble(int source, int block, size_t index) {
    uint64_t bits = ((uint64_t)source << 38 ^ (uint64_t)block << 12 ^ index) + 1;
    for (int round = 0; round < 2; round++) {
        bits *= 0x9e3779b97f4a7c15U;
        bits ^= bits >> 29;
    }
    return bits;
}

/* The dtype holds every integer up to this one. */
static uint64_t exact_limit(muster_dtype dtype) {
    int bits = formats[dtype].mantissa_bits;
    return bits ? UINT64_C(2) << bits : (UINT64_C(1) << (8 * muster_dtype_size(dtype) - 1)) - 1;
}

/* Rounds toward zero. */
static uint64_t encode(muster_dtype dtype, double value) {
    float_format format = formats[dtype];
    if (!format.mantissa_bits || value == 0)
        return (uint64_t)value;
    int exponent = ilogb(value) < 1 - format.bias ? 1 - format.bias : ilogb(value);
    /* A normal number's leading one carries into the exponent field. */
    uint64_t significand = (uint64_t)ldexp(value, format.mantissa_bits - exponent);
    return ((uint64_t)(exponent + format.bias - 1) << format.mantissa_bits) + significand;
}

static muster_op effective_op(const bench_case *what) {
    if (what->dtype != MUSTER_BOOL || what->op == MUSTER_BXOR)
        return what->op;
    bool is_and = what->op == MUSTER_PROD || what->op == MUSTER_MIN || what->op == MUSTER_BAND;
    return is_and ? MUSTER_BAND : MUSTER_BOR;
}

static uint64_t at_most(uint64_t value, uint64_t most) {
    return value < most ? value : most;
}

/* Where all ranks together would overflow or saturate, they take turns to give a value that
 * counts, and the rest give the op's identity. */
static uint64_t operand(const bench_case *what, int ranks, int source, int block, size_t index) {
    uint64_t random = scramble(source, block, index);
    uint64_t turn = (source + index) % ranks;
    uint64_t mask = what->dtype == MUSTER_BOOL ? 1 : LARGEST_OPERAND;
    uint64_t limit = exact_limit(what->dtype);
    switch (effective_op(what)) {
    case MUSTER_SUM:
    case MUSTER_AVG:
        if (limit < (uint64_t)ranks)
            return turn < limit;
        return 1 + random % at_most(limit / ranks, LARGEST_OPERAND);
    case MUSTER_PROD:
        return turn < 2 ? 1 + random % (3 - turn) : 1;
    case MUSTER_BAND:
        return turn < 2 ? random & mask : mask;
    case MUSTER_BOR:
        return turn < 2 ? random & mask : 0;
    case MUSTER_BXOR:
        return random & mask;
    default:
        return 1 + random % at_most(limit, LARGEST_OPERAND);
    }
}

static uint64_t combine(muster_op op, uint64_t left, uint64_t right) {
    switch (op) {
    case MUSTER_PROD:
        return left * right;
    case MUSTER_MIN:
        return at_most(left, right);
    case MUSTER_MAX:
        return left > right ? left : right;
    case MUSTER_BAND:
        return left & right;
    case MUSTER_BOR:
        return left | right;
    case MUSTER_BXOR:
        return left ^ right;
    default:
        return left + right;
    }
}

static double reduction(const bench_case *what, int ranks, int block, size_t index) {
    uint64_t result = operand(what, ranks, 0, block, index);
    for (int source = 1; source < ranks; source++)
        result = combine(effective_op(what), result, operand(what, ranks, source, block, index));
    return (double)result / (what->op == MUSTER_AVG ? ranks : 1);
}

static uint64_t element(const bench_case *what, int ranks, int source, int block, size_t index) {
    if (source == BENCH_ALL_RANKS)
        return encode(what->dtype, reduction(what, ranks, block, index));
    if (what->operation->traits & BENCH_REDUCES)
        return encode(what->dtype, (double)operand(what, ranks, source, block, index));
    if (what->dtype == MUSTER_BOOL)
        return scramble(source, block, index) & 1;
    /* No byte is zero, and no float is a NaN. */
    return (scramble(source, block, index) & 0x3f3f3f3f3f3f3f3fU) | 0x0101010101010101U;
}

void bench_tile_make(bench_tile *tile, const bench_case *what, int ranks, int source, int block) {
    /* NCCL scales each operand of an average, so it rounds once for each rank. */
    bool rounds = source == BENCH_ALL_RANKS && what->op == MUSTER_AVG &&
                  formats[what->dtype].mantissa_bits && (ranks & (ranks - 1));
    tile->slack = rounds ? ranks : 0;
    tile->element_size = muster_dtype_size(what->dtype);
    for (size_t i = 0; i < BENCH_TILE_ELEMENTS; i++) {
        uint64_t bits = element(what, ranks, source, block, i);
        memcpy(tile->bytes + i * tile->element_size, &bits, tile->element_size);
    }
}

void bench_tile_fill(const bench_tile *tile, unsigned char *data, size_t count) {
    for (size_t done = 0; done < count; done += BENCH_TILE_ELEMENTS)
        memcpy(data + done * tile->element_size, tile->bytes,
               at_most(count - done, BENCH_TILE_ELEMENTS) * tile->element_size);
}

uint64_t bench_element(const unsigned char *data, size_t element_size, size_t index) {
    uint64_t bits = 0;
    memcpy(&bits, data + index * element_size, element_size);
    return bits;
}

size_t bench_tile_check(const bench_tile *tile, const unsigned char *data, size_t count) {
    size_t width = tile->element_size;
    for (size_t done = 0; done < count; done += BENCH_TILE_ELEMENTS) {
        size_t length = at_most(count - done, BENCH_TILE_ELEMENTS);
        if (!memcmp(data + done * width, tile->bytes, length * width))
            continue;
        for (size_t i = 0; i < length; i++) {
            uint64_t found = bench_element(data, width, done + i);
            uint64_t wanted = bench_element(tile->bytes, width, i);
            if ((found > wanted ? found - wanted : wanted - found) > tile->slack)
                return done + i;
        }
    }
    return count;
}
