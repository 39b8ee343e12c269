/* Host data between machines where UCX is missing. CMakeLists.txt runs other areas' tests so too.
 */
#include "base/compiler.h"
#include "collectives/sums.h"
#include "network/machines.h"

#include <string.h>
#include <sys/resource.h>

static void check_one_warning(void) {
    job_sync();
    const char *end = strchr(machines_warnings(), '\n');
    CHECK(end && !end[1]);
}

static void live_without_ucx(int rank) {
    char text[64];
    machines_keep_warnings();
    muster_group *group = job_open(NULL), *child = NULL;
    CHECK_TEXT(muster_group_transport(group, (rank + 1) % 4), "tcp");
    CHECK_OK(muster_barrier(group, NULL));
    CHECK(!*machines_warnings());
    job_sync();
    check_sum(group, 1);
    check_sum(group, MU_MIB);
    CHECK_OK(muster_group_split(group, rank / 2, 0, &child));
    check_sum(child, 100000);
    CHECK_OK(muster_group_close(child));
    CHECK_OK(muster_group_close(group));
    check_one_warning();
    CHECK_TEXT(machines_warnings(), "slower", "cannot load UCX", MACHINES_NO_UCX,
               "install UCX 1.13 or later");
    CHECK_ERROR(muster_probe("ucx", text, sizeof text), MUSTER_ERR_SYSTEM, "install UCX");
}

TEST(data_crosses_and_the_job_is_told_once) {
    setenv("MUSTER_UCX_LIBRARY", MACHINES_NO_UCX, 1);
    machines_run("abab", live_without_ucx);
}

MACHINES_TEST(only_the_pairs_with_a_machine_that_lacks_it_do_without, "abc") {
    machines_keep_warnings();
    if (rank == 1)
        setenv("MUSTER_UCX_LIBRARY", "libm.so.6", 1);
    muster_group *group = job_open(NULL);
    check_sum(group, MU_MIB);
    for (int peer = 0; peer < 3; peer++) {
        if (peer != rank)
            CHECK_TEXT(muster_group_transport(group, peer), rank == 1 || peer == 1 ? "tcp" : "ucx");
    }
    CHECK_OK(muster_group_close(group));
    check_one_warning();
    CHECK_TEXT(machines_warnings(), "on rank 1, cannot load UCX", "libm.so.6 has no ucp_");
}

static size_t peak_resident_bytes(void) {
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
    return usage.ru_maxrss * MU_KIB;
}

static void transfer_much(int rank) {
    size_t bytes = 96 * MU_MIB;
    muster_group *group = job_open(NULL);
    char *data = test_alloc(bytes);
    test_fill(data, bytes, rank);
    size_t before = peak_resident_bytes();
    CHECK_OK(rank == 0 ? muster_send(group, data, bytes, MUSTER_U8, 1, NULL)
                       : muster_recv(group, data, bytes, MUSTER_U8, 0, NULL));
    CHECK(peak_resident_bytes() - before < bytes / 4);
    CHECK(test_holds(data, bytes, 0));
    free(data);
    CHECK_OK(muster_group_close(group));
}

/* What is queued is also what a heartbeat would have to wait behind. */
TEST(a_large_message_is_not_queued_whole) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    test_skip("a sanitizer's own memory hides muster's");
#endif
    setenv("MUSTER_UCX_LIBRARY", MACHINES_NO_UCX, 1);
    setenv("MUSTER_LOG", "off", 1);
    machines_run("ab", transfer_much);
}
