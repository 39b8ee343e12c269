/* A user's program in C++11. */
#include <cstdio>
#include <muster.h>

static muster_status add_ranks(muster_group *group, int *sum) {
    int rank = muster_group_rank(group);
    muster_collective reduction = {MUSTER_ALL_REDUCE, &rank, sum, 1, MUSTER_I32, MUSTER_SUM, 0};
    muster_call call = MUSTER_CALL_INIT;
    call.timeout_ms = 60000;
    return muster_coalesce(group, &reduction, 1, &call);
}

int main() {
    muster_options options = MUSTER_OPTIONS_INIT;
    muster_group *group = nullptr;
    int sum = 0;
    bool failed =
        muster_group_open(&options, &group) != MUSTER_OK || add_ranks(group, &sum) != MUSTER_OK;
    if (failed)
        std::fprintf(stderr, "%s\n", muster_last_error());
    else if (muster_group_rank(group) == 0)
        std::printf("%d ranks add up to %d\n", muster_group_size(group), sum);
    muster_group_close(group);
    return failed ? 1 : 0;
}
