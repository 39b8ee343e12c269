#include "model/values.h"

#include "support/test.h"

#include <math.h>

static uint64_t edge_case(muster_dtype dtype, uint64_t random) {
    uint64_t sign = UINT64_C(1) << (8 * serial_size(dtype) - 1);
    uint64_t top = serial_is_float(dtype) ? serial_encode(INFINITY, dtype) : sign / 2;
    uint64_t cases[] = {0, 0, 1, 3, top - 1, top, top + 1, sign - 1};
    return cases[random % 8] | (random & 8 ? sign : 0);
}

static uint64_t any_value(muster_dtype dtype, uint64_t *state) {
    uint64_t random = test_random(state);
    uint64_t choice = random % 16;
    if (choice < 2)
        return edge_case(dtype, random >> 4);
    if (dtype == MUSTER_BOOL)
        return choice < 9 ? 0 : random >> 4;
    if (choice < 4 || !serial_is_float(dtype))
        return test_random(state);
    return serial_encode((double)(int64_t)random * 0x1p-61, dtype);
}

void values_fill_any(void *data, size_t count, muster_dtype dtype, uint64_t seed) {
    for (size_t i = 0; i < count; i++)
        serial_put(data, i, dtype, any_value(dtype, &seed));
}

/* Three ranks, which differ with the element, have a say; the rest pass the op's identity. Every
 * partial result is then a whole number up to 8, which even e5m2 holds. */
static int64_t exact_value(muster_op op, bool has_say, bool is_signed, uint64_t random) {
    int64_t sign = is_signed && (random & 1) ? -1 : 1;
    random >>= 1;
    if (op == MUSTER_MIN || op == MUSTER_MAX)
        return sign * (int64_t)(1 + random % 8);
    if (op == MUSTER_PROD)
        return sign * (int64_t)(has_say ? 1 + random % 2 : 1);
    return has_say ? sign * (int64_t)(random % 3) : 0;
}

/* A library may scale each term of an average before it adds them, which rounds unless the number
 * of ranks is a power of two. A power of two from a single rank comes out the same either way. */
static int rank_with_say_count(muster_dtype dtype, muster_op op, int ranks) {
    return op == MUSTER_AVG && serial_is_float(dtype) && (ranks & (ranks - 1)) ? 1 : 3;
}

void values_fill_exact(void *data, size_t count, muster_dtype dtype, muster_op op, int rank,
                       int ranks, uint64_t seed) {
    bool any_bits_do = !serial_is_float(dtype) && op != MUSTER_AVG;
    int with_say = rank_with_say_count(dtype, op, ranks);
    for (size_t i = 0; i < count; i++) {
        uint64_t random = test_random(&seed);
        bool has_say = (i + rank) % ranks < (size_t)with_say;
        int64_t value = exact_value(op, has_say, serial_is_signed(dtype), random);
        uint64_t bits = any_bits_do ? random : (uint64_t)value;
        if (serial_is_float(dtype))
            bits = serial_encode((double)value, dtype);
        serial_put(data, i, dtype, dtype == MUSTER_BOOL ? bits & 1 : bits);
    }
}
