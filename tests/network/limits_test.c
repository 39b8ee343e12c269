/* Under low limits UCX would abort the process or hang. The group does without it, or fails,
 * and says why. */
#include "base/compiler.h"
#include "collectives/sums.h"
#include "network/machines.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static int resource;
static rlim_t headroom;
static bool has_context; /* another group has started UCX before the limit falls */

/* The limit that leaves `count` descriptors free. */
static rlim_t descriptor_limit_for(rlim_t count) {
    int fd = 0;
    for (; count > 0; fd++)
        count -= fcntl(fd, F_GETFD) < 0;
    return fd;
}

static rlim_t address_space_in_use(void) {
    char line[128];
    FILE *file = fopen("/proc/self/statm", "re");
    CHECK(file && fgets(line, sizeof line, file));
    fclose(file);
    return strtoull(line, NULL, 10) * getpagesize();
}

static bool *used_ucx(void) {
    return (bool *)job_shared() + JOB_SHARED_BYTES - 1;
}

static void sum_under_the_limit(int rank) {
    static int32_t data[300000];
    struct rlimit before;
    machines_keep_warnings();
    muster_group *first = job_open(NULL), *group = first;
    if (has_context) {
        check_sum(first, 1000);
        CHECK_OK(muster_group_split(first, 0, 0, &group));
        CHECK_OK(muster_group_ready(group, MUSTER_FOREVER));
    }
    CHECK(getrlimit(resource, &before) == 0);
    rlim_t limit = resource == RLIMIT_NOFILE ? descriptor_limit_for(headroom)
                                             : address_space_in_use() + headroom;
    CHECK(rank == 0 || setrlimit(resource, &(struct rlimit){limit, before.rlim_max}) == 0);
    job_sync();
    muster_status status =
        muster_all_reduce(group, data, data, MU_LENGTH(data), MUSTER_I32, MUSTER_SUM, NULL);
    if (status != MUSTER_OK)
        CHECK_ERROR(status, MUSTER_ERR_SYSTEM, "rank 1");
    if (rank == 1)
        *used_ucx() = status == MUSTER_OK && !strcmp(muster_group_transport(group, 0), "ucx");
    job_sync();
    if (has_context)
        muster_group_close(group);
    muster_group_close(first);
    CHECK(setrlimit(resource, &before) == 0);
}

/* Raises the limit until UCX carries the sum. The last warning must name the cure. */
static void sweep(int limited, rlim_t step, const char *cure) {
    char refusal[2048] = "";
    machines_need_ucx();
    resource = limited;
    for (headroom = step;; headroom += step) {
        machines_run("ab", sum_under_the_limit);
        if (*used_ucx())
            break;
        snprintf(refusal, sizeof refusal, "%.2000s", machines_warnings());
        CHECK(headroom < 40 * step);
    }
    CHECK_TEXT(refusal, "UCX needs", cure);
}

TEST(too_few_descriptors_are_named) {
    sweep(RLIMIT_NOFILE, 2, "ulimit -n");
    has_context = true;
    sweep(RLIMIT_NOFILE, 4, "ulimit -n");
}

TEST(too_little_address_space_is_named) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    test_skip("a sanitizer cannot run under a limit on address space");
#endif
    sweep(RLIMIT_AS, 24 * MU_MIB, "ulimit -v");
    has_context = true;
    sweep(RLIMIT_AS, 24 * MU_MIB, "ulimit -v");
}
