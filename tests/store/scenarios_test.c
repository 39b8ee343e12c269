/* Real groups that have trouble finding each other. */
#include "base/clock.h"
#include "base/fork.h"
#include "base/socket.h"
#include "peer.h"
#include "store/rendezvous.h"
#include "support/job.h"

#include <netdb.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { BRIEF_MS = 400 };

static _Atomic int lookups;

/* Stands in for the resolver, so that no test asks a real one. */
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved
int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **results) {
    static mu_address address;
    static struct addrinfo found = {.ai_addr = &address.any};
    (void)service, (void)hints;
    int earlier = lookups++;
    while (strcmp(name, "stuck.test") == 0)
        pause();
    if (strcmp(name, "late.test") != 0 || earlier < 2)
        return EAI_NONAME;
    address = mu_address_loopback();
    *results = &found;
    return 0;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved
void freeaddrinfo(struct addrinfo *results) {
    (void)results;
}

static int master_port(void) {
    return (int)test_knob("MASTER_PORT", 0);
}

static void check_works(muster_group *group) {
    int32_t value = 1;
    CHECK_OK(muster_all_reduce(group, &value, &value, 1, MUSTER_I32, MUSTER_SUM, NULL));
    CHECK_EQ(value, muster_group_size(group));
}

static void open_use_close(const muster_options *options) {
    muster_group *group = job_open(options);
    check_works(group);
    CHECK_OK(muster_group_close(group));
}

static muster_status try_to_form(const muster_options *options) {
    muster_group *group = NULL;
    CHECK_OK(muster_group_open(options, &group));
    muster_status status = muster_group_ready(group, MUSTER_FOREVER);
    CHECK_STATUS(muster_group_close(group), status);
    return status;
}

static void meet_at(const char *host) {
    open_use_close(MUSTER_OPTIONS(.rendezvous = peer_tcp_address(host, master_port()).text));
    setenv("MASTER_ADDR", host, 1);
    open_use_close(NULL);
    CHECK_EQ(lookups, 0);
}

RANKS_TEST(ipv4_and_localhost_work_with_no_look_up, 3) {
    char untidy[64];
    meet_at("127.0.0.1");
    meet_at("localhost");
    snprintf(untidy, sizeof untidy, "  TCP://LocalHost:%d/ \r\n", master_port());
    setenv("MUSTER_INTERFACE", " LO ", 1);
    open_use_close(MUSTER_OPTIONS(.rendezvous = untidy));
    setenv("MASTER_ADDR", " LOCALHOST\t", 1);
    open_use_close(NULL);
    CHECK_EQ(lookups, 0);
}

static void meet_over_ipv6(int rank) {
    (void)rank;
    meet_at("[::1]");
    setenv("MASTER_ADDR", "::1", 1);
    open_use_close(NULL);
    CHECK_EQ(lookups, 0);
}

TEST(ipv6_works_with_no_look_up) {
    mu_address loopback = {.v6 = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT}};
    if (mu_tcp_listen(&loopback) < 0)
        test_skip("this machine has no IPv6 loopback");
    job_run(3, meet_over_ipv6);
}

RANKS_TEST(a_name_is_awaited_until_it_resolves, 2) {
    setenv("MUSTER_INTERFACE", "lo", 1);
    setenv("MASTER_ADDR", "late.test", 1);
    open_use_close(NULL);
    CHECK_EQ(lookups, 3);
}

RANKS_TEST(a_name_that_never_resolves_ends_at_the_deadline, 2) {
    setenv("MASTER_ADDR", rank == 0 ? "absent.test" : "stuck.test", 1);
    CHECK_ERROR(try_to_form(MUSTER_OPTIONS(.timeout_ms = BRIEF_MS)), MUSTER_ERR_TIMEOUT,
                rank == 0 ? "absent.test" : "look-up of stuck.test got no answer");
    _exit(EXIT_SUCCESS); /* the stuck thread has its memory still */
}

TEST(an_unknown_interface_is_refused_with_those_that_exist) {
    setenv("MUSTER_INTERFACE", "nonesuch0", 1);
    CHECK_ERROR(muster_group_open(NULL, &(muster_group *){NULL}), MUSTER_ERR_INVALID,
                "MUSTER_INTERFACE is \"nonesuch0\"", "lo (IPv4)");
}

static void check_reaches_from(const char *rendezvous, const char *expected, const char *served) {
    mu_settings settings;
    mu_rendezvous *meeting = NULL;
    mu_address own;
    muster_store *client = NULL;
    char storage[64];
    mu_text text = MU_TEXT(storage);
    CHECK_OK(mu_settings_read(&settings));
    CHECK_OK(mu_rendezvous_create(MUSTER_OPTIONS(.rendezvous = rendezvous, .world_size = 2),
                                  &settings, false, &meeting, &(mu_place){0}));
    CHECK_OK(mu_rendezvous_reach(meeting, mu_wait_limit_for(60 * MU_SECOND), &own));
    mu_text_add_address(&text, &own);
    CHECK_TEXT(storage, expected);
    if (served)
        CHECK_OK(muster_store_connect(served, 10000, &client));
    muster_store_close(client);
    mu_rendezvous_release(meeting);
}

