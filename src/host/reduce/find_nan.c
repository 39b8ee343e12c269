#include "host/reduce/kernels.h"

/* With the sign cleared, every greater bit pattern is a NaN. */
static const uint64_t last_number[MU_DTYPE_COUNT] = {
    [MUSTER_F16] = 0x7c00,  [MUSTER_BF16] = 0x7f80, [MUSTER_F32] = 0x7f800000,
    [MUSTER_F8E4M3] = 0x7e, [MUSTER_F8E5M2] = 0x7c, [MUSTER_F64] = UINT64_C(0x7ff) << 52,
};

typedef uint64_t words __attribute__((vector_size(16)));
enum { STRIDE = 4 * sizeof(words) };

/* Adding `gap` to an element's magnitude carries into its sign bit just if it is a NaN. */
typedef struct nan_test {
    uint64_t signs;
    uint64_t gap;
} nan_test;

static bool stride_has_nan(const char *data, nan_test test) {
    words carries = {0};
#pragma GCC unroll 4
    for (size_t at = 0; at < STRIDE; at += sizeof(words)) {
        words next;
        memcpy(&next, data + at, sizeof next);
        carries |= (next & ~test.signs) + test.gap;
    }
    return (carries[0] | carries[1]) & test.signs;
}

size_t mu_find_nan(const void *data, size_t count, muster_dtype dtype) {
    if (mu_dtype_is_located(dtype))
        return mu_located_find_nan(data, count, dtype);
    if (!last_number[dtype])
        return count;
    size_t size = mu_dtypes[dtype].size;
    uint64_t sign = UINT64_C(1) << (8 * size - 1);
    uint64_t every_element = UINT64_MAX / (2 * sign - 1);
    nan_test test = {sign * every_element, (sign - 1 - last_number[dtype]) * every_element};
    size_t at = 0;
    while (count * size - at >= STRIDE && !stride_has_nan((const char *)data + at, test))
        at += STRIDE;
    for (size_t i = at / size; i < count; i++) {
        uint64_t bits = 0;
        memcpy(&bits, (const char *)data + i * size, size);
        if ((bits & (sign - 1)) > last_number[dtype])
            return i;
    }
    return count;
}
