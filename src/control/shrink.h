/* One rank's call of shrink, from its start to its outcome. */
#ifndef MU_CONTROL_SHRINK_H
#define MU_CONTROL_SHRINK_H

#include "control/agreement.h"

typedef enum mu_shrink_state {
    MU_SHRINK_IDLE,
    MU_SHRINK_RUNNING,
    MU_SHRINK_AGREED, /* the agreement's committed value lists the ranks that are left out */
    MU_SHRINK_NEVER_MET,
    MU_SHRINK_LEFT_OUT,
    MU_SHRINK_TIMED_OUT
} mu_shrink_state;

typedef struct mu_shrink {
    mu_shrink_state state;
    uint64_t round; /* numbers the child */
    int64_t deadline;
    mu_agreement agreement;
} mu_shrink;

void mu_shrink_init(mu_shrink *shrink);
void mu_shrink_free(mu_shrink *shrink);
/* In the state IDLE. The endpoint of child number `agreement.round` must be open, unless the ranks
 * had not met. */
void mu_shrink_start(mu_control *control, bool had_met, int64_t deadline);
/* Once it no longer runs. On success fills `ranks`, which has room for the whole group, with the
 * survivors. Otherwise writes the reason. */
muster_status mu_shrink_finish(mu_control *control, int min_size, int *ranks, int *count,
                               mu_text *reason);

void mu_shrink_learn_farewell(mu_control *control, const mu_farewell *farewell);
int64_t mu_shrink_step(mu_control *control);

#endif
