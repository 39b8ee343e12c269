/* One call, described once. Validation, the mismatch check, the backends, the recorder and the
 * error messages all read this record, and a work handle is a pointer to it. */
#ifndef MU_OP_OP_H
#define MU_OP_OP_H

#include "base/list.h"
#include "op/device_part.h"
#include "op/signature.h"

#include <stdatomic.h>

typedef struct muster_work mu_op;
typedef struct mu_ledger mu_ledger;

/* Submitted: on a GPU stream. Host operations skip that state. */
typedef enum mu_op_state { MU_POSTED, MU_SUBMITTED, MU_DONE, MU_FAILED } mu_op_state;

/* What the host backend moves between two ranks: a transfer, or a step of a collective. */
typedef struct mu_message {
    mu_list link;
    mu_op *op;
    char *data;
    size_t bytes;
    size_t moved;     /* of a large message, for its wire to count */
    const char *lent; /* where its wire reads it, if in the sender's own memory */
    uint64_t ticket;  /* names a large message between its two ends */
    int peer;
    uint8_t context; /* mu_match_context */
    _Atomic bool finished;
} mu_message;

static inline void mu_message_set_finished(mu_message *message) {
    atomic_store_explicit(&message->finished, true, memory_order_release);
}

struct muster_work {
    /* The call. Fixed once posted, except that matching replaces MUSTER_ANY_RANK and
     * MUSTER_ANY_TAG, and lowers the count of a receive that accepts fewer. */
    mu_signature signature;
    int peer;
    bool has_handle;
    bool accepts_fewer; /* MUSTER_ACCEPT_FEWER */
    const char *in;     /* NULL where this rank has none; a broadcast's root has in == out */
    char *out;
    size_t bytes; /* of the larger of the two */
    /* If uneven: size + 1 element offsets for each side, in one allocation that the first owns. */
    size_t *in_starts;
    size_t *out_starts;
    int *source;
    muster_envelope *envelope;
    void *stream;

    /* A batch or a coalesced list is a parent with one ordinary operation for each entry. It holds
     * a reference to each of them. */
    mu_op *parent;
    mu_op *first_child;
    mu_op *next_sibling;

    /* Under the ledger's lock, except that `state` may be read without it. */
    mu_ledger *ledger;
    mu_list in_ledger;
    _Atomic mu_op_state state;
    _Atomic bool awaited; /* its handle has been waited on; for diagnosis */
    int parts;            /* still to finish: the host's, the device's, or a parent's children */
    int references;       /* 0 for a blocking host call, which lives on its caller's stack */
    uint64_t sequence;    /* from 1; collectives and transfers count apart */
    uint64_t record;
    int64_t posted_ns;  /* or when its timeout was last set */
    int64_t timeout_ns; /* MU_NEVER: it has no deadline */
    void (*callback)(muster_status, void *);
    void *callback_arg;

    mu_message host; /* a collective uses only its link and `finished` */
    mu_device_part device;
};

static inline mu_op_state mu_op_get_state(const mu_op *op) {
    return atomic_load_explicit(&op->state, memory_order_acquire);
}

static inline bool mu_op_is_over(const mu_op *op) {
    return mu_op_get_state(op) >= MU_DONE;
}

static inline bool mu_op_on_device(const mu_op *op) {
    return op->signature.flags & MU_ON_DEVICE;
}

static inline size_t mu_op_element_size(const mu_op *op) {
    return mu_dtypes[op->signature.dtype].size;
}

/* A run of elements in a buffer. */
typedef struct mu_block {
    size_t start;
    size_t count;
} mu_block;

static inline mu_block mu_op_block(const mu_op *op, const size_t *starts, int rank) {
    if (starts)
        return (mu_block){starts[rank], starts[rank + 1] - starts[rank]};
    return (mu_block){(size_t)rank * op->signature.count, op->signature.count};
}

/* Where `rank`'s block lies in a side that has a block for each rank. Its count also holds for a
 * side with one block. */
static inline mu_block mu_op_in_block(const mu_op *op, int rank) {
    return mu_op_block(op, op->in_starts, rank);
}

static inline mu_block mu_op_out_block(const mu_op *op, int rank) {
    return mu_op_block(op, op->out_starts, rank);
}

#endif
