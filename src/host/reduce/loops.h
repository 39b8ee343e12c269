/* The loops that every kernel is made of. A kernel passes constants for `format` and `combine`, and
 * the compiler makes a loop that has neither calls nor choices of type in it. */
#ifndef MU_HOST_REDUCE_LOOPS_H
#define MU_HOST_REDUCE_LOOPS_H

#include "host/reduce/arithmetic.h"
#include "host/reduce/xeon.h"

enum { VECTORS_AT_ONCE = 4 };

typedef vector combiner(vector left, vector right);

/* How elements become accumulators, and back. */
typedef struct format {
    size_t size;
    enum { INTEGERS, FLOATS, DOUBLES } accumulator;
    bool has_second;
    totals (*unpack)(const void *elements);
    vector (*pack)(totals values);
} format;

INLINE totals fold_in(totals so_far, const void *elements, format type, combiner *combine) {
    totals next = type.unpack(elements);
    so_far.first = combine(so_far.first, next.first);
    if (type.has_second)
        so_far.second = combine(so_far.second, next.second);
    return so_far;
}

INLINE totals divide(totals sum, format type, int divisor) {
    if (type.accumulator == DOUBLES)
        return (totals){.first = divide_f64(sum.first, divisor)};
    return (totals){divide_f32(sum.first, divisor), divide_f32(sum.second, divisor)};
}

INLINE totals canonical(totals values, format type) {
    if (type.accumulator == DOUBLES)
        return (totals){.first = canonical_f64(values.first)};
    if (type.accumulator == FLOATS)
        return (totals){canonical_f32(values.first), canonical_f32(values.second)};
    return values;
}

INLINE unsigned any_nan(totals a, totals b, format type) {
    if (type.accumulator == INTEGERS)
        return 0;
    if (type.accumulator == DOUBLES)
        return any_f64_nan(a.first, b.first);
    return any_f32_nan(a.first, b.first) | (type.has_second ? any_f32_nan(a.second, b.second) : 0);
}

/* `step` is applied to each of the vectors in hand. Four names stay in registers even where an
 * array would not, as under the sanitizers. */
#define EACH_OF_FOUR(step) (step(a, 0), step(b, 1), step(c, 2), step(d, 3))
#define START(x, i) ((x) = type.unpack(source + (i) * sizeof(vector)))
#define FOLD(x, i) ((x) = fold_in(x, source + (i) * sizeof(vector), type, combine))
#define DIVIDE(x, i) ((x) = divide(x, type, divisor))
#define PACK(x, i) ((x).first = type.pack(x))
#define STORE(x, i) store(out + at + (i) * sizeof(vector), (x).first)
#define STREAM(x, i) store_streaming(out + at + (i) * sizeof(vector), (x).first)
#define COPY(x, i) store(copy + at + (i) * sizeof(vector), (x).first)

INLINE size_t fold_blocks(const mu_reduction *reduction, size_t at, size_t end, format type,
                          combiner *combine, bool average) {
    const void *const *sources = reduction->sources;
    const char *first_source = sources[0];
    char *out = reduction->out, *copy = reduction->copy;
    int source_count = reduction->source_count, divisor = mu_reduction_divisor(reduction);
    bool streaming = reduction->streaming;
    bool claims = VECTOR_BYTES == MU_CACHE_LINE && copy && mu_is_xeon();
    if (claims)
        mu_claim_lines(copy + at, MU_MIN(end - at, MU_CLAIM_AHEAD));
    for (; at < end; at += VECTORS_AT_ONCE * sizeof(vector)) {
        totals a, b, c, d;
        const char *source = first_source + at;
        if (claims && at + MU_CLAIM_AHEAD < end)
            mu_claim_lines(copy + at + MU_CLAIM_AHEAD, MU_REDUCE_BLOCK);
        EACH_OF_FOUR(START);
        for (int next = 1; next < source_count; next++) {
            source = (const char *)sources[next] + at;
            EACH_OF_FOUR(FOLD);
        }
        if (average)
            EACH_OF_FOUR(DIVIDE);
        if (MU_UNLIKELY(any_nan(a, b, type) | any_nan(c, d, type)))
            break;
        EACH_OF_FOUR(PACK);
        if (streaming)
            EACH_OF_FOUR(STREAM);
        else
            EACH_OF_FOUR(STORE);
        if (copy)
            EACH_OF_FOUR(COPY);
    }
    return at;
}

/* A piece is a whole vector, eight bytes, or one element of `size` bytes. */
INLINE size_t next_piece(size_t left, size_t size) {
    return left >= sizeof(vector)     ? sizeof(vector)
           : left >= sizeof(uint64_t) ? sizeof(uint64_t)
                                      : size;
}

INLINE vector load_piece(const void *from, size_t piece, size_t size) {
    uint64_t word = 0;
    if (piece == sizeof(vector))
        return load(from);
    if (piece == sizeof word)
        memcpy(&word, from, sizeof word);
    else
        memcpy(&word, from, size);
    return (vector)(u64v){word};
}

INLINE void store_piece(void *to, vector value, size_t piece, size_t size) {
    uint64_t word = ((u64v)value)[0];
    if (piece == sizeof(vector))
        store(to, value);
    else if (piece == sizeof word)
        memcpy(to, &word, sizeof word);
    else
        memcpy(to, &word, size);
}

INLINE void fold_edge(const mu_reduction *reduction, size_t at, size_t end, format type,
                      combiner *combine, bool average) {
    for (size_t piece; at < end; at += piece) {
        piece = next_piece(end - at, type.size);
        const char *source = reduction->sources[0];
        vector elements = load_piece(source + at, piece, type.size);
        totals values = type.unpack(&elements);
        for (int next = 1; next < reduction->source_count; next++) {
            source = reduction->sources[next];
            elements = load_piece(source + at, piece, type.size);
            values = fold_in(values, &elements, type, combine);
        }
        if (average)
            values = divide(values, type, mu_reduction_divisor(reduction));
        if (MU_UNLIKELY(any_nan(values, values, type)))
            values = canonical(values, type);
        vector result = type.pack(values);
        store_piece((char *)reduction->out + at, result, piece, type.size);
        if (reduction->copy)
            store_piece((char *)reduction->copy + at, result, piece, type.size);
    }
}

#endif
