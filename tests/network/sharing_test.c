/* When UCX starts and ends, and what the groups of a process share of it. */
#include "base/compiler.h"
#include "collectives/sums.h"
#include "host/ucx/api.h"
#include "network/machines.h"

#include <pthread.h>
#include <stdatomic.h>

static muster_group *split_off(muster_group *parent) {
    muster_group *child = NULL;
    CHECK_OK(muster_group_split(parent, 0, 0, &child));
    return child;
}

/* Small collectives go through the first rank of each machine. */
MACHINES_TEST(it_starts_only_on_a_rank_that_needs_it, "aabb") {
    muster_group *group = job_open(NULL);
    CHECK(!machines_ucx_is_loaded());
    job_sync();
    check_sum(group, 10);
    CHECK_EQ(machines_ucx_is_loaded(), rank % 2 == 0);
    job_sync();
    check_sum(group, MU_MIB);
    CHECK(machines_ucx_is_loaded());
    CHECK_OK(muster_group_close(group));
}

static mu_ucs_status refuse_context(unsigned major, unsigned minor, const mu_ucp_params *params,
                                    const void *config, void **context) {
    (void)major, (void)minor, (void)params, (void)config, (void)context;
    FAIL("a second context was started");
}

MACHINES_TEST(groups_share_one_context_that_outlives_the_first, "ab") {
    muster_group *first = job_open(NULL);
    check_sum(first, 10);
    mu_ucp.ucp_init_version = refuse_context;
    muster_group *second = split_off(first);
    check_sum(second, 10);
    CHECK_OK(muster_group_close(first));
    check_sum(second, MU_MIB);
    CHECK_OK(muster_group_close(second));
}

static void (*destroy_worker)(void *worker);
static _Atomic bool is_destroying, may_destroy, has_aborted;

static void destroy_when_allowed(void *worker) {
    is_destroying = true;
    while (!may_destroy)
        test_sleep_ms(1);
    destroy_worker(worker);
}

static void *abort_group(void *group) {
    CHECK_OK(muster_group_abort(group, "enough"));
    has_aborted = true;
    return NULL;
}

MACHINES_TEST(a_slow_teardown_delays_only_the_error, "ab") {
    muster_group *healthy = job_open(NULL), *doomed = split_off(healthy);
    pthread_t aborter = 0;
    check_sum(healthy, 10);
    check_sum(doomed, 10);
    job_sync();
    if (rank == 0) {
        destroy_worker = mu_ucp.ucp_worker_destroy;
        mu_ucp.ucp_worker_destroy = destroy_when_allowed;
        CHECK(pthread_create(&aborter, NULL, abort_group, doomed) == 0);
        while (!is_destroying)
            test_sleep_ms(1);
        CHECK_TEXT(muster_group_transport(doomed, 1), "ucx"); /* which takes the group's lock */
    } else {
        CHECK_ERROR(muster_barrier(doomed, NULL), MUSTER_ERR_ABORTED, "enough");
    }
    check_sum(healthy, MU_MIB);
    /* Until the worker is gone it could write a buffer, so no call may report the failure. */
    CHECK(!has_aborted);
    may_destroy = true;
    CHECK(rank == 1 || pthread_join(aborter, NULL) == 0);
    CHECK_STATUS(muster_group_close(doomed), MUSTER_ERR_ABORTED);
    CHECK_OK(muster_group_close(healthy));
}
