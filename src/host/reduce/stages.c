/* Reductions whose accumulator is wider than the type. They go piece by piece through buffers that
 * stay in the first-level cache, so memory is still passed over once. */
#include "host/reduce/float_mode.h"
#include "host/reduce/kernels.h"

#define PIECE_BYTES 4096

__extension__ typedef __int128 int128;

typedef struct staged {
    const mu_kernel_set *set;
    const mu_reduction *reduction;
    muster_dtype dtype;
    muster_op op;
    bool from_partials;
    bool to_partial;
    size_t partial_size;
} staged;

typedef struct integer_average {
    mu_converter *widen;
    void (*divide)(void *to, const void *sums, size_t count, int divisor);
} integer_average;

#define INTEGER_AVERAGE(name, type, sum_type)                                          \
    static void widen_##name(void *to, const void *from, size_t count) {               \
        for (size_t i = 0; i < count; i++) {                                           \
            type element;                                                              \
            memcpy(&element, (const char *)from + i * sizeof element, sizeof element); \
            ((sum_type *)to)[i] = (sum_type)element;                                   \
        }                                                                              \
    }                                                                                  \
    static void divide_##name(void *to, const void *sums, size_t count, int divisor) { \
        for (size_t i = 0; i < count; i++)                                             \
            ((type *)to)[i] = (type)(((const sum_type *)sums)[i] / divisor);           \
    }

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types */
INTEGER_AVERAGE(i8, int8_t, int64_t)
INTEGER_AVERAGE(u8, uint8_t, int64_t)
INTEGER_AVERAGE(i16, int16_t, int64_t)
INTEGER_AVERAGE(i32, int32_t, int64_t)
INTEGER_AVERAGE(u32, uint32_t, int64_t)
INTEGER_AVERAGE(i64, int64_t, int128)
INTEGER_AVERAGE(u64, uint64_t, int128)
/* NOLINTEND(bugprone-macro-parentheses) */

static const integer_average integer_averages[MU_DTYPE_COUNT] = {
    [MUSTER_I8] = {widen_i8, divide_i8},    [MUSTER_U8] = {widen_u8, divide_u8},
    [MUSTER_I16] = {widen_i16, divide_i16}, [MUSTER_I32] = {widen_i32, divide_i32},
    [MUSTER_U32] = {widen_u32, divide_u32}, [MUSTER_I64] = {widen_i64, divide_i64},
    [MUSTER_U64] = {widen_u64, divide_u64},
};

size_t mu_partial_size(muster_dtype dtype, muster_op op) {
    size_t size = mu_dtypes[dtype].size;
    if (mu_dtypes[dtype].floating)
        return MU_MAX(size, sizeof(float));
    if (op != MUSTER_AVG)
        return size;
    return size < sizeof(int64_t) ? sizeof(int64_t) : sizeof(int128);
}

static muster_op undivided(muster_op op) {
    return op == MUSTER_AVG ? MUSTER_SUM : op;
}

static void add_int128(void *sums, const void *more, size_t count) {
    __extension__ unsigned __int128 term, *totals = sums;
    for (size_t i = 0; i < count; i++) {
        memcpy(&term, (const char *)more + i * sizeof term, sizeof term);
        totals[i] += term;
    }
}

static void accumulate(const staged *job, void *totals, const void *partials, size_t count) {
    if (job->partial_size == sizeof(int128)) {
        add_int128(totals, partials, count);
        return;
    }
    muster_dtype wide = mu_dtypes[job->dtype].floating ? MUSTER_F32 : MUSTER_I64;
    const void *pair[] = {totals, partials};
    job->set->reducers[wide][undivided(job->op)](
        &(mu_reduction){.sources = pair, .source_count = 2, .count = count, .out = totals});
}

/* Returns where a piece of a source lies as partials: in `spare` if it had to be widened. */
static const void *as_partials(const staged *job, int source, size_t first, size_t count,
                               void *spare) {
    const char *data = job->reduction->sources[source];
    if (job->from_partials)
        return data + first * job->partial_size;
    mu_converter *widen = mu_dtypes[job->dtype].floating ? job->set->widen[job->dtype]
                                                         : integer_averages[job->dtype].widen;
    widen(spare, data + first * mu_dtypes[job->dtype].size, count);
    return spare;
}

static void to_elements(const staged *job, void *elements, void *totals, size_t count) {
    int divisor = mu_reduction_divisor(job->reduction);
    if (!mu_dtypes[job->dtype].floating) {
        integer_averages[job->dtype].divide(elements, totals, count, divisor);
        return;
    }
    if (job->op == MUSTER_AVG) {
        const void *sum[] = {totals};
        job->set->reducers[MUSTER_F32][MUSTER_AVG](&(mu_reduction){
            .sources = sum, .source_count = 1, .divisor = divisor, .count = count, .out = totals});
    }
    job->set->narrow[job->dtype](elements, totals, count);
}

static void reduce_piece(const staged *job, size_t first, size_t count) {
    _Alignas(MU_CACHE_LINE) char totals[PIECE_BYTES];
    _Alignas(MU_CACHE_LINE) char spare[PIECE_BYTES];
    const mu_reduction *reduction = job->reduction;
    const void *start = as_partials(job, 0, first, count, totals);
    if (start != totals)
        memcpy(totals, start, count * job->partial_size);
    for (int source = 1; source < reduction->source_count; source++)
        accumulate(job, totals, as_partials(job, source, first, count, spare), count);

    const char *result = job->to_partial ? totals : spare;
    size_t size = job->to_partial ? job->partial_size : mu_dtypes[job->dtype].size;
    if (!job->to_partial)
        to_elements(job, spare, totals, count);
    memcpy((char *)reduction->out + first * size, result, count * size);
    if (reduction->copy)
        memcpy((char *)reduction->copy + first * size, result, count * size);
}

static void reduce_in_pieces(const staged *job) {
    size_t piece = PIECE_BYTES / job->partial_size;
    size_t count = job->reduction->count;
    uint64_t mode = mu_float_mode_enter();
    for (size_t first = 0; first < count; first += piece)
        reduce_piece(job, first, MU_MIN(piece, count - first));
    mu_float_mode_leave(mode);
}

void mu_kernels_reduce_stage(const mu_kernel_set *set, const mu_reduction *reduction,
                             muster_dtype dtype, muster_op op, mu_stage stage) {
    staged job = {.set = set,
                  .reduction = reduction,
                  .dtype = dtype,
                  .op = op,
                  .from_partials = stage & MU_PARTIALS_TO_ELEMENTS,
                  .to_partial = stage & MU_ELEMENTS_TO_PARTIAL,
                  .partial_size = mu_partial_size(dtype, op)};
    if (job.partial_size == mu_dtypes[dtype].size)
        set->reducers[dtype][job.to_partial ? undivided(op) : op](reduction);
    else if (stage == MU_PARTIALS_TO_PARTIAL && mu_dtypes[dtype].floating)
        set->reducers[MUSTER_F32][undivided(op)](reduction);
    else if (stage == MU_ELEMENTS_TO_ELEMENTS && mu_reduction_is_lone(reduction))
        mu_reduction_copy(reduction, reduction->count * mu_dtypes[dtype].size);
    else
        reduce_in_pieces(&job);
}

void mu_reduce_stage(const mu_reduction *reduction, muster_dtype dtype, muster_op op,
                     mu_stage stage) {
    if (stage == MU_ELEMENTS_TO_ELEMENTS || mu_dtype_is_located(dtype))
        mu_reducer_for(dtype, op)(reduction);
    else
        mu_kernels_reduce_stage(mu_kernels_best(), reduction, dtype, op, stage);
}
