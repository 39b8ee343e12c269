#include "host/shm/copy.h"

#include "base/clock.h"

#include <stdatomic.h>

enum { WRITES_PER_TRIAL = 32, WRITES_PER_TRIAL_IN_DOUBT = 4, MOST_VOTES = 3, LARGEST_RATIO = 16 };

static void copy_by(bool streaming, char *to, const char *from, size_t bytes) {
    if (streaming)
        mu_copy_streaming(to, from, bytes);
    else
        mu_copy_through_cache(to, from, bytes);
}

static int64_t time_copy(bool streaming, char *to, const char *from, size_t bytes) {
    int64_t start = mu_now();
    copy_by(streaming, to, from, bytes);
    atomic_thread_fence(memory_order_seq_cst); /* the stores count once they have landed */
    return mu_now() - start;
}

/* Copies one half each way. */
static void hold_trial(mu_handover *handover, char *to, const char *from, size_t bytes) {
    size_t half = bytes / 2 / MU_CACHE_LINE * MU_CACHE_LINE;
    bool first = handover->streaming_first = !handover->streaming_first;
    int64_t took[2];
    took[first] = time_copy(first, to, from, half);
    took[!first] = time_copy(!first, to + half, from + half, bytes - half);
    int votes = handover->votes + (took[true] < took[false] ? 1 : -1);
    handover->votes = MU_MIN(MU_MAX(votes, 1 - MOST_VOTES), MOST_VOTES);
    /* The slower half is what a trial costs, so the greater the difference, the rarer they are. */
    int64_t ratio = MU_MAX(took[0], took[1]) / MU_MAX(MU_MIN(took[0], took[1]), 1);
    handover->writes_to_trial =
        votes == handover->votes ? WRITES_PER_TRIAL_IN_DOUBT
                                 : WRITES_PER_TRIAL * (int)MU_MIN(MU_MAX(ratio, 1), LARGEST_RATIO);
}

void mu_copy_in_large(mu_handover *handover, char *to, const char *from, size_t bytes) {
    if (--handover->writes_to_trial < 0)
        hold_trial(handover, to, from, bytes);
    else
        copy_by(mu_handover_streams(handover), to, from, bytes);
}
