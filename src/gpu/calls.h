/* From an operation to NCCL's calls. */
#ifndef MU_GPU_CALLS_H
#define MU_GPU_CALLS_H

#include "gpu/comm.h"
#include "op/ledger.h"

/* The operations of a call: a parent's children, or the operation itself. */
static inline mu_op *mu_first_entry(mu_op *op) {
    return op->first_child ? op->first_child : op;
}

static inline mu_op *mu_next_entry(const mu_op *op, const mu_op *entry) {
    return entry == op ? NULL : entry->next_sibling;
}

#define MU_EACH_ENTRY(entry, op) \
    for (mu_op * (entry) = mu_first_entry(op); (entry); (entry) = mu_next_entry((op), entry))

static inline bool mu_is_made_of_transfers(mu_kind kind) {
    return kind == MU_GATHER || kind == MU_SCATTER || kind == MU_ALL_TO_ALL;
}

/* In a pair's communicator, whichever ranks of the group they are. */
enum { MU_NO_PAIR = -1, MU_SENDER, MU_RECEIVER };

typedef struct mu_launch {
    const mu_cuda *cuda;
    mu_comm *comm;
    mu_stream *stream;
    int other_end; /* the peer's rank in a pair's communicator; else MU_NO_PAIR */
    mu_averaging averaging;
    void *barrier_word; /* a float on the device */
    /* If set, takes the memory of a failed launch, which NCCL may yet put on the stream. */
    void **leftover;
} mu_launch;

/* ---- calls.c ---- */

/* MUSTER_ERR_UNSUPPORTED for a reduction that no version of NCCL has. */
muster_status mu_calls_check(const mu_signature *signature);
bool mu_calls_need_fp8(const mu_signature *signature);
/* Equal for collectives that use the same connections; never 0. */
uint64_t mu_calls_route(mu_op *op);
/* Inside mu_comm_submit: makes one operation's calls, with `in` for its input. */
muster_status mu_calls_issue(const mu_launch *launch, mu_nccl_comm *comm, const mu_op *op,
                             const char *in);

/* ---- submission.c ---- */

/* Puts a coalesced list, or one operation and its followers, on the stream. */
muster_status mu_calls_launch(const mu_launch *launch, mu_op *op);
/* An empty transfer, which connects a pair. */
muster_status mu_calls_handshake(const mu_launch *launch);

#endif
