/* The root of a small broadcast does not wait for the others, and checks their calls later. */
#include "support/job.h"

RANKS_TEST(two_roots_are_found_by_a_later_call, 2) {
    muster_group *group = job_open(NULL);
    int32_t value = rank;
    muster_status status = muster_broadcast(group, &value, 1, MUSTER_I32, rank, NULL);
    if (status == MUSTER_OK)
        status = muster_barrier(group, NULL);
    CHECK_ERROR(status, MUSTER_ERR_MISMATCH, "broadcast #1", "rank 1 passed root 1",
                "rank 0 passed root 0");
    job_sync();
    muster_group_close(group);
}

/* Each large broadcast needs a slot that the slow rank may still be reading the last one from. */
RANKS_TEST(a_fast_root_overwrites_nothing_that_a_slow_rank_needs, 3) {
    muster_group *group = job_open(NULL);
    char data[20000];
    uint64_t state = 1;
    for (int round = 0; round < 4000; round++) {
        bool large = test_random(&state) % (round < 2000 ? 2 : 400) == 0;
        size_t bytes = large ? sizeof data : 1 + (size_t)round % 32;
        int root = round / 700 % 3;
        test_fill(data, bytes, rank == root ? round : -1);
        if (rank == 2 && round % 500 == 0)
            test_sleep_ms(2);
        CHECK_OK(muster_broadcast(group, data, bytes, MUSTER_U8, root, NULL));
        CHECK(test_holds(data, bytes, round));
    }
    CHECK_OK(muster_group_close(group));
}
