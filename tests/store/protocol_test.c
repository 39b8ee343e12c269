/* The server, byte for byte. */
#include "base/clock.h"
#include "base/fork.h"
#include "base/socket.h"
#include "peer.h"

#include <stdlib.h>

static muster_store *store;
static int port;

static int first_client(void) {
    store = peer_serve();
    port = muster_store_port(store);
    return peer_greet(port);
}

/* A test whose body talks to a fresh store over `fd`. */
#define WIRE_TEST(name)              \
    static void name##_body(int fd); \
    TEST(name) {                     \
        name##_body(first_client()); \
        muster_store_close(store);   \
    }                                \
    static void name##_body(int fd)

WIRE_TEST(values_are_set_appended_listed_and_deleted) {
    peer_send(fd, "bss", MU_STORE_SET, "a", "1");
    peer_send(fd, "bss", MU_STORE_APPEND, "a", "23");
    peer_send(fd, "bss", MU_STORE_APPEND, "b", "new");
    peer_send(fd, "bqssss", MU_STORE_MULTI_SET, 2, "c", "", "d", "4");
    peer_send(fd, "bqsss", MU_STORE_MULTI_GET, 3, "a", "absent", "b");
    PEER_EXPECT(fd, "sss", "123", "", "new");
    peer_send(fd, "bqssbqss", MU_STORE_CHECK, 2, "a", "c", MU_STORE_CHECK, 2, "a", "absent");
    PEER_EXPECT(fd, "bb", 0, 1);
    peer_send(fd, "b", MU_STORE_NUM_KEYS);
    PEER_EXPECT(fd, "q", 4);
    for (const char *const *key = (const char *const[]){"a", "b", "c", NULL}; *key; key++) {
        peer_send(fd, "bsbs", MU_STORE_DELETE, *key, MU_STORE_DELETE, *key);
        PEER_EXPECT(fd, "qq", 1, 0);
    }
    peer_send(fd, "bbs", MU_STORE_LIST_KEYS, MU_STORE_GET, "d");
    PEER_EXPECT(fd, "qss", 1, "d", "4");
}

WIRE_TEST(compare_set_follows_pytorchs_table) {
    peer_send(fd, "bsssbqs", MU_STORE_COMPARE_SET, "k", "old", "new", MU_STORE_CHECK, 1, "k");
    PEER_EXPECT(fd, "sb", "old", 1);
    peer_send(fd, "bsss", MU_STORE_COMPARE_SET, "k", "", "first");
    peer_send(fd, "bsss", MU_STORE_COMPARE_SET, "k", "wrong", "second");
    peer_send(fd, "bsss", MU_STORE_COMPARE_SET, "k", "first", "third");
    PEER_EXPECT(fd, "sss", "first", "first", "third");
}

WIRE_TEST(counters_are_decimal_text) {
    peer_send(fd, "bsqbs", MU_STORE_ADD, "n", -7, MU_STORE_GET, "n");
    PEER_EXPECT(fd, "qs", -7, "-7");
    peer_send(fd, "bssbsq", MU_STORE_SET, "n", "12x", MU_STORE_ADD, "n", 1);
    PEER_EXPECT(fd, "q", 13);
    peer_send(fd, "bssbsq", MU_STORE_SET, "n", "9223372036854775807", MU_STORE_ADD, "n", 1);
    CHECK(peer_is_dropped(fd));
}

WIRE_TEST(a_wait_ends_when_every_key_has_been_set) {
    int writer = peer_greet(port);
    peer_send(fd, "bqsss", MU_STORE_WAIT, 3, "a", "b", "a");
    PEER_SYNC(fd);
    peer_send(writer, "bssbsb", MU_STORE_SET, "a", "", MU_STORE_DELETE, "a", MU_STORE_NUM_KEYS);
    PEER_EXPECT(writer, "qq", 1, 0);
    PEER_SYNC(fd);
    peer_send(writer, "bsq", MU_STORE_ADD, "b", 0);
    PEER_EXPECT(fd, "b", MU_STORE_READY);
    peer_send(fd, "bq", MU_STORE_WAIT, 0);
    PEER_EXPECT(fd, "b", MU_STORE_READY);
}

WIRE_TEST(a_cancelled_or_abandoned_wait_wakes_nobody) {
    int leaver = peer_greet(port);
    peer_send(leaver, "bqss", MU_STORE_WAIT, 2, "k", "k");
    PEER_SYNC(leaver);
    mu_fd_close(&leaver);
    peer_send(fd, "bqsb", MU_STORE_WAIT, 1, "k", MU_STORE_CANCEL_WAIT);
    PEER_EXPECT(fd, "b", MU_STORE_CANCELLED);
    peer_send(fd, "bss", MU_STORE_SET, "k", "v");
    PEER_SYNC(fd);
    peer_send(fd, "bqsb", MU_STORE_WAIT, 1, "k", MU_STORE_CANCEL_WAIT);
    PEER_EXPECT(fd, "bb", MU_STORE_READY, MU_STORE_CANCELLED);
}

