#include "base/clock.h"

#include <errno.h>
#include <limits.h>

/* So much of a pause still counts, as a thread may be that late on a busy machine. */
#define LATENESS (200 * MU_MS)

_Atomic int64_t mu_clock_skipped_ns;
_Atomic int64_t mu_clock_horizon = MU_NEVER;

/* Whichever thread runs first after a pause takes it out, since it may be about to judge a
 * deadline. Moving the horizon keeps time going if only the regular reader is held up. */
int64_t mu_clock_skip_pause(void) {
    for (;;) {
        int64_t skipped = mu_clock_skipped();
        int64_t now = mu_read_clock(CLOCK_MONOTONIC) - skipped;
        int64_t horizon = mu_clock_horizon;
        if (now <= horizon)
            return now;
        if (atomic_compare_exchange_strong(&mu_clock_skipped_ns, &skipped,
                                           skipped + (now - horizon))) {
            int64_t resumed = horizon;
            atomic_compare_exchange_strong(&mu_clock_horizon, &horizon, horizon + LATENESS);
            return resumed;
        }
    }
}

/* The caller may have been held up since it read the clock, and time must not go back. */
void mu_clock_expect_reading(int64_t due) {
    int64_t horizon = mu_clock_horizon;
    while ((horizon >= MU_NEVER || horizon < due + LATENESS) &&
           !atomic_compare_exchange_weak(&mu_clock_horizon, &horizon, due + LATENESS)) {
    }
}

int64_t mu_rough_clock_read(mu_rough_clock *clock) {
    clock->ns = mu_now();
    clock->system_ns = clock->ns + mu_clock_skipped();
    return clock->ns;
}

int mu_ms_until(int64_t deadline) {
    int64_t ms = (deadline - mu_now() + MU_MS - 1) / MU_MS;
    if (ms < 0)
        return 0;
    return ms > INT_MAX ? INT_MAX : (int)ms;
}

void mu_sleep_until(int64_t deadline) {
    struct timespec until = mu_system_deadline(deadline);
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR) {
    }
}
