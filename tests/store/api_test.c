/* The public store API, on both kinds of store. */
#include "peer.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 4, ADDS = 200 };

static muster_store *connect_to(peer_address address, int64_t timeout_ms) {
    muster_store *store = NULL;
    CHECK_OK(muster_store_connect(address.text, timeout_ms, &store));
    return store;
}

static void on_both_kinds(void (*body)(muster_store *store)) {
    muster_store *stores[] = {peer_serve(), connect_to(peer_file_address(), 0)};
    for (size_t i = 0; i < MU_LENGTH(stores); i++) {
        body(stores[i]);
        muster_store_close(stores[i]);
    }
}

#define STORE_TEST(name)                          \
    static void name##_body(muster_store *store); \
    TEST(name) {                                  \
        on_both_kinds(name##_body);               \
    }                                             \
    static void name##_body(muster_store *store)

STORE_TEST(values_of_every_size_come_back_whole) {
    const size_t sizes[] = {0, 1, 4097, MU_STORE_LONGEST_VALUE};
    for (size_t i = 0; i < MU_LENGTH(sizes); i++) {
        void *sent = test_alloc(sizes[i]);
        void *value = NULL;
        size_t length = 1;
        test_fill(sent, sizes[i], i);
        CHECK_OK(muster_store_set(store, "-key", sent, sizes[i]));
        CHECK_OK(muster_store_get(store, "-key", 0, &value, &length));
        CHECK(length == sizes[i] && test_holds(value, length, i) && !((char *)value)[length]);
        muster_store_free(value);
        free(sent);
    }
}

STORE_TEST(an_absent_key_is_pending) {
    const char *keys[] = {"here", "gone"};
    void *value = &value;
    CHECK_OK(muster_store_set(store, "here", NULL, 0));
    CHECK_OK(muster_store_set(store, "gone", NULL, 0));
    CHECK_OK(muster_store_wait(store, keys, 2, 0));
    CHECK_OK(muster_store_remove(store, "gone"));
    CHECK_OK(muster_store_remove(store, "gone"));
    CHECK_STATUS(muster_store_wait(store, keys, 2, 5), MUSTER_PENDING);
    CHECK_STATUS(muster_store_get(store, "gone", 0, &value, &(size_t){0}), MUSTER_PENDING);
    CHECK(!value);
    CHECK_OK(muster_store_wait(store, NULL, 0, 0));
}

static void check_swap(muster_store *store, const char *expected, const char *desired,
                       const char *result) {
    void *value = NULL;
    size_t length = 0;
    CHECK_OK(muster_store_compare_set(store, "k", expected, strlen(expected), desired,
                                      strlen(desired), &value, &length));
    CHECK(length == strlen(result) && strcmp(value, result) == 0);
    muster_store_free(value);
}

STORE_TEST(compare_set_returns_what_the_key_holds) {
    check_swap(store, "old", "new", "");
    check_swap(store, "", "first", "first");
    check_swap(store, "", "second", "first");
    check_swap(store, "first", "first", "first");
    check_swap(store, "first", "third", "third");
}

static void *count_up(void *store) {
    for (int i = 0; i < ADDS; i++)
        CHECK_OK(muster_store_add(store, "count", 1, NULL));
    peer_check_value(store, "go", "now");
    return NULL;
}

STORE_TEST(threads_share_a_handle_and_one_that_waits_blocks_no_other) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, count_up, store));
    for (int64_t total = 0; total != THREADS * ADDS; test_sleep_ms(1))
        CHECK_OK(muster_store_add(store, "count", 0, &total));
    CHECK_OK(muster_store_set(store, "go", "now", 3));
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}

