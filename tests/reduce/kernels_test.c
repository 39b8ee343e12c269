/* Every kernel set that this processor can run, against the portable one and the serial model. */
#include "host/reduce/float_mode.h"
#include "host/reduce/kernels.h"
#include "host/shm/copy.h"
#include "model/values.h"
#include "support/test.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { MOST_SOURCES = 9, GUARD = 128, GUARD_SEED = 99 };

static const mu_kernel_set *set;

static void use(const mu_kernel_set *chosen) {
    if (!chosen)
        test_skip("this processor lacks these instructions");
    set = chosen;
}

#define TEST_EACH_SET(name)         \
    static void name(void);         \
    TEST(portable_##name) {         \
        use(mu_kernels_portable()); \
        name();                     \
    }                               \
    TEST(avx2_##name) {             \
        use(mu_kernels_avx2());     \
        name();                     \
    }                               \
    TEST(avx512_##name) {           \
        use(mu_kernels_avx512());   \
        name();                     \
    }                               \
    static void name(void)

typedef struct problem {
    muster_dtype dtype;
    muster_op op;
    int source_count;
    size_t count;
    size_t bytes;
    char *allocations[MOST_SOURCES];
    const void *sources[MOST_SOURCES];
    char *expected;
} problem;

/* Sources end where their allocations do, so the address sanitizer sees a read too far. */
static problem pose(muster_dtype dtype, muster_op op, int source_count, size_t count) {
    static uint64_t state;
    size_t size = serial_size(dtype);
    problem p = {.dtype = dtype,
                 .op = op,
                 .source_count = source_count,
                 .count = count,
                 .bytes = count * size};
    for (int i = 0; i < source_count; i++) {
        size_t offset = test_random(&state) % 9 * size;
        p.allocations[i] = test_alloc(offset + p.bytes);
        p.sources[i] = p.allocations[i] + offset;
        values_fill_any(p.allocations[i] + offset, count, dtype, test_random(&state));
    }
    p.expected = test_alloc(p.bytes);
    return p;
}

static void solve(problem *p) {
    serial_reduce(p->expected, p->sources, p->source_count, p->count, p->dtype, p->op);
}

static void discard(problem *p) {
    for (int i = 0; i < p->source_count; i++)
        free(p->allocations[i]);
    free(p->expected);
}

static void check_result(const problem *p, const void *result) {
    if (memcmp(result, p->expected, p->bytes) != 0) {
        size_t i = 0;
        while (serial_get(result, i, p->dtype) == serial_get(p->expected, i, p->dtype))
            i++;
        FAIL("%s of %d x %zu x %s: element %zu is %#" PRIx64 ", not %#" PRIx64
             "; the first source has %#" PRIx64,
             muster_op_name(p->op), p->source_count, p->count, muster_dtype_name(p->dtype), i,
             serial_get(result, i, p->dtype), serial_get(p->expected, i, p->dtype),
             serial_get(p->sources[0], i, p->dtype));
    }
}

/* `variant` picks the alignment, streaming, a second copy, and working in place. */
static void check_kernel(const mu_kernel_set *kernels, const problem *p, uint64_t variant) {
    size_t offset = GUARD + (variant >> 8) % 64 * serial_size(p->dtype);
    char *room = test_alloc(offset + p->bytes + GUARD), *out = room + offset;
    char *copy = variant & 2 ? test_alloc(p->bytes) : NULL;
    test_fill(out - GUARD, GUARD, GUARD_SEED);
    test_fill(out + p->bytes, GUARD, GUARD_SEED);
    const void *sources[MOST_SOURCES];
    memcpy(sources, p->sources, sizeof sources);
    if (variant & 4) {
        size_t which = (variant >> 16) % p->source_count;
        sources[which] = memcpy(out, sources[which], p->bytes);
    }
    kernels->reducers[p->dtype][p->op](&(mu_reduction){.sources = sources,
                                                       .source_count = p->source_count,
                                                       .count = p->count,
                                                       .out = out,
                                                       .copy = copy,
                                                       .streaming = variant & 1});
    check_result(p, out);
    if (copy)
        check_result(p, copy);
    CHECK(test_holds(out - GUARD, GUARD, GUARD_SEED) &&
          test_holds(out + p->bytes, GUARD, GUARD_SEED));
    free(room);
    free(copy);
}

static void for_each_reduction(void (*check)(muster_dtype, muster_op)) {
    for (int dtype = 0; dtype < SERIAL_DTYPES; dtype++) {
        for (int op = 0; op < SERIAL_OPS; op++) {
            CHECK_EQ(set->reducers[dtype][op] != NULL, serial_applies(dtype, op));
            if (serial_applies(dtype, op))
                check(dtype, op);
        }
    }
}

