/* MASTER_ADDR=localhost or 0.0.0.0 on the first machine, as PyTorch's users and operators set it.
 */
#include "collectives/sums.h"
#include "network/namespaces.h"

#include <stdio.h>
#include <string.h>

static const char *placement;
static const char *first_name;
static const char *others_name = NAMESPACES_FIRST_V4;

static bool is_loopback(const char *hex) {
    return !strcmp(hex, "0100007F") || !strcmp(hex, "00000000000000000000000001000000");
}

/* In this machine's namespace. */
static int count_outward_listeners(void) {
    static const char *const tables[] = {"/proc/self/net/tcp", "/proc/self/net/tcp6"};
    int count = 0;
    for (int i = 0; i < 2; i++) {
        FILE *table = fopen(tables[i], "re");
        char line[256], address[33], state[3];
        CHECK(table);
        while (fgets(line, sizeof line, table))
            count += sscanf(line, "%*s %32[0-9A-F]:%*s %*s %2s", address, state) == 2 &&
                     !strcmp(state, "0A") && !is_loopback(address);
        fclose(table);
    }
    return count;
}

static void be_rank(int rank) {
    namespaces_enter(placement[rank]);
    setenv("MASTER_ADDR", placement[rank] == 'a' ? first_name : others_name, 1);
    if (getenv("KUBERNETES_SERVICE_HOST"))
        unsetenv("LOCAL_RANK");
    muster_group *group = job_open(MUSTER_OPTIONS(.timeout_ms = 20000));
    check_sum(group, 100000);
    CHECK_EQ(count_outward_listeners() > 0, strchr(placement, 'b') != NULL);
    job_sync();
    CHECK_OK(muster_group_close(group));
}

static void run(const char *ranks, const char *name) {
    placement = ranks;
    first_name = name;
    job_run((int)strlen(placement), be_rank);
}

static void create_machines(void) {
    namespaces_create('b');
    unsetenv("UCX_NET_DEVICES");
    unsetenv("KUBERNETES_SERVICE_HOST");
}

TEST(a_launcher_with_several_machines_opens_it_to_them) {
    create_machines();
    setenv("LOCAL_WORLD_SIZE", "2", 1);
    run("aabb", "localhost");
    run("aabb", "0.0.0.0");
}

TEST(so_does_a_pod_for_each_rank) {
    create_machines();
    setenv("KUBERNETES_SERVICE_HOST", "set", 1);
    run("ab", "localhost");
}

TEST(a_wildcard_needs_no_other_sign) {
    create_machines();
    run("ab", "0.0.0.0");
    run("ab", "::");
}

TEST(a_named_interface_is_a_sign_also_with_ipv6) {
    create_machines();
    others_name = NAMESPACES_FIRST_V6;
    setenv("MUSTER_INTERFACE", "eth2", 1);
    run("aab", "localhost");
}

TEST(a_job_on_one_machine_listens_on_loopback_alone) {
    create_machines();
    run("aa", "localhost");
    setenv("LOCAL_WORLD_SIZE", "2", 1);
    run("aa", "localhost");
    run("aa", "0.0.0.0");
}

static bool expects_advice;

static void time_out(int rank) {
    muster_group *group = NULL;
    namespaces_enter(placement[rank]);
    setenv("MASTER_ADDR", placement[rank] == 'a' ? "localhost" : others_name, 1);
    CHECK_OK(muster_group_open(MUSTER_OPTIONS(.timeout_ms = 500), &group));
    CHECK_EQ(muster_group_ready(group, MUSTER_FOREVER), MUSTER_ERR_TIMEOUT);
    if (expects_advice)
        CHECK_TEXT(muster_last_error(), "never came", "localhost", "listens on loopback only",
                   "0.0.0.0", "MUSTER_INTERFACE", "LOCAL_WORLD_SIZE");
    else
        CHECK(!strstr(muster_last_error(), "loopback"));
    muster_group_close(group);
}

TEST(with_no_sign_of_several_machines_each_names_the_cure) {
    create_machines();
    placement = "ab";
    expects_advice = true;
    job_run(2, time_out);
}

static void time_out_alone(int rank) {
    setenv("WORLD_SIZE", "2", 1);
    setenv("RANK", placement[0] == 'a' ? "0" : "1", 1);
    time_out(rank);
}

TEST(with_such_a_sign_a_missing_rank_gets_no_such_advice) {
    create_machines();
    setenv("LOCAL_WORLD_SIZE", "1", 1);
    placement = "a";
    job_run(1, time_out_alone);
    placement = "b";
    job_run(1, time_out_alone);
}

static void check_probed_address(const char *expected) {
    char address[64];
    CHECK_OK(muster_probe("address", address, sizeof address));
    CHECK(!strcmp(address, expected));
}

TEST(a_probe_gives_the_address_that_other_machines_can_reach) {
    create_machines();
    namespaces_enter('a');
    setenv("RANK", "0", 1);
    setenv("WORLD_SIZE", "2", 1);
    check_probed_address("127.0.0.1");
    setenv("LOCAL_WORLD_SIZE", "1", 1);
    check_probed_address(NAMESPACES_FIRST_V4);
    setenv("MUSTER_INTERFACE", "eth2", 1);
    check_probed_address(NAMESPACES_FIRST_V6);
}

static void be_launcher(int node) {
    char line[1024];
    namespaces_enter("ab"[node]);
    snprintf(line, sizeof line,
             "'%s' run --nnodes 2 --node-rank %d --rendezvous %s:29500 -n 1 '%s' bench barrier "
             "--batches 1 --iterations 1 >/dev/null",
             TOOL, node, node == 0 ? "localhost" : NAMESPACES_FIRST_V4, TOOL);
    CHECK_EQ(system(line), 0);
}

TEST(muster_run_takes_localhost_on_the_first_of_several_machines) {
    create_machines();
    job_run(2, be_launcher);
}
