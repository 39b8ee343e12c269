/* What this process holds. */
#ifndef TESTS_SOAK_USAGE_H
#define TESTS_SOAK_USAGE_H

#include <stdint.h>

typedef struct usage {
    int64_t heap_kib; /* allocated and not freed */
    int64_t resident_kib;
    int64_t mappings;
    int64_t descriptors;
    int64_t threads;
} usage;

usage usage_now(void);
void usage_print(int rank, int64_t laps, usage held);

#endif
