/* How long a blocking call may take, and pauses between its attempts. */
#ifndef MU_STORE_PATIENCE_H
#define MU_STORE_PATIENCE_H

#include "muster.h"

#include <stdbool.h>

typedef struct mu_patience {
    int64_t deadline;
    int cancel_fd; /* readable: stop; -1: none */
} mu_patience;

/* For tidying up, which must go on after a cancellation. */
mu_patience mu_patience_for(int64_t span);
/* The same patience, but for no longer than `span` from now. */
mu_patience mu_patience_within(mu_patience patience, int64_t span);
bool mu_patience_is_cancelled(mu_patience patience);
muster_status mu_cancelled(void);

/* Sleeps before another attempt at what began at `since`: 100 us at first, 50 ms at most. Gives
 * MUSTER_ERR_ABORTED once cancelled, and MUSTER_PENDING, with the last error untouched, once the
 * deadline has passed. */
muster_status mu_patience_pause(mu_patience patience, int64_t since);

#endif
