/* The kernels of one instruction set, and the code that all the sets share. */
#ifndef MU_HOST_REDUCE_KERNELS_H
#define MU_HOST_REDUCE_KERNELS_H

#include "host/reduce/reduce.h"
#include "op/signature.h"

/* Bytes that a kernel's main loop takes at a time: a multiple of four of the widest vectors. */
#define MU_REDUCE_BLOCK 256

/* Converts between a half or fp8 type and f32. */
typedef void mu_converter(void *to, const void *from, size_t count);

typedef struct mu_kernel_set {
    mu_reducer *reducers[MU_DTYPE_COUNT][MU_OP_COUNT];
    mu_converter *widen[MU_DTYPE_COUNT];
    mu_converter *narrow[MU_DTYPE_COUNT];
    /* Whole cache lines, to the start of one, with no fence. */
    void (*stream_lines)(void *to, const void *from, size_t bytes);
} mu_kernel_set;

/* NULL where the processor lacks the instructions. */
const mu_kernel_set *mu_kernels_portable(void);
const mu_kernel_set *mu_kernels_avx2(void);
const mu_kernel_set *mu_kernels_avx512(void);
const mu_kernel_set *mu_kernels_best(void);

/* Both loops reduce the bytes from `at` up to `end` of each buffer. */
typedef struct mu_kernel {
    /* Takes whole blocks, and `out + at` starts a cache line if it streams. It stops short of a
     * result that has a NaN in it, and returns how far it got. */
    size_t (*blocks)(const mu_reduction *reduction, size_t at, size_t end);
    /* Takes any whole elements. */
    void (*edge)(const mu_reduction *reduction, size_t at, size_t end);
    size_t element_size;
    bool copies_lone_source;
} mu_kernel;

/* located.c, for the types that carry a location. */
mu_reducer *mu_located_reducer(muster_dtype dtype, muster_op op);
size_t mu_located_find_nan(const void *data, size_t count, muster_dtype dtype);

void mu_kernel_run(const mu_reduction *reduction, const mu_kernel *kernel);
/* The result is the first source. */
void mu_reduction_copy(const mu_reduction *reduction, size_t bytes);
void mu_kernels_reduce_stage(const mu_kernel_set *set, const mu_reduction *reduction,
                             muster_dtype dtype, muster_op op, mu_stage stage);

static inline int mu_reduction_divisor(const mu_reduction *reduction) {
    return reduction->divisor ? reduction->divisor : reduction->source_count;
}

static inline bool mu_reduction_is_lone(const mu_reduction *reduction) {
    return reduction->source_count == 1 && reduction->divisor <= 1;
}

#endif
