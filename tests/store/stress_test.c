/* The server against clients that are stray, slow, greedy or many. */
#include "base/clock.h"
#include "base/fork.h"
#include "base/socket.h"
#include "peer.h"
#include "store/service.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

static char *largest_value(void) {
    char *value = test_alloc(MU_STORE_LONGEST_VALUE + 1);
    return memset(value, 'v', MU_STORE_LONGEST_VALUE);
}

static void send_text(int fd, const char *text, size_t length) {
    CHECK(mu_socket_send(fd, text, length, MU_NEVER, -1));
}

TEST(stray_clients_are_dropped_and_delay_nobody) {
    static const char http[] = "GET / HTTP/1.1\r\nHost: x\r\n\r\n";
    muster_store *store = peer_serve();
    int port = muster_store_port(store);
    int silent = peer_connect(port);
    int stammering = peer_connect(port);
    int browser = peer_connect(port);
    int wrong_magic = peer_connect(port);
    mu_fd_close(&(int){peer_connect(port)});
    send_text(stammering, "\0\xce\xf7", 3);
    send_text(browser, http, strlen(http));
    peer_send(wrong_magic, "bw", MU_STORE_VALIDATE, 1);
    peer_check_serves(store);
    CHECK(peer_is_dropped(browser) && peer_is_dropped(wrong_magic));
    /* A crowd cuts short the time that the silent are given. */
    for (int i = 0; i < 300; i++)
        peer_connect(port);
    CHECK(peer_is_dropped(silent) && peer_is_dropped(stammering));
    peer_check_serves(store);
    muster_store_close(store);
}

TEST(a_stranger_cannot_make_it_buffer_a_large_request) {
    muster_store *store = peer_serve();
    int stranger = peer_connect(muster_store_port(store));
    char *value = largest_value();
    mu_buffer request = {0};
    peer_pack(&request, "bss", MU_STORE_SET, "k", value);
    request.length = 64 * MU_KIB;
    peer_send_buffer(stranger, &request);
    test_allow_seconds(8); /* less than a silent stranger gets */
    CHECK(peer_is_dropped(stranger));
    free(value);
    muster_store_close(store);
}

TEST(a_client_that_does_not_read_is_held_back_and_loses_nothing) {
    enum { REQUESTS = 48 }; /* more than may be buffered, were they all answered at once */
    muster_store *store = peer_serve();
    int slow = peer_greet(muster_store_port(store));
    char *value = largest_value();
    peer_send(slow, "bss", MU_STORE_SET, "big", value);
    for (int i = 0; i < REQUESTS; i++)
        peer_send(slow, "bs", MU_STORE_GET, "big");
    peer_check_serves(store);
    for (int i = 0; i < REQUESTS; i++) {
        PEER_EXPECT(slow, "q", (int)MU_STORE_LONGEST_VALUE);
        CHECK(mu_socket_receive(slow, value, MU_STORE_LONGEST_VALUE, MU_NEVER, -1));
        CHECK(value[0] == 'v' && value[MU_STORE_LONGEST_VALUE - 1] == 'v');
    }
    PEER_SYNC(slow);
    free(value);
    muster_store_close(store);
}

TEST(one_request_cannot_ask_for_more_than_may_be_buffered) {
    enum { COPIES = 1000 };
    muster_store *store = peer_serve();
    int greedy = peer_greet(muster_store_port(store));
    char *value = largest_value();
    mu_buffer request = {0};
    peer_pack(&request, "bssbq", MU_STORE_SET, "big", value, MU_STORE_MULTI_GET, COPIES);
    for (int i = 0; i < COPIES; i++)
        peer_pack(&request, "s", "big");
    peer_send_buffer(greedy, &request);
    CHECK(peer_is_dropped(greedy));
    peer_check_serves(store);
    free(value);
    muster_store_close(store);
}

TEST(a_full_table_refuses_more_and_keeps_what_it_has) {
    mu_table table = {0};
    mu_bytes key = mu_bytes_of("key");
    mu_bytes kilobyte = {test_alloc(MU_KIB), MU_KIB};
    size_t pretended = MU_TABLE_MOST_BYTES - MU_KIB;
    table.bytes = pretended;
    CHECK(mu_table_set(&table, key, mu_bytes_of("small")));
    CHECK(!mu_table_set(&table, key, kilobyte) && !mu_table_append(&table, key, kilobyte));
    CHECK(!mu_table_push(&table, mu_bytes_of("queue"), kilobyte));
    CHECK(!mu_table_open(&table, kilobyte));
    CHECK(mu_bytes_equal(mu_table_get(&table, key), mu_bytes_of("small")));
    CHECK(mu_table_remove(&table, key));
    CHECK_EQ(table.entry_count, 0);
    CHECK_EQ(table.bytes, pretended);
    mu_table_free(&table);
    free((void *)kilobyte.data);
}

