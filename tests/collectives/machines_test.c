/* Collectives on machines that are crowded, or short of something. */
#include "base/clock.h"
#include "base/compiler.h"
#include "collectives/sums.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* Each block of `bytes` goes from every rank to every rank. */
static void check_exchange(muster_group *group, size_t bytes) {
    int rank = muster_group_rank(group), size = muster_group_size(group);
    char *in = test_alloc(size * bytes), *out = test_alloc(size * bytes);
    for (int peer = 0; peer < size; peer++)
        test_fill(in + peer * bytes, bytes, rank * size + peer);
    CHECK_OK(muster_all_to_all(group, in, out, bytes, MUSTER_U8, NULL));
    for (int peer = 0; peer < size; peer++)
        CHECK(test_holds(out + peer * bytes, bytes, peer * size + rank));
    CHECK_OK(muster_all_gather(group, in, out, bytes, MUSTER_U8, NULL));
    for (int peer = 0; peer < size; peer++)
        CHECK(test_holds(out + peer * bytes, bytes, peer * size));
    CHECK_OK(muster_broadcast(group, in, bytes, MUSTER_U8, size - 1, NULL));
    CHECK(test_holds(in, bytes, (size - 1) * size));
    free(in);
    free(out);
}

static void check_ring(muster_group *group, size_t bytes) {
    int rank = muster_group_rank(group), size = muster_group_size(group);
    int previous = (rank + size - 1) % size;
    char *in = test_alloc(bytes), *out = test_alloc(bytes);
    test_fill(in, bytes, rank);
    muster_transfer pair[] = {{MUSTER_SEND, in, bytes, MUSTER_U8, (rank + 1) % size, 0},
                              {MUSTER_RECV, out, bytes, MUSTER_U8, previous, 0}};
    CHECK_OK(muster_batch(group, pair, 2, NULL));
    CHECK(test_holds(out, bytes, previous));
    free(in);
    free(out);
}

static size_t mapped_shared_bytes(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    size_t total = 0;
    for (char line[1024]; fgets(line, sizeof line, maps);) {
        char *dash = NULL;
        size_t start = strtoull(line, &dash, 16);
        if (strstr(line, "/memfd:muster"))
            total += strtoull(dash + 1, NULL, 16) - start;
    }
    fclose(maps);
    return total;
}

/* A process maps one segment for all the ranks of its machine. */
static void check_shared_memory(muster_group *group) {
    int neighbours = 1;
    for (int peer = 0; peer < muster_group_size(group); peer++)
        neighbours += strcmp(muster_group_transport(group, peer), "shm") == 0;
    size_t bytes = mapped_shared_bytes();
    CHECK(bytes > 0 || neighbours == 1);
    if (bytes > 16 * MU_MIB * neighbours)
        FAIL("%d ranks share %zu bytes", neighbours, bytes);
}

RANKS_TEST(shared_memory_is_bounded_and_given_back, 2) {
    muster_group *group = job_open(NULL);
    check_sum(group, 10 * MU_MIB);
    check_exchange(group, 9 * MU_MIB);
    check_ring(group, 40 * MU_MIB);
    check_shared_memory(group);
    CHECK_OK(muster_group_close(group));
    CHECK_EQ(mapped_shared_bytes(), 0);
}

RANKS_TEST(sixty_four_ranks, 64) {
    /* On a few cores, and under a sanitizer, a rank can go unscheduled for many seconds. */
    setenv("MUSTER_LIVENESS_MS", "100000", 1);
    muster_group *group = job_open(NULL), *row = NULL;
    for (size_t count = 1; count < 500000; count *= 67)
        check_sum(group, count);
    check_exchange(group, 3);
    check_exchange(group, 9001);
    check_ring(group, 100000);
    check_shared_memory(group);
    CHECK_OK(muster_group_split(group, rank / 8, 0, &row));
    check_sum(row, 1000);
    CHECK_OK(muster_group_close(row));
    CHECK_OK(muster_group_close(group));
}

static bool write_text(const char *path, const char *text) {
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    bool written = fd >= 0 && write(fd, text, strlen(text)) > 0;
    close(fd);
    return written;
}

