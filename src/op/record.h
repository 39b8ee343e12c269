/* An entry of the flight recorder. */
#ifndef MU_OP_RECORD_H
#define MU_OP_RECORD_H

#include "op/signature.h"

/* How many of its latest operations each rank keeps for each group. A power of two. */
#define MU_RECORD_COUNT 2048

typedef struct mu_record {
    mu_signature signature;
    uint64_t sequence;
    int64_t posted_ns;
    int64_t ended_ns; /* valid once done or failed */
    int32_t peer;
    uint32_t state; /* mu_op_state */
    uint64_t id;    /* counts this rank's operations on the group, from 1; 0: unused */
} mu_record;

#endif
