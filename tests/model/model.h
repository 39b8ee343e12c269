/* Seeded random sequences of operations, checked against a serial model. Link `test_model`.
 *
 * TEST_SEED picks other sequences, TEST_STEPS sets their length, and TEST_VERBOSE=1 prints each
 * step. A failure gives the seed and the step. */
#ifndef TESTS_MODEL_MODEL_H
#define TESTS_MODEL_MODEL_H

#include "muster.h"

#include <stdbool.h>

#define MODEL_MOST_RANKS 16

/* Zero in each field describes a host group on one machine. */
typedef struct model_target {
    const muster_options *options;
    /* Where buffers live; set all four or none. They are called once the group has formed. An
     * upload is over when it returns, and a download waits for the default stream but for no other.
     * Buffers are released only while this rank has nothing pending. */
    void *(*allocate)(size_t bytes);
    void (*release)(void *buffer);
    void (*upload)(void *buffer, const void *from, size_t bytes);
    void (*download)(void *to, const void *buffer, size_t bytes);
    /* Reductions that may give MUSTER_ERR_UNSUPPORTED, and must then change nothing. */
    bool (*may_refuse)(muster_dtype dtype, muster_op op);
    /* Reductions need not fold left to right, so they get values that are exact in any order.
     * TEST_RANKS_PER_HOST implies it. */
    bool any_order;
    /* Receives name their peer, and are posted in the order of the sends whatever the tags. */
    bool ordered_transfers;
    bool named_senders;   /* only the first of those two */
    bool no_children;     /* neither split nor subgroup */
    uint32_t call_flags;  /* muster_call.flags */
    size_t largest_bytes; /* of a buffer, roughly; 0: 4 MiB */
} model_target;

/* Forks `ranks` processes, which open a group and take `steps` steps. */
void model_run(const model_target *target, int ranks, int steps);
/* The same inside a rank, on a group that has formed. */
void model_run_on(muster_group *group, const model_target *target, int steps);

/* Inside a rank: an element of an all-reduce has the same bits on every rank, whatever the length.
 * It uses values that round, with any_order too. */
void model_check_same_bits(muster_group *group, const model_target *target);

#endif
