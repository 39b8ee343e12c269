/* The data that is sent, and what must arrive.
 *
 * A block repeats one tile, so that filling and checking run at the speed of memory. The tile's
 * length is prime, so a chunk that lands in the wrong place does not match. Operands of reductions
 * are small integers whose every partial result the dtype holds exactly, in any order. */
#ifndef CLI_BENCH_PATTERN_H
#define CLI_BENCH_PATTERN_H

#include "bench/operations.h"

enum { BENCH_TILE_ELEMENTS = 1021, BENCH_ALL_RANKS = -1 };

typedef struct bench_tile {
    size_t element_size;
    uint64_t slack; /* units in the last place by which an element may be off */
    unsigned char bytes[BENCH_TILE_ELEMENTS * sizeof(uint64_t)];
} bench_tile;

bool bench_can_reduce(muster_dtype dtype, muster_op op);
/* Block number `block` of rank `source`'s input; with BENCH_ALL_RANKS, the reduction of them. */
void bench_tile_make(bench_tile *tile, const bench_case *what, int ranks, int source, int block);
void bench_tile_fill(const bench_tile *tile, unsigned char *data, size_t count);
/* The index of the first wrong element, or `count`. */
size_t bench_tile_check(const bench_tile *tile, const unsigned char *data, size_t count);
/* An element's bits. */
uint64_t bench_element(const unsigned char *data, size_t element_size, size_t index);

#endif
