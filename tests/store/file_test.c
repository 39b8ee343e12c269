/* What only the file store does. */
#include "peer.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

static muster_status try_open(int64_t timeout_ms, muster_store **store) {
    return muster_store_connect(peer_file_address().text, timeout_ms, store);
}

static muster_store *open_store(void) {
    muster_store *store = NULL;
    CHECK_OK(try_open(0, &store));
    return store;
}

static void append_bytes(const void *data, size_t length) {
    int fd = open(peer_file_path(), O_WRONLY | O_APPEND | O_CREAT, 0644);
    CHECK(fd >= 0 && write(fd, data, length) == (ssize_t)length);
    close(fd);
}

static void append_record(const char *key, const char *value) {
    for (const char *const *field = (const char *const[]){key, value, NULL}; *field; field++) {
        append_bytes(&(uint32_t){strlen(*field)}, sizeof(uint32_t));
        append_bytes(*field, strlen(*field));
    }
}

static void be_killed_while_using_it(void) {
    int status = 0;
    if (fork() == 0) {
        peer_check_serves(open_store());
        raise(SIGKILL);
    }
    CHECK(wait(&status) > 0 && WIFSIGNALED(status));
}

static bool has_probe(muster_store *store) {
    return muster_store_wait(store, (const char *[]){"probe"}, 1, 0) == MUSTER_OK;
}

TEST(keys_outlast_a_clean_close) {
    muster_store *store = open_store();
    peer_check_serves(store);
    muster_store_close(store);
    store = open_store();
    CHECK(has_probe(store));
    CHECK_OK(muster_store_remove(store, "probe"));
    muster_store_close(store);
    CHECK_EQ(rmdir(test_folder()), 0);
}

TEST(a_killed_jobs_keys_are_ignored) {
    be_killed_while_using_it();
    muster_store *store = open_store();
    CHECK(!has_probe(store));
    muster_store_close(store);
}

TEST(one_killed_user_does_not_make_a_live_store_stale) {
    muster_store *survivor = open_store();
    be_killed_while_using_it();
    muster_store_close(open_store());
    muster_store_close(survivor);
    muster_store *store = open_store();
    CHECK(has_probe(store));
    muster_store_close(store);
}

TEST(a_killed_jobs_file_is_refused_if_pytorch_had_it_open) {
    be_killed_while_using_it();
    append_record("refcount/", "2");
    CHECK_ERROR(try_open(0, &(muster_store *){NULL}), MUSTER_ERR_RENDEZVOUS, "stale", "remove");
}

TEST(half_a_record_is_cut_off) {
    muster_store *store = open_store();
    append_bytes("\6\0\0\0/probe\xff\0\0\0a value that was never finished, and is long", 58);
    CHECK(!has_probe(store));
    peer_check_serves(store);
    muster_store_close(store);
    store = open_store();
    peer_check_value(store, "probe", "alive");
    muster_store_close(store);
}

TEST(a_file_that_is_no_store_is_left_alone) {
    const mu_bytes contents[] = {
        mu_bytes_of("my only copy of the results\n"), {"ab", 2}, {"\0\0\0\0\0\0\0\0", 8}};
    for (size_t i = 0; i < MU_LENGTH(contents); i++) {
        char after[64];
        append_bytes(contents[i].data, contents[i].length);
        CHECK_ERROR(try_open(0, &(muster_store *){NULL}), MUSTER_ERR_RENDEZVOUS, "is no store");
        ssize_t length = read(open(peer_file_path(), O_RDONLY), after, sizeof after);
        CHECK(mu_bytes_equal(contents[i], (mu_bytes){after, (size_t)length}));
        CHECK_EQ(unlink(peer_file_path()), 0);
    }
    CHECK_EQ(rmdir(test_folder()), 0);
    CHECK_ERROR(try_open(0, &(muster_store *){NULL}), MUSTER_ERR_RENDEZVOUS, strerror(ENOENT));
}

TEST(a_damaged_count_of_users_is_refused_and_no_lock_is_left) {
    append_record("muster/users", "many");
    CHECK_ERROR(try_open(0, &(muster_store *){NULL}), MUSTER_ERR_RENDEZVOUS, "damaged", "remove");
    CHECK_EQ(unlink(peer_file_path()), 0);
    CHECK_EQ(rmdir(test_folder()), 0);
}

TEST(a_later_format_is_refused) {
    append_record("muster/format", "2");
    CHECK_ERROR(try_open(0, &(muster_store *){NULL}), MUSTER_ERR_RENDEZVOUS, "not in format 1");
}

TEST(a_lock_that_is_never_released_times_out) {
    CHECK(!flock(open(peer_file_path(), O_RDWR | O_CREAT, 0644), LOCK_EX));
    CHECK_ERROR(try_open(30, &(muster_store *){NULL}), MUSTER_ERR_TIMEOUT, "locked");
}
