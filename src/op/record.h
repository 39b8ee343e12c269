/* The flight recorder: a ring of a group's latest operations. */
#ifndef MU_OP_RECORD_H
#define MU_OP_RECORD_H

#include "op/signature.h"

#include <stdatomic.h>

/* How many of its latest operations each rank keeps for each group. A power of two. */
#define MU_RECORD_COUNT 2048

typedef struct mu_record {
    mu_signature signature;
    uint64_t sequence;
    int64_t posted_ns; /* both on the system's clock, which counts pauses */
    int64_t ended_ns;  /* valid once done or failed */
    int32_t peer;
    uint32_t state; /* mu_op_state */
    uint64_t id;    /* counts this rank's operations on the group, from 1; 0: unused */
} mu_record;

/* Under the ledger's lock, except that `over` may be read without it. */
typedef struct mu_recorder {
    uint64_t written;
    _Atomic uint64_t over; /* all records up to this one are done or failed */
    mu_record *records;
} mu_recorder;

/* Returns the new record's id. */
static inline uint64_t mu_recorder_add(mu_recorder *recorder, const mu_signature *signature,
                                       uint64_t sequence, int peer) {
    uint64_t id = ++recorder->written;
    recorder->records[id % MU_RECORD_COUNT] =
        (mu_record){.signature = *signature, .sequence = sequence, .peer = peer, .id = id};
    return id;
}

/* NULL for id 0, and once the ring has moved on. */
static inline mu_record *mu_recorder_find(const mu_recorder *recorder, uint64_t id) {
    mu_record *record = &recorder->records[id % MU_RECORD_COUNT];
    return id != 0 && record->id == id ? record : NULL;
}

#endif