static void check_lengths(muster_dtype dtype, muster_op op) {
    static uint64_t state = 1;
    for (int round = 0; round < 72; round++) {
        size_t most = round % 8 == 0 ? 3000 : 600 / serial_size(dtype);
        size_t count = round < 20 ? (size_t)round : test_random(&state) % most;
        problem p = pose(dtype, op, 1 + round % MOST_SOURCES, count);
        solve(&p);
        check_kernel(set, &p, test_random(&state));
        check_kernel(set, &p, test_random(&state));
        check_kernel(mu_kernels_portable(), &p, test_random(&state));
        discard(&p);
    }
}

TEST_EACH_SET(matches_the_model_at_any_length_and_alignment) {
    for_each_reduction(check_lengths);
}

/* Every pair of 8-bit elements; every 16-bit element against a random one. */
static void check_every_pattern(muster_dtype dtype, muster_op op) {
    if (serial_size(dtype) > 2)
        return;
    problem p = pose(dtype, op, 2, 1 << 16);
    for (size_t i = 0; i < p.count; i++) {
        serial_put((void *)p.sources[0], i, dtype, i);
        if (serial_size(dtype) == 1)
            serial_put((void *)p.sources[1], i, dtype, i >> 8);
    }
    solve(&p);
    check_kernel(set, &p, 0);
    discard(&p);
}

TEST_EACH_SET(is_right_for_every_small_bit_pattern) {
    for_each_reduction(check_every_pattern);
}

#if defined(__x86_64__)
/* Flush to zero, denormals are zero, round towards zero, trap on all but inexact results. */
#define ODD_FLOAT_MODE 0xf040
#else
/* Flush to zero, round towards zero, default NaN, the other format of half floats. */
#define ODD_FLOAT_MODE 0x7c00000
#endif

static void check_odd_float_mode(muster_dtype dtype, muster_op op) {
    problem p = pose(dtype, op, 3, 2001);
    solve(&p);
    mu_float_mode_set(ODD_FLOAT_MODE);
    check_kernel(set, &p, 0);
    CHECK_EQ(mu_float_mode_get(), ODD_FLOAT_MODE);
    mu_float_mode_set(MU_FLOAT_MODE_DEFAULT);
    discard(&p);
}

TEST_EACH_SET(ignores_and_keeps_the_callers_float_mode) {
    for_each_reduction(check_odd_float_mode);
}

static void run_stage(const problem *p, mu_stage stage, const void *const *sources, int count,
                      void *out) {
    mu_reduction reduction = {.sources = sources,
                              .source_count = count,
                              .divisor = stage == MU_PARTIALS_TO_ELEMENTS ? p->source_count : 0,
                              .count = p->count,
                              .out = out};
    mu_kernels_reduce_stage(set, &reduction, p->dtype, p->op, stage);
}

/* Left to right, ((0 1 2) 3 4) 5 6 is the same as one fold of all seven. */
static void check_stages(muster_dtype dtype, muster_op op) {
    problem p = pose(dtype, op, 7, 1237);
    solve(&p);
    CHECK(mu_partial_size(dtype, op) <= MU_LARGEST_PARTIAL);
    size_t bytes = p.count * mu_partial_size(dtype, op);
    char *room = test_alloc(5 * bytes + 1), *total = room + 1, *out = test_alloc(p.bytes);
    const void *partials[5] = {total};
    run_stage(&p, MU_ELEMENTS_TO_PARTIAL, p.sources, 3, total);
    for (int i = 1; i < 5; i++) {
        partials[i] = total + i * bytes;
        run_stage(&p, MU_ELEMENTS_TO_PARTIAL, p.sources + 2 + i, 1, total + i * bytes);
    }
    run_stage(&p, MU_PARTIALS_TO_PARTIAL, partials, 3, total);
    const void *last[] = {total, partials[3], partials[4]};
    run_stage(&p, MU_PARTIALS_TO_ELEMENTS, last, 3, out);
    check_result(&p, out);

    memset(out, 0, p.bytes);
    run_stage(&p, MU_ELEMENTS_TO_PARTIAL, p.sources, p.source_count, total);
    run_stage(&p, MU_PARTIALS_TO_ELEMENTS, partials, 1, out);
    check_result(&p, out);
    free(room);
    free(out);
    discard(&p);
}

TEST_EACH_SET(rounds_once_across_stages) {
    for_each_reduction(check_stages);
}