TEST(ranks_offer_an_address_that_other_machines_can_reach) {
    if (unshare(CLONE_NEWNET))
        test_skip("this user may not make a network namespace");
    if (system("ip link set lo up && ip link add one type veth peer name two && "
               "ip address add 10.9.0.1/24 dev one && ip link set one up && ip link set two up"))
        test_skip("there is no `ip` or no veth");
    CHECK(!system("until ip link show one | grep -q 'state UP'; do sleep 0.01; done"));
    check_reaches_from("tcp://127.0.0.1:29500", "127.0.0.1:0", NULL);
    check_reaches_from("tcp://late.test:29500", "10.9.0.1:0", "tcp://10.9.0.1:29500");
    check_reaches_from(peer_file_address().text, "10.9.0.1:0", NULL);
    CHECK(!system("ip address add 10.9.1.1/24 dev two"));
    setenv("MUSTER_INTERFACE", "two", 1);
    check_reaches_from("tcp://10.9.0.1:29500", "10.9.1.1:0", "tcp://10.9.0.1:29500");
    unsetenv("MUSTER_INTERFACE");
    CHECK_ERROR(try_to_form(MUSTER_OPTIONS(.rendezvous = "tcp://10.8.0.1:29500", .world_size = 2,
                                           .timeout_ms = 100)),
                MUSTER_ERR_RENDEZVOUS, "no address of this machine");
}

static muster_status form_at(int port, int rank, int64_t timeout_ms) {
    return try_to_form(MUSTER_OPTIONS(.rendezvous = peer_tcp_address("127.0.0.1", port).text,
                                      .rank = rank, .world_size = 2, .timeout_ms = timeout_ms));
}

TEST(a_port_that_answers_junk_is_taken_and_no_store) {
    int talker = peer_serve_junk("SSH-2.0-OpenSSH\r\n");
    int mute = peer_serve_junk("");
    CHECK_ERROR(form_at(talker, 0, 0), MUSTER_ERR_RENDEZVOUS, "the port is taken");
    CHECK_ERROR(form_at(talker, 1, 0), MUSTER_ERR_RENDEZVOUS, "is no store");
    CHECK_ERROR(form_at(mute, 0, 100), MUSTER_ERR_RENDEZVOUS, "the port is taken");
    CHECK_ERROR(form_at(mute, 1, 100), MUSTER_ERR_TIMEOUT, "may be no store");
    CHECK_ERROR(
        muster_store_serve(peer_tcp_address("127.0.0.1", talker).text, &(muster_store *){NULL}),
        MUSTER_ERR_RENDEZVOUS, "the port is taken");
}

/* The last process serves, and the others are the job. */
static int share_a_store(int rank, muster_store **served) {
    _Atomic int *port = job_shared();
    *served = rank == job_size() - 1 ? peer_serve() : NULL;
    if (*served)
        *port = muster_store_port(*served);
    job_sync();
    return *port;
}

RANKS_TEST(rank_0_uses_a_store_that_has_the_port_despite_stray_clients, 3) {
    muster_store *served = NULL;
    int port = share_a_store(rank, &served);
    peer_connect(port);
    peer_send(peer_connect(port), "bbb", 0, 0xce, 0xf7);
    if (!served)
        CHECK_OK(form_at(port, rank, 0));
    job_sync();
    muster_store_close(served);
}

RANKS_TEST(a_group_keeps_the_store_that_it_was_given, 2) {
    muster_store *store = NULL;
    muster_group *group = NULL;
    int port = share_a_store(rank, &store);
    if (!store)
        CHECK_OK(muster_store_connect(peer_tcp_address("127.0.0.1", port).text, 0, &store));
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.store = store), &group));
    muster_store_close(store);
    check_works(group);
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(opening_for_ever_does_not_fill_the_store, 3) {
    muster_store *served = NULL;
    int port = share_a_store(rank, &served);
    for (int round = 0; !served && round < 20; round++)
        CHECK_OK(form_at(port, rank, 0));
    job_sync();
    int fd = peer_greet(port);
    peer_send(fd, "b", MU_STORE_NUM_KEYS);
    PEER_EXPECT(fd, "q", 5); /* two tickets, two entries and PyTorch's count */
    job_sync();
    muster_store_close(served);
}

static void be_killed_while_forming(int rank) {
    muster_group *group = NULL;
    CHECK_OK(muster_group_open(
        MUSTER_OPTIONS(.rendezvous = peer_file_address().text, .rank = rank, .world_size = 3),
        &group));
    while (access(peer_file_path(), F_OK))
        test_sleep_ms(1);
    CHECK_STATUS(muster_group_ready(group, 50), MUSTER_PENDING);
    job_sync();
    job_raise(SIGKILL);
}

