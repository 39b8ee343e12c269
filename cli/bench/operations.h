/* The operations that can be timed, and the shapes of their buffers. */
#ifndef CLI_BENCH_OPERATIONS_H
#define CLI_BENCH_OPERATIONS_H

#include "bench/library.h"

enum {
    BENCH_REDUCES = 1 << 0,
    BENCH_IN_BLOCKS = 1 << 1,  /* the input has a block for each rank */
    BENCH_OUT_BLOCKS = 1 << 2, /* the output has a block from each rank */
    BENCH_TO_ROOT = 1 << 3,    /* only rank 0 has an output */
    BENCH_FROM_ROOT = 1 << 4,  /* only rank 0 has an input */
    BENCH_UNEVEN = 1 << 5,
    BENCH_ECHOED = 1 << 6, /* a transfer that the peer answers */
};

typedef struct bench_operation {
    const char *name;
    bench_kind kind;
    unsigned traits;
} bench_operation;

enum { BENCH_OPERATION_COUNT = 16 };
extern const bench_operation bench_operations[BENCH_OPERATION_COUNT];

/* Hyphens count as underscores. */
bool bench_is_spelling(const char *typed, const char *name);
/* NULL if there is none. */
const bench_operation *bench_find_operation(const char *name);
/* busbw over algbw, as nccl-tests defines it. */
double bench_bus_factor(const bench_operation *operation, int ranks);

/* One row of the table. */
typedef struct bench_case {
    const bench_operation *operation;
    size_t bytes; /* of the larger buffer, before rounding to whole elements and blocks */
    muster_dtype dtype;
    muster_op op;
    int style;
    int peer;      /* rank 0's partner in transfers */
    bool in_place; /* an all-reduce's input is its output */
} bench_case;

#endif
