/* Element-wise reductions by the rules of docs/rules.md. Every kernel, vector or portable, gives
 * the same bits for an element, wherever it lies in a buffer of whatever length and alignment, and
 * whatever the caller's rounding and flush-to-zero modes.
 *
 *  - Integers wrap, but an average is that of the true sum, rounded towards zero.
 *  - Half and fp8 types accumulate in f32 and round once, to nearest even.
 *  - What is too large becomes infinite; in e4m3, which has no infinity, it becomes NaN.
 *  - A NaN wins min and max, and comes out as the type's one positive quiet NaN. -0 is below +0.
 *  - A bool is true unless it is zero, and comes out as 0 or 1.
 *  - Bools apart, a lone source is copied bit for bit. */
#ifndef MU_HOST_REDUCE_REDUCE_H
#define MU_HOST_REDUCE_REDUCE_H

#include "muster.h"

#include <stdbool.h>

typedef struct mu_reduction {
    const void *const *sources; /* folded left to right */
    int source_count;           /* at least 1 */
    int divisor;                /* of an average; 0: source_count */
    size_t count;
    void *out;  /* may be one of the sources, if their elements have the same size */
    void *copy; /* NULL, or a second place for the result, which with two or more sources may be one
                 */
    bool streaming; /* `out` will not be read soon, so its stores may bypass the cache */
} mu_reduction;

typedef void mu_reducer(const mu_reduction *reduction);

/* The best kernel for this processor; NULL if the op does not apply to the type. */
mu_reducer *mu_reducer_for(muster_dtype dtype, muster_op op);

/* A reduction in stages carries partials between them: results that are neither rounded to the
 * type nor divided yet. They mean the same on every machine, and need no alignment. */
typedef enum mu_stage {
    MU_ELEMENTS_TO_ELEMENTS = 0,
    MU_ELEMENTS_TO_PARTIAL = 1,
    MU_PARTIALS_TO_ELEMENTS = 2, /* an average needs `divisor`: the number of ranks */
    MU_PARTIALS_TO_PARTIAL = 3
} mu_stage;

#define MU_LARGEST_PARTIAL 16

/* Bytes in the partial of one element. Where that is the element's own size, an element is a valid
 * partial as it stands. */
size_t mu_partial_size(muster_dtype dtype, muster_op op);
/* The op must apply to the type. */
void mu_reduce_stage(const mu_reduction *reduction, muster_dtype dtype, muster_op op,
                     mu_stage stage);

/* memcpy with stores that bypass the cache, fenced at the end. */
void mu_copy_streaming(void *to, const void *from, size_t bytes);
/* The index of the first NaN; `count` if there is none, or the type has none. */
size_t mu_find_nan(const void *data, size_t count, muster_dtype dtype);

#endif