static void meet_in_the_file(int rank) {
    (void)rank;
    open_use_close(MUSTER_OPTIONS(.rendezvous = peer_file_address().text));
}

TEST(a_killed_jobs_file_is_reused_and_then_removed) {
    setenv("MUSTER_INTERFACE", "lo", 1);
    job_run(2, be_killed_while_forming);
    CHECK_EQ(access(peer_file_path(), F_OK), 0);
    job_run(3, meet_in_the_file);
    CHECK_EQ(rmdir(test_folder()), 0);
}

/* The store is kept up, as a launcher's is, so that even a slow starter hears. */
RANKS_TEST(ranks_taken_twice_are_reported_to_all_at_once, 5) {
    muster_store *served = NULL;
    peer_address address = peer_tcp_address("127.0.0.1", share_a_store(rank, &served));
    if (!served)
        CHECK_ERROR(try_to_form(MUSTER_OPTIONS(.rendezvous = address.text, .rank = rank % 2,
                                               .world_size = 4)),
                    MUSTER_ERR_RENDEZVOUS, "is taken twice");
    job_sync();
    muster_store_close(served);
}

RANKS_TEST(a_latecomer_cannot_take_a_rank_of_a_running_group, 3) {
    muster_group *group = rank < 2 ? job_open(MUSTER_OPTIONS(.rank = rank, .world_size = 2)) : NULL;
    job_sync();
    if (!group)
        CHECK_ERROR(form_at(master_port(), 1, 0), MUSTER_ERR_RENDEZVOUS, "rank 1 is taken twice");
    job_sync();
    if (group)
        check_works(group);
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(two_world_sizes_are_reported_to_all_at_once, 2) {
    CHECK_ERROR(try_to_form(MUSTER_OPTIONS(.rank = rank, .world_size = rank == 1 ? 3 : 2)),
                MUSTER_ERR_RENDEZVOUS, "two world sizes", "rank 0 has", "rank 1 has");
}

/* A verdict begins with the time at which it was given. */
static void backdate_verdict(muster_store *store) {
    const char *key = "muster/1/0/5:world/0/1/verdict";
    void *verdict = NULL;
    size_t length = 0;
    CHECK_OK(muster_store_get(store, key, MUSTER_FOREVER, &verdict, &length));
    CHECK_OK(muster_store_set(store, key, memset(verdict, 0, sizeof(int64_t)), length));
    muster_store_free(verdict);
}

RANKS_TEST(the_timeout_lists_who_is_missing_and_a_later_job_is_not_put_out_of_step, 3) {
    muster_store *served = NULL;
    int port = share_a_store(rank, &served);
    if (served)
        backdate_verdict(served);
    else
        CHECK_ERROR(
            try_to_form(MUSTER_OPTIONS(.rendezvous = peer_tcp_address("127.0.0.1", port).text,
                                       .rank = 2 * rank, .world_size = 6,
                                       .timeout_ms = rank ? 0 : 1500)),
            MUSTER_ERR_TIMEOUT, "ranks 1,3-5 of 6 never came");
    job_sync();
    if (!served)
        CHECK_OK(form_at(port, rank, 0));
    job_sync();
    muster_store_close(served);
}

RANKS_TEST(the_timeout_names_a_rank_0_that_never_hosted, 1) {
    CHECK_ERROR(form_at(master_port(), 1, 50), MUSTER_ERR_TIMEOUT, "rank 0", "never came");
}

RANKS_TEST(the_death_of_a_hosting_rank_0_is_named, 2) {
    muster_group *group = NULL;
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.rank = rank, .world_size = 3), &group));
    CHECK_STATUS(muster_group_ready(group, 1000), MUSTER_PENDING);
    job_sync();
    if (rank == 0)
        job_raise(SIGKILL);
    CHECK_ERROR(muster_group_ready(group, MUSTER_FOREVER), MUSTER_ERR_PEER_LOST, "rank 0");
    muster_group_close(group);
}

/* The abort may come before the store is up, during the exchange or after it. */
RANKS_TEST(a_name_opens_again_after_all_aborted_it_while_it_formed, 3) {
    uint64_t seed = (uint64_t)test_knob("TEST_SEED", 1) + (uint64_t)rank;
    for (int round = 0; round < test_knob("TEST_ROUNDS", 4); round++) {
        muster_group *aborted = NULL;
        CHECK_OK(muster_group_open(NULL, &aborted));
        mu_sleep_until(mu_now() + (int64_t)(test_random(&seed) % 1500) * MU_US);
        muster_group_abort(aborted, "changed my mind");
        muster_group_close(aborted);
        job_sync();
        open_use_close(NULL);
        job_sync();
    }
}
