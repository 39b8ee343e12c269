/* What the control plane sees of a rank's operations, while the driver holds them still. */
#ifndef MU_CONTROL_CALLS_H
#define MU_CONTROL_CALLS_H

#include "op/ledger.h"

/* As it travels in an answer. */
typedef struct mu_call {
    mu_signature signature;
    uint64_t sequence;
    int64_t age_ns; /* since it was posted or, if it is over, since it ended */
    int32_t peer;
    uint8_t exists;
    uint8_t checked; /* the host's part is over; on a GPU, the peers have made the same call */
    uint8_t blocks;  /* a thread or a stream waits for it */
    uint8_t unused;
} mu_call;

typedef struct mu_pending {
    mu_call call;
    uint64_t record;   /* rises with each operation of the group */
    int64_t posted_ns; /* as the driver reads the time */
    int64_t timeout_ns;
} mu_pending;

/* How long a collective that needs every rank took here. */
typedef struct mu_timing {
    /* From its call, or from the end of the one before if that is later. -1 if it is not done, is
     * forgotten, or is of another kind. */
    int64_t duration_ns;
    int64_t span_ns; /* from the end of the one before */
} mu_timing;

typedef struct mu_counts {
    uint64_t transfers;
    uint64_t bytes;
    uint64_t failures;
} mu_counts;

typedef struct mu_calls {
    void *self;
    /* Goes through the pending operations, oldest first. `*cursor` starts as NULL. */
    bool (*next)(void *self, void **cursor, mu_pending *pending);
    /* Fills in the latest call that is over, and that collective unless `asked` exists already. */
    void (*recall)(void *self, uint64_t sequence, mu_call *last, mu_call *asked);
    /* For `count` collectives from number `first` on. */
    void (*time)(void *self, uint64_t first, size_t count, mu_timing *timings);
    uint64_t collectives_posted;
    mu_counts counts;
    uint64_t last_record;
    int64_t timeout_ns; /* the group's */
    const char *label;
    mu_peers peers;
    bool set_up;
    bool formed;
} mu_calls;

#endif
