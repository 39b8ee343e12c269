#include "host/reduce/xeon.h"

#include <string.h>

#if defined(__x86_64__)

#include <immintrin.h>

#define TARGET __attribute__((target("avx512f")))

enum { PAGE = 4096, RUN = 4 * PAGE, LINE_PAIR = 2 * MU_CACHE_LINE };

TARGET void mu_xeon_copy(char *to, const char *from, size_t bytes) {
    size_t at = 0;
    mu_claim_lines(to, MU_MIN(bytes, MU_CLAIM_AHEAD));
    for (; at + MU_CACHE_LINE <= bytes; at += MU_CACHE_LINE) {
        if (at + MU_CLAIM_AHEAD < bytes)
            mu_prefetch_for_write(to + at + MU_CLAIM_AHEAD);
        _mm512_storeu_si512(to + at, _mm512_loadu_si512(from + at));
    }
    memcpy(to + at, from + at, bytes - at);
}

static inline TARGET void stream_pair(char *to, const char *from, bool has_next_run) {
    for (size_t at = 0; at < LINE_PAIR; at += MU_CACHE_LINE) {
        if (has_next_run)
            __builtin_prefetch(from + at + RUN, 0, 2);
        _mm512_stream_si512((void *)(to + at), _mm512_loadu_si512(from + at));
    }
}

TARGET size_t mu_xeon_stream_pages(char *to, const char *from, size_t bytes) {
    size_t end = bytes / RUN * RUN;
    for (size_t run = 0; run < end; run += RUN) {
        for (size_t column = run; column < run + PAGE; column += LINE_PAIR) {
            for (size_t at = column; at < run + RUN; at += PAGE)
                stream_pair(to + at, from + at, run + RUN < end);
        }
    }
    return end;
}

#else

void mu_xeon_copy(char *to, const char *from, size_t bytes) {
    memcpy(to, from, bytes);
}

size_t mu_xeon_stream_pages(char *to, const char *from, size_t bytes) {
    (void)to, (void)from, (void)bytes;
    return 0;
}

#endif
