/* GPU groups that have nothing to do have no thread of their own, and wake when they have. */
#include "harness.h"

#include "base/compiler.h"

/* The real driver's and NCCL's threads take their creator's name, and so cannot be told apart. */
static void await_threads(const char *name, int most) {
    if (gpu_is_real())
        test_sleep_ms(200);
    while (!gpu_is_real() && test_count_threads(name) > most)
        test_sleep_ms(10);
}

static void await_idle_lanes(void) {
    await_threads("muster-lane", 1);
    await_threads("muster-ipc", 1);
}

/* A receive that is posted first goes through its lane's thread on a shared GPU. */
static void pass_number(muster_group *group, int32_t value) {
    int rank = muster_group_rank(group);
    int32_t *number = gpu_number(rank == 0 ? value : 0);
    muster_work *work = NULL;
    if (rank == 0)
        CHECK_OK(muster_send(group, number, 1, MUSTER_I32, 1, MUSTER_CALL(.work = &work)));
    else
        CHECK_OK(muster_recv(group, number, 1, MUSTER_I32, 0, MUSTER_CALL(.work = &work)));
    CHECK_OK(gpu_finish(work));
    CHECK_EQ(gpu_read_number(number), value);
}

static void rest_and_work_again(void) {
    muster_group *groups[4] = {gpu_open()};
    for (size_t i = 1; i < MU_LENGTH(groups); i++)
        CHECK_OK(muster_group_split(groups[0], 0, 0, &groups[i]));
    for (int round = 1; round <= 2; round++) {
        for (size_t i = 0; i < MU_LENGTH(groups); i++) {
            gpu_check_sum(groups[i]);
            pass_number(groups[i], round);
        }
        await_idle_lanes();
    }
    for (size_t i = MU_LENGTH(groups); i-- > 0;)
        CHECK_OK(muster_group_close(groups[i]));
    await_threads("muster-", 0);
}

GPU_TEST_ONCE(over_nccl, 2) {
    rest_and_work_again();
}

SHARED_TEST(over_ipc, 2) {
    rest_and_work_again();
}
