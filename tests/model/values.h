/* Seeded inputs for reductions. */
#ifndef TESTS_MODEL_VALUES_H
#define TESTS_MODEL_VALUES_H

#include "model/serial.h"

/* Any bit patterns, with many zeros, extremes, denormals, infinities, NaNs, and numbers close
 * enough in size that adding them rounds. */
void values_fill_any(void *data, size_t count, muster_dtype dtype, uint64_t seed);
/* Values for one of `ranks` sources, whose reduction is the same in any order, and whether or not
 * its steps round to the type. */
void values_fill_exact(void *data, size_t count, muster_dtype dtype, muster_op op, int rank,
                       int ranks, uint64_t seed);

#endif
