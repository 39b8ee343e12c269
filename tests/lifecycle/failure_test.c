/* The failure hook, and flushing with a limit or across groups. */
#include "support/job.h"

#include <stdatomic.h>
#include <stdio.h>

typedef struct heard {
    muster_group *to_close;
    _Atomic int calls;
    muster_failure failure;
    char message[512];
} heard;

static void remember(const muster_failure *failure, void *arg) {
    heard *news = arg;
    news->failure = *failure;
    snprintf(news->message, sizeof news->message, "%s", failure->message);
    muster_group_close(news->to_close);
    news->calls++;
}

static muster_work *post_barrier(muster_group *group) {
    muster_work *work = NULL;
    CHECK_OK(muster_barrier(group, MUSTER_CALL(.work = &work)));
    return work;
}

RANKS_TEST(the_hook_hears_of_a_failure_without_a_call, 3) {
    muster_group *group = job_open(NULL);
    heard news = {0};
    CHECK_OK(muster_group_on_failure(group, remember, &news));
    if (rank == 1)
        muster_work_release(post_barrier(group));
    job_sync();
    if (rank == 0)
        muster_group_abort(group, "no data");
    while (news.calls == 0)
        test_sleep_ms(1);
    CHECK_EQ(news.failure.status, MUSTER_ERR_ABORTED);
    CHECK_TEXT(news.message, "rank 0 aborted", "no data");
    CHECK(!news.failure.left_unfinished == (rank != 1) && !news.failure.spoils_streams);
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_ABORTED);
    CHECK_EQ(news.calls, 1);
}

RANKS_TEST(a_late_hook_runs_at_once_and_one_that_is_removed_never, 1) {
    muster_group *group = job_open(NULL);
    heard news = {0};
    CHECK_OK(muster_group_on_failure(group, remember, &news));
    CHECK_OK(muster_group_on_failure(group, NULL, NULL));
    muster_group_abort(group, NULL);
    CHECK_EQ(news.calls, 0);
    CHECK_OK(muster_group_on_failure(group, remember, &news));
    CHECK_EQ(news.calls, 1);
    muster_group_close(group);
}

RANKS_TEST(the_hook_may_close_its_group, 2) {
    muster_group *group = job_open(NULL);
    heard news = {.to_close = group};
    if (rank == 1)
        CHECK_OK(muster_group_on_failure(group, remember, &news));
    job_sync();
    if (rank == 0) {
        muster_group_abort(group, NULL);
        muster_group_close(group);
    }
    while (rank == 1 && news.calls == 0)
        test_sleep_ms(1);
    CHECK_OK(muster_flush_all(0));
}

RANKS_TEST(a_flush_with_a_limit_cancels_nothing, 2) {
    muster_group *group = job_open(NULL);
    if (rank == 1)
        job_sync();
    muster_work_release(post_barrier(group));
    if (rank == 0) {
        CHECK_STATUS(muster_group_flush_for(group, 0), MUSTER_PENDING);
        CHECK_STATUS(muster_group_flush_for(group, 5), MUSTER_PENDING);
        CHECK_STATUS(muster_flush_all(30), MUSTER_PENDING);
        job_sync();
    }
    CHECK_OK(muster_flush_all(MUSTER_FOREVER));
    CHECK_OK(muster_group_flush_for(group, 0));
    CHECK_OK(muster_group_close(group));
}

/* The first group's barrier stays pending while the second group breaks. */
RANKS_TEST(flushing_all_gives_any_groups_error_without_waiting_for_the_rest, 2) {
    muster_group *first = job_open(NULL);
    muster_group *second = job_open(MUSTER_OPTIONS(.name = "second"));
    if (rank == 0)
        muster_work_release(post_barrier(first));
    job_sync();
    if (rank == 1)
        muster_group_abort(second, "only this one");
    CHECK_ERROR(muster_flush_all(MUSTER_FOREVER), MUSTER_ERR_ABORTED, "second", "only this one");
    muster_group_close(second);
    job_sync();
    if (rank == 1)
        CHECK_OK(muster_barrier(first, NULL));
    CHECK_OK(muster_flush_all(MUSTER_FOREVER));
    CHECK_OK(muster_group_close(first));
}
