/* Byte counts as people write them. */
#ifndef CLI_BENCH_SIZES_H
#define CLI_BENCH_SIZES_H

#include <stddef.h>

enum { BENCH_MOST_SIZES = 256 };

typedef struct bench_sizes {
    size_t bytes[BENCH_MOST_SIZES];
    int count;
} bench_sizes;

/* Appends a size ("4096", "8B", "64M", "64MiB"; 1 TiB at most) or a range ("8:64M" doubles,
 * "8:64M:4" quadruples; both ends are included). Returns NULL, or what is wrong with the text. */
const char *bench_sizes_add(bench_sizes *sizes, const char *text);
/* "8 B", "64 KiB", "4100 B": the largest unit that is exact. */
const char *bench_size_text(size_t bytes, char *text, size_t capacity);

#endif
