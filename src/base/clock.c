#include "base/clock.h"

#include <errno.h>
#include <limits.h>

int mu_ms_until(int64_t deadline) {
    int64_t ms = (deadline - mu_now() + MU_MS - 1) / MU_MS;
    if (ms < 0)
        return 0;
    return ms > INT_MAX ? INT_MAX : (int)ms;
}

void mu_sleep_until(int64_t deadline) {
    struct timespec until = mu_timespec(deadline);
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR) {
    }
}
