/* Ways to move data that are faster on Intel's processors with AVX-512. On AMD's they were measured
 * slower, the last one by a factor of three. */
#ifndef MU_HOST_REDUCE_XEON_H
#define MU_HOST_REDUCE_XEON_H

#include "base/compiler.h"

#include <stdbool.h>

static inline bool mu_is_xeon(void) {
#if defined(__x86_64__)
    return __builtin_cpu_is("intel") && __builtin_cpu_supports("avx512f");
#else
    return false;
#endif
}

/* Stores wait for lines that other cores hold a few at a time. So a loop claims such lines, by
 * prefetching them for writing, this far ahead. */
#define MU_CLAIM_AHEAD ((size_t)16 * MU_CACHE_LINE)

static inline void mu_claim_lines(const char *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += MU_CACHE_LINE)
        mu_prefetch_for_write(start + at);
}

/* memcpy that claims its lines. */
void mu_xeon_copy(char *to, const char *from, size_t bytes);
/* Streams to the start of a line, with no fence. It reads several pages side by side, since the
 * processor reads ahead only within a page. Returns how far it got. */
size_t mu_xeon_stream_pages(char *to, const char *from, size_t bytes);

#endif
