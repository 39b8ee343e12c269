/* What a file store may hold when it is opened. It works, or else it is left as it was. */
#include "fuzz.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#define NAME "fuzzed-store"

static void use(muster_store *store) {
    void *value = NULL;
    size_t length = 0;
    muster_store_add(store, "k", 1, NULL);
    REQUIRE(muster_store_set(store, "k", "new", 3) == MUSTER_OK);
    REQUIRE(muster_store_get(store, "k", 0, &value, &length) == MUSTER_OK);
    REQUIRE(length == 3 && strcmp(value, "new") == 0);
    muster_store_free(value);
    REQUIRE(muster_store_remove(store, "k") == MUSTER_OK);
    REQUIRE(muster_store_get(store, "k", 0, &value, &length) == MUSTER_PENDING);
}

/* The repair of a store's torn last record may come before the refusal. */
static void check_untouched(int fd, mu_bytes original) {
    char *now = copy_of(original);
    ssize_t length = pread(fd, now, original.length + 1, 0);
    bool is_store = memmem(original.data, original.length, "muster/format", 13);
    REQUIRE(length == (ssize_t)original.length || (is_store && length < (ssize_t)original.length));
    REQUIRE(length >= 0 && memcmp(now, original.data, length) == 0);
    free(now);
}

FUZZ(input) {
    char folder[PATH_MAX], address[PATH_MAX + 64];
    muster_store *store = NULL;
    int fd = open(NAME, O_RDWR | O_CREAT | O_TRUNC, 0600);
    REQUIRE(fd >= 0 && write(fd, input.data, input.length) == (ssize_t)input.length);
    REQUIRE(getcwd(folder, sizeof folder));
    snprintf(address, sizeof address, "file://%s/" NAME, folder);
    if (muster_store_connect(address, 10000, &store) == MUSTER_OK)
        use(store);
    else
        check_untouched(fd, input);
    muster_store_close(store);
    close(fd);
    unlink(NAME);
    REQUIRE(access(NAME ".live", F_OK) != 0);
}
