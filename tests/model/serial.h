/* The rule book for reductions, one element at a time. It shares no code with the library. */
#ifndef TESTS_MODEL_SERIAL_H
#define TESTS_MODEL_SERIAL_H

#include "muster.h"

#include <stdbool.h>

enum { SERIAL_DTYPES = MUSTER_BOOL + 1, SERIAL_OPS = MUSTER_BXOR + 1 };

size_t serial_size(muster_dtype dtype);
bool serial_is_float(muster_dtype dtype);
bool serial_is_signed(muster_dtype dtype);
bool serial_applies(muster_dtype dtype, muster_op op);

/* The bits of an element. */
uint64_t serial_get(const void *data, size_t index, muster_dtype dtype);
void serial_put(void *data, size_t index, muster_dtype dtype, uint64_t bits);

/* For the floating types. Encoding rounds to nearest even. */
double serial_decode(uint64_t bits, muster_dtype dtype);
uint64_t serial_encode(double value, muster_dtype dtype);

/* Folds the sources from left to right. `out` may be one of them. */
void serial_reduce(void *out, const void *const *sources, int source_count, size_t count,
                   muster_dtype dtype, muster_op op);

#endif
