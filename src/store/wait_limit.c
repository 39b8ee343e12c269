#include "store/wait_limit.h"

#include "base/clock.h"
#include "base/error.h"

#include <poll.h>

#define SHORTEST_PAUSE (100 * MU_US)
#define LONGEST_PAUSE (50 * MU_MS)
/* A pause is this part of the time waited so far, which bounds the delay that it adds. */
enum { PAUSE_DIVISOR = 16 };

mu_wait_limit mu_wait_limit_for(int64_t span) {
    return (mu_wait_limit){.deadline = mu_now() + span, .cancel_fd = -1};
}

mu_wait_limit mu_wait_limit_within(mu_wait_limit limit, int64_t span) {
    int64_t end = mu_now() + span;
    limit.deadline = MU_MIN(limit.deadline, end);
    return limit;
}

static bool is_cancelled_within(mu_wait_limit limit, int64_t span) {
    struct pollfd cancel = {.fd = limit.cancel_fd, .events = POLLIN};
    struct timespec timeout = mu_timespec(span);
    return ppoll(&cancel, 1, &timeout, NULL) > 0;
}

bool mu_wait_limit_is_cancelled(mu_wait_limit limit) {
    return limit.cancel_fd >= 0 && is_cancelled_within(limit, 0);
}

muster_status mu_cancelled(void) {
    return mu_error(MUSTER_ERR_ABORTED, "the rendezvous was cancelled");
}

muster_status mu_wait_limit_pause(mu_wait_limit limit, int64_t since) {
    int64_t now = mu_now();
    int64_t span = MU_MIN(MU_MAX((now - since) / PAUSE_DIVISOR, SHORTEST_PAUSE), LONGEST_PAUSE);
    int64_t left = MU_MAX(limit.deadline - now, 0);
    if (is_cancelled_within(limit, MU_MIN(span, left)))
        return mu_cancelled();
    return span < left ? MUSTER_OK : MUSTER_PENDING;
}
