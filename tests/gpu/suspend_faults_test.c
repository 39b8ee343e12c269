/* Suspends and resumes in which a rank differs, dies or fails. */
#include "harness.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

GPU_TEST_ONCE(a_rank_that_suspends_in_place_of_a_collective_is_named, 3) {
    muster_group *group = gpu_open();
    gpu_check_sum(group);
    if (rank == 1)
        muster_group_suspend(group, NULL);
    else
        muster_barrier(group, NULL);
    CHECK_ERROR(muster_group_flush(group), MUSTER_ERR_MISMATCH, "rank 1 called suspend");
    muster_group_close(group);
}

SERIAL_TEST(a_rank_that_does_not_resume_is_named_at_the_deadline, 2) {
    muster_group *group = gpu_open();
    CHECK_OK(muster_group_suspend(group, NULL));
    if (rank == 0)
        CHECK_ERROR(muster_group_resume(group, MUSTER_CALL(.timeout_ms = 100)), MUSTER_ERR_TIMEOUT,
                    "rank 1", "resume");
    job_sync();
    muster_group_close(group);
}

static void go_on_without_rank_1(muster_group *group) {
    muster_group *survivors = NULL;
    CHECK_OK(muster_group_shrink(group, 2, &survivors));
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_PEER_LOST);
    gpu_check_sum(survivors);
    CHECK_OK(muster_group_close(survivors));
    CHECK(!controls || (controls->communicators == 0 && controls->mappings == 0));
}

static void die_while_suspended(int rank) {
    muster_group *group = gpu_open();
    gpu_check_sum(group);
    CHECK_OK(muster_group_suspend(group, NULL));
    job_sync();
    if (rank == 1)
        job_raise(SIGKILL);
    while (muster_group_ready(group, 0) == MUSTER_OK)
        test_sleep_ms(1);
    CHECK_ERROR(muster_resume_all(), MUSTER_ERR_PEER_LOST, "rank 1");
    go_on_without_rank_1(group);
}

TEST(a_death_is_noticed_while_suspended) {
    if (!gpu_is_real())
        gpu_set_flavour("22907", "auto");
    gpu_run(3, die_while_suspended);
    gpu_run_sharing(3, die_while_suspended);
}

/* ---- Rank 1 comes to grief inside a call of its suspend or resume ---- */

static const char *doomed_call;
static bool dies;

static bool is_doomed(const char *call) {
    bool is_it = strcmp(call, doomed_call) == 0;
    if (is_it && dies)
        job_raise(SIGKILL);
    return is_it;
}

static void meet_doom(int rank) {
    muster_group *group = gpu_open();
    gpu_check_sum(group);
    job_sync();
    controls->fails = rank == 1 ? is_doomed : NULL;
    muster_status status = muster_group_suspend(group, NULL);
    if (status == MUSTER_OK)
        status = muster_group_resume(group, NULL);
    CHECK_ERROR(status, dies ? MUSTER_ERR_PEER_LOST : MUSTER_ERR_DEVICE, "rank 1");
    if (dies) {
        go_on_without_rank_1(group);
        return;
    }
    CHECK_TEXT(muster_last_error(), doomed_call);
    CHECK_STATUS(muster_group_close(group), MUSTER_ERR_DEVICE);
    CHECK_EQ(controls->communicators, 0);
}

static void doom(const char *call, bool is_death, void (*run)(int, void (*)(int))) {
    if (gpu_is_real())
        test_skip("only the stand-ins can fail on request");
    doomed_call = call;
    dies = is_death;
    run(is_death ? 3 : 2, meet_doom);
}

/* The multicast buffers of three ranks would leave too much for a pause to be chosen. */
static void run_pausing(int size, void (*body)(int rank)) {
    setenv("NCCL_NVLS_ENABLE", "0", 1);
    gpu_run(size, body);
}

TEST(a_death_in_nccls_own_calls_releases_the_others) {
    for (int blocks = 0; blocks < 2; blocks++) {
        gpu_set_flavour("22907", blocks ? "blocking" : "nonblocking");
        doom("ncclCommSuspend", true, run_pausing);
        doom("ncclCommResume", true, run_pausing);
    }
}

TEST(a_death_while_communicators_are_freed_or_remade_is_named) {
    doom("ncclCommFinalize", true, gpu_run);
    doom("ncclCommInitRankConfig", true, gpu_run);
}

TEST(a_death_while_staging_is_unmapped_is_named) {
    doom("cuIpcCloseMemHandle", true, gpu_run_sharing);
}

TEST(a_call_that_fails_is_named_on_every_rank) {
    doom("cuStreamCreateWithPriority", false, gpu_run);
    doom("ncclCommInitRankConfig", false, gpu_run);
    gpu_set_flavour("22907", "auto");
    doom("ncclCommSuspend", false, gpu_run);
    doom("ncclCommResume", false, gpu_run);
}
