/* What `muster trace` is given. Whatever it takes must come out as valid JSON. */
#include "fuzz.h"

#include "trace/timeline.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct file {
    int fd;
    char path[32];
} file;

static file create_file(void) {
    file made = {.fd = memfd_create("fuzz", 0)};
    REQUIRE(made.fd >= 0);
    snprintf(made.path, sizeof made.path, "/proc/self/fd/%d", made.fd);
    return made;
}

static void check_timeline(catalog *found) {
    file output = create_file();
    catalog_sort(found);
    REQUIRE(timeline_write(found, output.path));
    off_t length = lseek(output.fd, 0, SEEK_END);
    char *text = calloc(1, length + 1);
    REQUIRE(text && pread(output.fd, text, length, 0) == length);
    REQUIRE(json_check(text, length, &(json){0}) == NULL);
    free(text);
    close(output.fd);
}

FUZZ(input) {
    file dump = create_file();
    catalog found = {0};
    REQUIRE(write(dump.fd, input.data, input.length) == (ssize_t)input.length);
    catalog_add(&found, dump.path);
    REQUIRE(found.incomplete == (found.count == 0));
    if (found.count > 0)
        check_timeline(&found);
    catalog_free(&found);
    close(dump.fd);
}
