#include "bench/sizes.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define LARGEST_SIZE ((size_t)1 << 40)

static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
enum { UNIT_COUNT = sizeof units / sizeof units[0], BITS_A_UNIT = 10 };

/* A unit is its first letter or its whole name. "MB" is refused: to some it is a million. */
static int find_unit(const char *text, size_t length) {
    for (int unit = 0; unit < UNIT_COUNT; unit++) {
        if ((length <= 1 || length == strlen(units[unit])) &&
            !strncasecmp(text, units[unit], length))
            return unit;
    }
    return -1;
}

/* Moves `*at` to the next colon or the end. */
static const char *read_size(const char **at, size_t *bytes) {
    if (!isdigit((unsigned char)**at))
        return "a size is a whole number with an optional unit, such as 4096, 64K or 64MiB";
    char *end = NULL;
    unsigned long long number = strtoull(*at, &end, 10);
    size_t length = strcspn(end, ":");
    int unit = find_unit(end, length);
    if (unit < 0)
        return "a whole number may be followed by B, K, M, G, T, KiB, MiB, GiB or TiB";
    if (number > LARGEST_SIZE >> (unit * BITS_A_UNIT))
        return "a size is 1 TiB at most";
    *bytes = number << (unit * BITS_A_UNIT);
    *at = end + length;
    return NULL;
}

static const char *append(bench_sizes *sizes, size_t bytes) {
    if (sizes->count == BENCH_MOST_SIZES)
        return "there may be 256 sizes at most";
    sizes->bytes[sizes->count++] = bytes;
    return NULL;
}

static const char *append_range(bench_sizes *sizes, size_t first, size_t last, size_t factor) {
    if (first == 0 || first > last)
        return "a range must start above 0 and not end below its start";
    if (factor < 2 || factor > 1024)
        return "a range's factor is from 2 to 1024";
    for (size_t bytes = first; bytes < last; bytes *= factor)
        append(sizes, bytes); /* if the list is full, the last one says so */
    return append(sizes, last);
}

const char *bench_sizes_add(bench_sizes *sizes, const char *text) {
    size_t parts[] = {0, 0, 2};
    for (int count = 1; count <= 3; count++) {
        const char *problem = read_size(&text, &parts[count - 1]);
        if (problem)
            return problem;
        if (!*text++)
            return count == 1 ? append(sizes, parts[0])
                              : append_range(sizes, parts[0], parts[1], parts[2]);
    }
    return "a range is FIRST:LAST or FIRST:LAST:FACTOR";
}

const char *bench_size_text(size_t bytes, char *text, size_t capacity) {
    int unit = 0;
    for (; bytes && bytes % 1024 == 0 && unit + 1 < UNIT_COUNT; unit++)
        bytes /= 1024;
    snprintf(text, capacity, "%zu %s", bytes, units[unit]);
    return text;
}
