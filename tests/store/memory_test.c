/* Every allocation of the server and of both clients fails in turn. The sanitized build sees any
 * leak. */
#include "peer.h"

#include <stdatomic.h>
#include <unistd.h>

static _Atomic int countdown;

static bool should_fail(void) {
    return countdown > 0 && --countdown == 0;
}

#define WRAP(name, parameters, arguments)                      \
    void *__real_##name parameters;                            \
    void *__wrap_##name parameters;                            \
    void *__wrap_##name parameters {                           \
        return should_fail() ? NULL : __real_##name arguments; \
    }

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are lists, already in parentheses
WRAP(malloc, (size_t bytes), (bytes))
WRAP(calloc, (size_t count, size_t bytes), (count, bytes))
WRAP(realloc, (void *data, size_t bytes), (data, bytes))
// NOLINTEND(bugprone-macro-parentheses)

static muster_status use(muster_store *store) {
    void *value = NULL;
    size_t length = 0;
    int64_t total = 0;
    muster_status status = muster_store_set(store, "n", "40", 2);
    status = status ? status : muster_store_add(store, "n", 1, &total);
    status =
        status ? status : muster_store_compare_set(store, "n", "41", 2, "42", 2, &value, &length);
    muster_store_free(value);
    value = NULL;
    status = status ? status : muster_store_get(store, "n", 0, &value, &length);
    CHECK(status != MUSTER_OK || (total == 41 && strcmp(value, "42") == 0));
    muster_store_free(value);
    return status ? status : muster_store_remove(store, "n");
}

static void fail_each_allocation(muster_status (*open_store)(muster_store **)) {
    int failures = 0;
    for (int turn = 1; countdown == 0; turn++) {
        muster_store *store = NULL;
        countdown = turn;
        muster_status status = open_store(&store);
        status = status ? status : use(store);
        muster_store_close(store);
        CHECK(status == MUSTER_OK || countdown == 0);
        CHECK(status == MUSTER_OK || status == MUSTER_ERR_SYSTEM ||
              status == MUSTER_ERR_RENDEZVOUS);
        failures += status != MUSTER_OK;
    }
    CHECK(failures > 10);
}

static muster_status serve(muster_store **store) {
    return muster_store_serve("tcp://127.0.0.1:0", store);
}

static muster_status open_file(muster_store **store) {
    unlink(peer_file_path()); /* replaying earlier turns would add allocations without end */
    return muster_store_connect(peer_file_address().text, 0, store);
}

TEST(a_served_store_fails_cleanly) {
    fail_each_allocation(serve);
}

TEST(a_file_store_fails_cleanly) {
    fail_each_allocation(open_file);
}
