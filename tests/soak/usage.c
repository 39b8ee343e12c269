#include "soak/usage.h"

#include "support/test.h"

#include <dirent.h>
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#if !__GLIBC_PREREQ(2, 33)
#define mallinfo2 mallinfo
#endif

static int64_t count_entries(const char *path) {
    DIR *folder = opendir(path);
    int64_t count = 0;
    CHECK(folder);
    for (const struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

static int64_t count_lines(const char *path) {
    FILE *file = fopen(path, "re");
    int64_t count = 0;
    CHECK(file);
    for (int next; (next = getc_unlocked(file)) != EOF;)
        count += next == '\n';
    fclose(file);
    return count;
}

static int64_t read_resident_kib(void) {
    char line[128], *after_size = NULL;
    FILE *file = fopen("/proc/self/statm", "re");
    CHECK(file && fgets(line, sizeof line, file));
    fclose(file);
    CHECK(strtoll(line, &after_size, 10) > 0);
    return strtoll(after_size, NULL, 10) * getpagesize() / 1024;
}

usage usage_now(void) {
    struct mallinfo2 heap = mallinfo2();
    return (usage){(int64_t)(heap.uordblks + heap.hblkhd) / 1024, read_resident_kib(),
                   count_lines("/proc/self/maps"), count_entries("/proc/self/fd"),
                   count_entries("/proc/self/task")};
}

void usage_print(int rank, int64_t laps, usage held) {
    printf("rank %d after %" PRId64 " laps: heap %" PRId64 " KiB, resident %" PRId64
           " KiB, %" PRId64 " mappings, %" PRId64 " descriptors, %" PRId64 " threads\n",
           rank, laps, held.heap_kib, held.resident_kib, held.mappings, held.descriptors,
           held.threads);
    fflush(stdout);
}