WIRE_TEST(queues_are_fifo_and_each_push_wakes_one) {
    int waiters[] = {peer_greet(port), peer_greet(port)};
    for (int i = 0; i < 2; i++) {
        peer_send(waiters[i], "bqs", MU_STORE_WAIT, 1, "q");
        PEER_SYNC(waiters[i]);
    }
    peer_send(fd, "bss", MU_STORE_QUEUE_PUSH, "q", "x");
    PEER_EXPECT(waiters[0], "b", MU_STORE_READY);
    PEER_SYNC(waiters[1]);
    peer_send(fd, "bss", MU_STORE_QUEUE_PUSH, "q", "y");
    PEER_EXPECT(waiters[1], "b", MU_STORE_READY);
    peer_send(fd, "bsbsb", MU_STORE_QUEUE_LEN, "q", MU_STORE_GET, "q", MU_STORE_NUM_KEYS);
    PEER_EXPECT(fd, "qsq", 2, "", 0);
    peer_send(fd, "bsbsbs", MU_STORE_QUEUE_POP, "q", MU_STORE_QUEUE_POP, "q", MU_STORE_QUEUE_POP,
              "q");
    PEER_EXPECT(fd, "qsqsq", 2, "x", 1, "y", 0);
    peer_send(fd, "bss", MU_STORE_QUEUE_PUSH, "q", "left for the server to free");
    PEER_SYNC(fd);
}

WIRE_TEST(a_barrier_opens_for_each_at_its_own_size) {
    int second = peer_greet(port);
    int third = peer_greet(port);
    peer_send(fd, "bsq", MU_STORE_BARRIER, "b", 3);
    PEER_SYNC(fd);
    peer_send(second, "bsq", MU_STORE_BARRIER, "b", 2);
    PEER_EXPECT(second, "b", MU_STORE_READY);
    PEER_SYNC(fd);
    peer_send(third, "bsqbs", MU_STORE_BARRIER, "b", 3, MU_STORE_GET, "b");
    PEER_EXPECT(third, "bs", MU_STORE_READY, "3");
    PEER_EXPECT(fd, "b", MU_STORE_READY);
}

WIRE_TEST(requests_may_come_a_byte_at_a_time) {
    mu_buffer bytes = {0};
    peer_pack(&bytes, "bqssssbsq", MU_STORE_MULTI_SET, 2, "a", "1", "b", "40", MU_STORE_ADD, "b",
              2);
    for (size_t i = 0; i < bytes.length; i++) {
        peer_send(fd, "b", bytes.data[i]);
        test_sleep_ms(1);
    }
    PEER_EXPECT(fd, "q", 42);
    mu_buffer_free(&bytes);
}

WIRE_TEST(what_breaks_the_protocol_or_a_limit_drops_that_client_alone) {
    const int value = MU_STORE_LONGEST_VALUE;
    mu_buffer requests[7] = {0};
    peer_pack(&requests[0], "b", MU_STORE_OPCODES);
    peer_pack(&requests[1], "bw", MU_STORE_VALIDATE, MU_STORE_MAGIC);
    peer_pack(&requests[2], "bq", MU_STORE_GET, (int)MU_STORE_LONGEST_KEY + 1);
    peer_pack(&requests[3], "bsq", MU_STORE_SET, "k", value + 1);
    peer_pack(&requests[4], "bq", MU_STORE_WAIT, (int)MU_STORE_LONGEST_LIST + 1);
    peer_pack(&requests[5], "bq", MU_STORE_MULTI_SET, -1);
    peer_pack(&requests[6], "bssbsq", MU_STORE_SET, "k", "word", MU_STORE_ADD, "k", 1);
    for (size_t i = 0; i < MU_LENGTH(requests); i++) {
        int offender = peer_greet(port);
        peer_send_buffer(offender, &requests[i]);
        CHECK(peer_is_dropped(offender));
        PEER_SYNC(fd);
    }
}

static void put_random_request(mu_buffer *to, uint64_t *seed) {
    static const char *const shapes[MU_STORE_OPCODES] = {
        "w",   "ss",    "sss", "s", "sq", "2ss", "2ss", "", "s", "ss",
        "2ss", "2ssss", "",    "w", "ss", "s",   "s",   "", "sq"};
    static const char *const words[] = {"", "1", "2", "a"};
    int opcode = 1 + (int)(test_random(seed) % (MU_STORE_OPCODES - 1));
    peer_pack(to, "b", opcode);
    for (const char *field = shapes[opcode]; *field; field++) {
        int choice = (int)(test_random(seed) % MU_LENGTH(words));
        if (*field == 's')
            peer_pack(to, "s", words[choice]);
        else
            peer_pack(to, *field == 'w' ? "w" : "q", *field == '2' ? 2 : choice * 3);
    }
    if (test_random(seed) % 100 == 0)
        to->data[test_random(seed) % to->length] ^= (char)test_random(seed);
}

/* Four keys are few enough for waits, barriers, queues and deletions to collide. */
WIRE_TEST(random_and_damaged_requests_leave_it_serving) {
    uint64_t seed = (uint64_t)test_knob("TEST_SEED", 1);
    int clients[] = {-1, -1, -1, -1};
    for (int round = 0; round < 20000; round++) {
        int *client = &clients[test_random(&seed) % MU_LENGTH(clients)];
        mu_buffer request = {0};
        if (*client < 0)
            *client = peer_greet(port);
        put_random_request(&request, &seed);
        if (!peer_send_buffer(*client, &request) || test_random(&seed) % 50 == 0)
            mu_fd_close(client);
        if (round % 8 == 0)
            PEER_SYNC(fd);
    }
    peer_check_serves(store);
}
