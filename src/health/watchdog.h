/* Looks over the pending operations, and fails the group for one that cannot finish: it is past its
 * deadline, needs a rank that has left, or differs between the ranks. */
#ifndef MU_HEALTH_WATCHDOG_H
#define MU_HEALTH_WATCHDOG_H

#include "health/inquiry.h"

typedef enum mu_concern { MU_NO_CONCERN, MU_SLOW, MU_LATE, MU_DIFFERENT } mu_concern;

/* An operation that the ranks are to be asked about. */
typedef struct mu_case {
    mu_concern concern;
    uint64_t record;
    mu_call call;
    int64_t posted_ns;
    int64_t opens_ns; /* when to ask */
    int64_t due_ns;   /* when to conclude */
} mu_case;

typedef struct mu_watchdog {
    mu_case reported; /* a mismatch; under the ledger's lock */
    mu_concern concern;
    uint64_t record;
    int64_t opened_ns;
    int64_t asked_ns;
    uint64_t warned_record;
} mu_watchdog;

/* Returns when to look again, at the latest. */
int64_t mu_watchdog_look(mu_health *health);

#endif
