/* Element-wise reductions under the rule book. Every kernel, vector or portable, gives the same
 * bits for an element, wherever it lies in a buffer of whatever length and alignment. */
#ifndef MU_HOST_REDUCE_REDUCE_H
#define MU_HOST_REDUCE_REDUCE_H

#include "muster.h"

#include <stdbool.h>

typedef struct mu_reduction {
    const void *const *sources; /* folded left to right */
    int source_count;           /* at least 1; the divisor of an average */
    size_t count;
    void *out;      /* may be one of the sources */
    void *copy;     /* NULL, or a second place for the result, which overlaps nothing */
    bool streaming; /* `out` will not be read soon, so its stores may bypass the cache */
} mu_reduction;

typedef void mu_reducer(const mu_reduction *reduction);

/* The best kernel for this processor; NULL if the op does not apply to the type. */
mu_reducer *mu_reducer_for(muster_dtype dtype, muster_op op);

/* memcpy with stores that bypass the cache, fenced at the end. */
void mu_copy_streaming(void *to, const void *from, size_t bytes);
/* The index of the first NaN; `count` if there is none, or the type has none. */
size_t mu_find_nan(const void *data, size_t count, muster_dtype dtype);

#endif
