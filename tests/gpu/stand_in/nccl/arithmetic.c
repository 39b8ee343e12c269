/* Reductions as NCCL's ring does them, which is not as muster's rule book says: the order depends
 * on an element's place, every step rounds to the element's type, an average of floats scales each
 * input, and min and max drop a NaN. Tests that expect more of NCCL fail here as they would there.
 */
#include "stand_in/nccl/comm.h"

#include "gpu/ipc/kernel/floats.h"

#include <math.h>
#include <string.h>

enum { CHUNK_ELEMENTS = 64 };

static const struct {
    size_t bytes;
    enum { UNSIGNED, SIGNED, FLOAT } kind;
    muster_dtype dtype;
} types[] = {{1, SIGNED, MUSTER_I8},    {1, UNSIGNED, MUSTER_U8},  {4, SIGNED, MUSTER_I32},
             {4, UNSIGNED, MUSTER_U32}, {8, SIGNED, MUSTER_I64},   {8, UNSIGNED, MUSTER_U64},
             {2, FLOAT, MUSTER_F16},    {4, FLOAT, MUSTER_F32},    {8, FLOAT, MUSTER_F64},
             {2, FLOAT, MUSTER_BF16},   {1, FLOAT, MUSTER_F8E4M3}, {1, FLOAT, MUSTER_F8E5M2}};

size_t type_bytes(int type) {
    return types[type].bytes;
}

static double decode(uint64_t bits, int type) {
    return type == MU_NCCL_F64 ? f64_of(bits) : widen((uint32_t)bits, types[type].dtype);
}

static uint64_t encode(double value, int type) {
    return type == MU_NCCL_F64 ? bits_of_f64(value) : narrow((float)value, types[type].dtype);
}

/* Drops the bits above the type's, and extends its sign. */
static uint64_t wrap(uint64_t bits, int type) {
    int spare = 64 - 8 * (int)types[type].bytes;
    bits <<= spare;
    return types[type].kind == SIGNED ? (uint64_t)((int64_t)bits >> spare) : bits >> spare;
}

static uint64_t combine_floats(uint64_t a, uint64_t b, int type, int op) {
    double x = decode(a, type);
    double y = decode(b, type);
    if (op == MU_NCCL_MIN || op == MU_NCCL_MAX)
        return encode(op == MU_NCCL_MIN ? fmin(x, y) : fmax(x, y), type);
    return encode(op == MU_NCCL_PROD ? x * y : x + y, type);
}

static uint64_t combine(uint64_t a, uint64_t b, int type, int op) {
    if (types[type].kind == FLOAT)
        return combine_floats(a, b, type, op);
    if (op != MU_NCCL_MIN && op != MU_NCCL_MAX)
        return op == MU_NCCL_PROD ? a * b : a + b;
    bool is_less =
        types[type].kind == SIGNED ? (int64_t)wrap(a, type) < (int64_t)wrap(b, type) : a < b;
    return is_less == (op == MU_NCCL_MIN) ? a : b;
}

static uint64_t divide_integer(uint64_t sum, int ranks, int type) {
    sum = wrap(sum, type);
    return types[type].kind == SIGNED ? (uint64_t)((int64_t)sum / ranks) : sum / ranks;
}

static uint64_t load(const char *from, size_t bytes) {
    uint64_t bits = 0;
    memcpy(&bits, from, bytes);
    return bits;
}

static uint64_t read_input(const request *call, const char *gathered, int ranks, int source,
                           size_t index) {
    size_t bytes = type_bytes(call->type);
    uint64_t bits = load(gathered + (source * call->count + index) * bytes, bytes);
    if (call->op >= FIRST_OWN_OP) {
        const char *factor = gathered + ranks * call->count * bytes + source * sizeof call->factor;
        return combine(bits, load(factor, bytes), call->type, MU_NCCL_PROD);
    }
    if (call->op == MU_NCCL_AVG && types[call->type].kind == FLOAT && ranks > 1)
        return combine(bits, encode(1.0 / ranks, call->type), call->type, MU_NCCL_PROD);
    return bits;
}

void reduce_blocks(const request *call, const char *gathered, int ranks, int rank) {
    size_t bytes = type_bytes(call->type);
    for (size_t index = 0; index < call->count; index++) {
        int last = call->kind == ALL_REDUCE ? (int)(index / CHUNK_ELEMENTS % ranks) : rank;
        uint64_t total = read_input(call, gathered, ranks, (last + 1) % ranks, index);
        for (int step = 2; step <= ranks; step++) {
            uint64_t next = read_input(call, gathered, ranks, (last + step) % ranks, index);
            total = combine(total, next, call->type, call->op);
        }
        if (call->op == MU_NCCL_AVG && types[call->type].kind != FLOAT)
            total = divide_integer(total, ranks, call->type);
        memcpy(call->out + index * bytes, &total, bytes);
    }
}
