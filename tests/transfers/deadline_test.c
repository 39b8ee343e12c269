/* Operations without a deadline, and deadlines that are set later. */
#include "support/job.h"

#include <signal.h>

enum { TIMEOUT_MS = 1500 };

static muster_work *listen_on_rank_1(muster_group *group, int rank, int32_t *message) {
    muster_work *work = NULL;
    if (rank == 1)
        CHECK_OK(muster_recv(group, message, 1, MUSTER_I32, 0,
                             MUSTER_CALL(.work = &work, .timeout_ms = MUSTER_NO_DEADLINE)));
    return work;
}

static muster_group *open_together(void) {
    job_sync();
    muster_group *group = job_open(MUSTER_OPTIONS(.timeout_ms = TIMEOUT_MS));
    job_sync();
    return group;
}

RANKS_TEST(a_receive_without_a_deadline_outlasts_the_timeout_and_health_checks, 2) {
    muster_group *group = open_together();
    int32_t message = rank == 0 ? 7 : 0;
    muster_work *work = listen_on_rank_1(group, rank, &message);
    CHECK_STATUS(muster_flush_all(0), rank == 1 ? MUSTER_PENDING : MUSTER_OK);
    test_sleep_ms(TIMEOUT_MS + 700);
    job_sync();
    CHECK_OK(work ? muster_work_wait(work, MUSTER_FOREVER)
                  : muster_send(group, &message, 1, MUSTER_I32, 1, NULL));
    CHECK_EQ(message, 7);
    muster_work_release(work);
    CHECK_OK(muster_group_close(group));
}

RANKS_TEST(a_timeout_that_is_set_later_ends_each_transfer_of_a_batch, 2) {
    muster_group *group = job_open(NULL);
    muster_work *work = NULL;
    int32_t message = 0;
    muster_transfer transfer = {MUSTER_RECV, &message, 1, MUSTER_I32, 0, 0};
    job_sync();
    if (rank == 1) {
        CHECK_OK(muster_batch(group, &transfer, 1,
                              MUSTER_CALL(.work = &work, .timeout_ms = MUSTER_NO_DEADLINE)));
        CHECK_ERROR(muster_work_set_timeout(work, -1), MUSTER_ERR_INVALID, "negative");
        CHECK_OK(muster_work_set_timeout(work, 200));
        CHECK_ERROR(muster_work_wait(work, MUSTER_FOREVER), MUSTER_ERR_TIMEOUT, "after 200 ms",
                    "rank 0");
    }
    job_sync();
    muster_work_release(work);
    muster_group_close(group);
}

RANKS_TEST(close_does_not_wait_for_ever, 2) {
    muster_group *group = open_together();
    int32_t message = 0;
    muster_work_release(listen_on_rank_1(group, rank, &message));
    if (rank == 1)
        CHECK_ERROR(muster_group_close(group), MUSTER_ERR_TIMEOUT, "recv #1 from rank 0");
    job_sync();
    if (rank == 0)
        muster_group_close(group);
}

RANKS_TEST(a_death_still_ends_it, 2) {
    muster_group *group = open_together();
    int32_t message = 0;
    muster_work *work = listen_on_rank_1(group, rank, &message);
    job_sync();
    if (rank == 0)
        job_raise(SIGKILL);
    CHECK_ERROR(muster_work_wait(work, MUSTER_FOREVER), MUSTER_ERR_PEER_LOST, "rank 0");
    muster_work_release(work);
    muster_group_close(group);
}