static bool enter_own_mount_namespace(void) {
    char user[32], group[32];
    snprintf(user, sizeof user, "0 %u 1", geteuid());
    snprintf(group, sizeof group, "0 %u 1", getegid());
    bool entered =
        unshare(CLONE_NEWNS) == 0 ||
        (unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 && write_text("/proc/self/uid_map", user) &&
         write_text("/proc/self/setgroups", "deny") && write_text("/proc/self/gid_map", group));
    return entered && mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0;
}

static void reduce_256_mib(int rank) {
    (void)rank;
    muster_group *group = job_open(NULL);
    check_sum(group, 64 * MU_MIB);
    CHECK_OK(muster_group_close(group));
}

TEST(a_full_dev_shm_does_no_harm) {
    if (!enter_own_mount_namespace() || mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=64m") != 0)
        test_skip("a mount namespace is not permitted here");
    int fd = open("/dev/shm/ballast", O_CREAT | O_WRONLY | O_CLOEXEC, 0600);
    CHECK(fd >= 0 && posix_fallocate(fd, 0, 64 * MU_MIB) == 0);
    CHECK(pwrite(fd, "x", 1, 64 * MU_MIB) < 0 && errno == ENOSPC);
    job_run(2, reduce_256_mib);
}

/* As a container's default profile does. */
static void deny_cross_process_memory(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    struct sock_fprog program = {MU_LENGTH(rules), rules};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) == 0);
    struct iovec self = {&program, 1};
    CHECK(process_vm_readv(getpid(), &self, 1, &self, 1, 0) < 0 && errno == EPERM);
}

static void fail_on_a_warning(muster_log_level level, const char *line, void *arg) {
    (void)arg;
    if (level == MUSTER_LOG_WARN && !strstr(line, "wait"))
        FAIL("it warned: %s", line);
}

static enum { EVERY_RANK, ONE_RANK, ONCE_RUNNING } denied;

static void move_data_when_denied(int rank) {
    muster_set_log(fail_on_a_warning, NULL);
    if (denied == EVERY_RANK || (denied == ONE_RANK && rank == 1))
        deny_cross_process_memory();
    muster_group *group = job_open(NULL);
    if (denied == ONCE_RUNNING) {
        check_ring(group, 3 * MU_MIB);
        deny_cross_process_memory();
    }
    check_ring(group, 3 * MU_MIB);
    check_exchange(group, 2 * MU_MIB);
    check_sum(group, MU_MIB);
    CHECK_OK(muster_group_close(group));
}

TEST(cross_process_reads_may_be_denied) {
    if (prctl(PR_GET_SECCOMP) < 0)
        test_skip("this kernel has no seccomp");
    for (denied = EVERY_RANK; denied <= ONCE_RUNNING; denied++)
        job_run(3, move_data_when_denied);
}

static int64_t processor_ns(void) {
    return mu_read_clock(CLOCK_PROCESS_CPUTIME_ID);
}

static long times_asleep(void) {
    struct rusage usage;
    CHECK(getrusage(RUSAGE_THREAD, &usage) == 0);
    return usage.ru_nvcsw;
}

/* What the ranks cost is printed, not asserted, because it depends on the machine. */
static void share_a_core(int rank) {
    enum { ROUNDS = 1000, WAIT_MS = 1000 };
    muster_group *group = job_open(NULL);
    int64_t start = processor_ns();
    for (int round = 0; round < ROUNDS; round++)
        check_sum(group, 2);
    int64_t looped = processor_ns();
    long sleeps = times_asleep();
    if (rank == 0)
        test_sleep_ms(WAIT_MS);
    check_sum(group, 2);
    CHECK(times_asleep() > sleeps);
    int64_t waited = processor_ns();
    if (rank == 1)
        printf("processor time: %.1f us a reduction, %.2f%% while idle\n",
               (double)(looped - start) / ROUNDS / MU_US,
               100.0 * (double)(waited - looped) / WAIT_MS / MU_MS);
    CHECK_OK(muster_group_close(group));
}

TEST(four_ranks_on_one_core_give_way_to_each_other) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    job_run(4, share_a_core);
}