TEST(a_small_session_is_served_when_hogs_have_used_up_the_buffers) {
    mu_service service = {0};
    mu_session hog;
    mu_session modest;
    mu_session_open(&hog);
    mu_session_open(&modest);
    CHECK(mu_session_charge(&service, &hog, MU_SERVICE_MOST_BUFFERED + MU_SESSION_ALLOWANCE));
    CHECK(mu_session_charge(&service, &modest, MU_SESSION_ALLOWANCE));
    CHECK(!mu_session_charge(&service, &modest, MU_SESSION_ALLOWANCE + 1));
    mu_session_close(&service, &hog);
    CHECK_EQ(service.buffered, 0);
}

static pid_t serve_with_few_descriptors(int *port) {
    int ends[2];
    CHECK(!pipe(ends));
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        setenv("MUSTER_LOG", "off", 1);
        *port = muster_store_port(peer_serve());
        CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){32, 32}));
        CHECK(write(ends[1], port, sizeof *port) > 0);
        pause();
    }
    CHECK(read(ends[0], port, sizeof *port) > 0);
    return child;
}

TEST(out_of_descriptors_it_neither_spins_nor_loses_those_who_wait) {
    enum { CLIENTS = 64, WATCH_MS = 400 };
    int port = 0;
    int clients[CLIENTS];
    clockid_t clock = 0;
    CHECK(!clock_getcpuclockid(serve_with_few_descriptors(&port), &clock));
    for (int i = 0; i < CLIENTS; i++)
        clients[i] = peer_greet(port);
    PEER_SYNC(clients[0]);
    int64_t busy_before = mu_read_clock(clock);
    test_sleep_ms(WATCH_MS);
    CHECK(mu_read_clock(clock) - busy_before < WATCH_MS * MU_MS / 4);
    for (int i = 0; i < CLIENTS; i++) {
        PEER_SYNC(clients[i]);
        mu_fd_close(&clients[i]);
    }
}

TEST(silent_clients_give_up_their_descriptors_to_real_ones) {
    int port = 0;
    muster_store *store = NULL;
    serve_with_few_descriptors(&port);
    for (int i = 0; i < 64; i++)
        peer_connect(port);
    CHECK_OK(muster_store_connect(peer_tcp_address("127.0.0.1", port).text, 9000, &store));
    peer_check_serves(store);
    muster_store_close(store);
}

TEST(only_the_tokens_holders_get_in) {
    muster_store *client = NULL;
    setenv("MUSTER_TOKEN", " sesame ", 1);
    muster_store *store = peer_serve();
    peer_address address = peer_tcp_address("127.0.0.1", muster_store_port(store));
    CHECK_OK(muster_store_connect(address.text, 0, &client));
    peer_check_serves(client);
    muster_store_close(client);
    setenv("MUSTER_TOKEN", "sesamo", 1);
    CHECK_ERROR(muster_store_connect(address.text, 0, &client), MUSTER_ERR_RENDEZVOUS,
                "MUSTER_TOKEN differs");
    CHECK(!strstr(muster_last_error(), "sesam"));
    unsetenv("MUSTER_TOKEN");
    CHECK_ERROR(muster_store_connect(address.text, 0, &client), MUSTER_ERR_RENDEZVOUS,
                "needs MUSTER_TOKEN");
    int raw = peer_greet(muster_store_port(store));
    peer_send(raw, "bss", MU_STORE_SET, "/probe", "changed");
    CHECK(peer_is_dropped(raw));
    peer_check_value(store, "probe", "alive");
    muster_store_close(store);
}

TEST(it_listens_on_the_given_address_alone) {
    muster_store *store = NULL;
    muster_store *client = NULL;
    CHECK_OK(muster_store_serve("tcp://127.0.0.2:0", &store));
    int port = muster_store_port(store);
    CHECK_ERROR(muster_store_connect(peer_tcp_address("127.0.0.3", port).text, 20, &client),
                MUSTER_ERR_TIMEOUT, "found no store at 127.0.0.3");
    CHECK_OK(muster_store_connect(peer_tcp_address("127.0.0.2", port).text, 0, &client));
    muster_store_close(client);
    muster_store_close(store);
}