/* Written out, so that the model and the kernels cannot be wrong together. */
static const struct {
    muster_dtype dtype;
    muster_op op;
    uint64_t inputs[3];
    uint64_t result;
} known[] = {
    {MUSTER_I32, MUSTER_AVG, {1, 2, 4}, 2},
    {MUSTER_I8, MUSTER_AVG, {0xff, 0xfe, 0xfc}, 0xfe},
    {MUSTER_U8, MUSTER_AVG, {255, 255, 254}, 254},
    {MUSTER_I64, MUSTER_AVG, {INT64_MAX, INT64_MAX, INT64_MAX}, INT64_MAX},
    {MUSTER_I32, MUSTER_SUM, {INT32_MAX, 1, 0}, 0x80000000},
    {MUSTER_BOOL, MUSTER_SUM, {1, 1, 1}, 1},
    {MUSTER_BOOL, MUSTER_BAND, {1, 2, 4}, 1},
    {MUSTER_BF16, MUSTER_SUM, {0x4380, 0x3f80, 0x3f80}, 0x4381}, /* 256 + 1 + 1 */
    {MUSTER_BF16, MUSTER_SUM, {0x4380, 0x3f80, 0}, 0x4380},      /* 257 is a tie */
    {MUSTER_BF16, MUSTER_SUM, {0x4381, 0x3f80, 0}, 0x4382},      /* and so is 259 */
    {MUSTER_F16, MUSTER_AVG, {0x7bff, 0x7bff, 0x7bff}, 0x7bff},
    {MUSTER_F16, MUSTER_SUM, {0x7c00, 0xfc00, 0}, 0x7e00},
    {MUSTER_F32, MUSTER_MIN, {0, 0x80000000, 0}, 0x80000000},
    {MUSTER_F32, MUSTER_MAX, {0x80000000, 0, 0x80000000}, 0},
    {MUSTER_F32, MUSTER_MAX, {0, 0xff800001, 0x7f800000}, 0x7fc00000},
    {MUSTER_F32, MUSTER_SUM, {1, 1, 1}, 3},
    {MUSTER_F8E4M3, MUSTER_SUM, {0x7e, 0x58, 0}, 0x7e},    /* 448 + 16 is a tie */
    {MUSTER_F8E4M3, MUSTER_SUM, {0x7e, 0x58, 0x38}, 0x7f}, /* 465 overflows */
    {MUSTER_F8E5M2, MUSTER_SUM, {0xfb, 0xfb, 0}, 0xfc},
};

TEST_EACH_SET(gives_known_answers) {
    for (size_t k = 0; k < MU_LENGTH(known); k++) {
        problem p = pose(known[k].dtype, known[k].op, 3, 301);
        for (size_t i = 0; i < p.count; i++) {
            for (int source = 0; source < 3; source++)
                serial_put((void *)p.sources[source], i, p.dtype, known[k].inputs[source]);
            serial_put(p.expected, i, p.dtype, known[k].result);
        }
        check_kernel(set, &p, 0);
        discard(&p);
    }
}

TEST(the_widest_set_is_chosen) {
    const mu_kernel_set *widest = mu_kernels_avx512() ? mu_kernels_avx512() : mu_kernels_avx2();
    widest = widest ? widest : mu_kernels_portable();
    CHECK(mu_reducer_for(MUSTER_F32, MUSTER_SUM) == widest->reducers[MUSTER_F32][MUSTER_SUM]);
    CHECK(!mu_reducer_for(MUSTER_BOOL, MUSTER_AVG) && !mu_reducer_for(MUSTER_F32, MUSTER_BOR));
    CHECK(!mu_reducer_for((muster_dtype)99, MUSTER_SUM) &&
          !mu_reducer_for(MUSTER_I8, (muster_op)-1));
}

static void check_copy(void (*copy)(void *, const void *, size_t), size_t offset, size_t bytes) {
    static char from[65536], to[sizeof from], expected[sizeof from];
    size_t checked = offset + bytes + GUARD;
    test_fill(from, checked, 1);
    test_fill(to, checked, 2);
    memcpy(expected, to, checked);
    memcpy(expected + offset, from + bytes % 7, bytes);
    copy(to + offset, from + bytes % 7, bytes);
    CHECK(memcmp(to, expected, checked) == 0);
}

/* The longer ones reach the loops that take several pages at a time. */
TEST(copies_move_exactly_their_bytes) {
    for (size_t offset = 0; offset < 70; offset++) {
        for (size_t bytes = 0; bytes < 60000; bytes += bytes < 300 ? 1 : 4021) {
            check_copy(mu_copy_streaming, offset, bytes);
            check_copy(mu_copy_through_cache, offset, bytes);
        }
    }
}

static void check_nan_search(muster_dtype dtype) {
    problem p = pose(dtype, MUSTER_SUM, 1, 20000);
    size_t next = p.count;
    for (size_t i = p.count; i-- > 0;) {
        const char *from = (const char *)p.sources[0] + i * serial_size(dtype);
        if (serial_is_float(dtype) && isnan(serial_decode(serial_get(from, 0, dtype), dtype)))
            next = i;
        CHECK_EQ(i + mu_find_nan(from, p.count - i, dtype), next);
    }
    discard(&p);
}

TEST(finds_the_first_nan) {
    for (int dtype = 0; dtype < SERIAL_DTYPES; dtype++)
        check_nan_search(dtype);
    CHECK_EQ(mu_find_nan(NULL, 0, MUSTER_F32), 0);
}