STORE_TEST(bad_arguments_are_refused_and_the_store_goes_on) {
    char *long_key = memset(test_alloc(MU_STORE_LONGEST_KEY + 1), 'k', MU_STORE_LONGEST_KEY);
    CHECK_ERROR(muster_store_set(store, long_key, "", 0), MUSTER_ERR_INVALID, "8191 bytes");
    CHECK_OK(muster_store_set(store, long_key + 1, "", 0));
    CHECK_OK(muster_store_remove(store, long_key + 1));
    CHECK_ERROR(muster_store_set(store, "k", "", MU_STORE_LONGEST_VALUE + 1), MUSTER_ERR_INVALID,
                "8388608 bytes");
    CHECK_ERROR(muster_store_set(store, NULL, "", 0), MUSTER_ERR_INVALID, "key is NULL");
    CHECK_ERROR(muster_store_set(store, "k", NULL, 1), MUSTER_ERR_INVALID, "NULL");
    CHECK_ERROR(muster_store_get(store, "k", 0, NULL, NULL), MUSTER_ERR_INVALID, "NULL");
    CHECK_ERROR(muster_store_remove(NULL, "k"), MUSTER_ERR_INVALID, "store is NULL");
    CHECK_OK(muster_store_set(store, "word", "x", 1));
    CHECK(muster_store_add(store, "word", 1, NULL) > MUSTER_PENDING);
    CHECK_TEXT(muster_last_error(), "holds no number");
    peer_check_value(store, "word", "x");
    free(long_key);
}

STORE_TEST(a_forked_child_is_refused_and_disturbs_nothing) {
    int status = 0;
    peer_check_serves(store);
    if (fork() == 0) {
        CHECK_ERROR(muster_store_remove(store, "probe"), MUSTER_ERR_INVALID, "fork");
        muster_store_close(store);
        _exit(EXIT_SUCCESS);
    }
    CHECK(wait(&status) > 0 && status == 0);
    peer_check_value(store, "probe", "alive");
}

TEST(waiting_for_ever_ends_at_the_stores_deadline) {
    muster_store *store = connect_to(peer_file_address(), 30);
    CHECK_ERROR(muster_store_get(store, "a\nb", MUSTER_FOREVER, &(void *){NULL}, &(size_t){0}),
                MUSTER_ERR_TIMEOUT, "key \"a\\nb\" did not appear");
    CHECK_EQ(muster_store_port(store), -1);
    muster_store_close(store);
}

TEST(a_store_that_has_stopped_is_an_error_and_frees_its_port) {
    muster_store *server = peer_serve();
    peer_address address = peer_tcp_address("127.0.0.1", muster_store_port(server));
    muster_store *client = connect_to(address, 0);
    muster_store_close(server);
    for (int attempt = 0; attempt < 2; attempt++)
        CHECK_ERROR(muster_store_remove(client, "k"), MUSTER_ERR_RENDEZVOUS, "lost the store");
    CHECK_OK(muster_store_serve(address.text, &server));
    peer_check_serves(client);
    muster_store_close(client);
    muster_store_close(server);
}

TEST(bad_addresses_are_refused_with_the_reason) {
    static const char *const cases[][2] = {
        {"127.0.0.1:1", "tcp://host:port or file:///path"},
        {"", "tcp://host:port or file:///path"},
        {"tcp://127.0.0.1", "with a port"},
        {"tcp://127.0.0.1:65536", "with a port"},
        {"tcp://127.0.0.1:12x", "with a port"},
        {"tcp://127.0.0.1:0", "above 0"},
        {"tcp://[::1]", "with a port"},
        {"tcp://::1:80", "in brackets"},
        {"tcp://:80", "host name or an IP address"},
        {"tcp://127.0.0.256:80", "host name or an IP address"},
        {"tcp://a\nb:80", "\"a\\nb\""},
        {"file://relative", "absolute"},
    };
    muster_store *store = NULL;
    for (size_t i = 0; i < MU_LENGTH(cases); i++)
        CHECK_ERROR(muster_store_connect(cases[i][0], 1, &store), MUSTER_ERR_INVALID, cases[i][1]);
    CHECK_ERROR(muster_store_connect(NULL, 1, &store), MUSTER_ERR_INVALID, "NULL");
    CHECK_ERROR(muster_store_serve(peer_file_address().text, &store), MUSTER_ERR_INVALID, "tcp://");
    CHECK(!store);
}
