/* How long a blocking call may take, and pauses between its attempts. */
#ifndef MU_STORE_WAIT_LIMIT_H
#define MU_STORE_WAIT_LIMIT_H

#include "muster.h"

#include <stdbool.h>

typedef struct mu_wait_limit {
    int64_t deadline;
    int cancel_fd; /* readable: stop; -1: none */
} mu_wait_limit;

/* For tidying up, which must go on after a cancellation. */
mu_wait_limit mu_wait_limit_for(int64_t span);
/* The same limit, but for no longer than `span` from now. */
mu_wait_limit mu_wait_limit_within(mu_wait_limit limit, int64_t span);
bool mu_wait_limit_is_cancelled(mu_wait_limit limit);
muster_status mu_cancelled(void);

/* Sleeps before another attempt at what began at `since`: 100 us at first, 50 ms at most. Gives
 * MUSTER_ERR_ABORTED once cancelled, and MUSTER_PENDING, with the last error untouched, once the
 * deadline has passed. */
muster_status mu_wait_limit_pause(mu_wait_limit limit, int64_t since);

#endif
