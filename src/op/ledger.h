/* A group's account of its operations: which are pending, what became of the rest, and what broke
 * the group. Only this file changes an operation's state, so nothing can be done after a failure:
 * failing the group fails all that is pending, in the same hold of the lock.
 *
 * The lock also guards the backends' queues. It is never held across a call that can block; see
 * base/lock.h for the order of locks. The ledger's other parts each have a header of their own. */
#ifndef MU_OP_LEDGER_H
#define MU_OP_LEDGER_H

#include "base/clock.h"
#include "base/lock.h"
#include "base/pool.h"
#include "base/settings.h"
#include "base/thread.h"
#include "op/background.h"
#include "op/callback.h"
#include "op/naming.h"
#include "op/progress.h"
#include "op/record.h"
#include "op/verdict.h"

/* What a higher layer plugs in. Any function may be NULL. */
typedef struct mu_engine {
    void *self;
    /* Does a bounded amount of work; true if anything moved. The host's is called with the lock.
     * The others are called without it, from any number of threads at once; the control plane's
     * only once it has announced a verdict. */
    bool (*poll)(void *self);
    /* The group has broken. Called once, with the lock, before pending operations are failed. */
    void (*fail)(void *self);
    /* An error is about to reach the program, which may exit at once. Called without the lock. */
    void (*before_error)(void *self);
    /* The device's: with it, device transfers match by tag too, and it hears of each match, with
     * the lock. Set while the group forms. */
    void (*matched)(void *self, mu_op *transfer);
    /* The device's, with the lock: false while the host must not yet compare a device collective
     * with the peers'. It becomes true only when a transfer matches. */
    bool (*may_compare)(void *self, const mu_op *collective);
} mu_engine;

/* Whose the other ranks are; gpu/torch_layout.c tells PyTorch's two kinds apart. */
typedef enum mu_peers { MU_MUSTER_PEERS, MU_LAZY_TORCH_PEERS, MU_EAGER_TORCH_PEERS } mu_peers;

struct mu_ledger {
    mu_lock lock;
    /* Notified of any news. It moves to shared memory, where peers can notify it too. */
    _Atomic(mu_event_count *) wakeups;
    mu_progress progress;

    /* Fixed when the group is created. */
    int rank;
    int size;
    mu_peers peers;
    bool traces; /* MUSTER_LOG=debug */
    int64_t timeout_ns;

    /* Under the lock. */
    mu_rough_clock clock;
    mu_list pending; /* in posting order; without parents */
    mu_list spare;
    uint64_t collectives_posted;
    uint64_t transfers_posted;
    uint64_t bytes_posted;
    uint64_t failures;
    mu_recorder recorder;

    mu_engine host;
    mu_engine device;
    mu_engine health;
    mu_engine group;

    _Atomic bool set_up; /* on this rank; before that no other can have formed */
    _Atomic bool formed;
    mu_event_count own_wakeups;
    mu_refcount references;
    void (*destroy)(mu_ledger *ledger);
    mu_background background;
    mu_callbacks callbacks;
    mu_failure_state failure;

    uint64_t id; /* the same on all ranks, from when they have met */
    char name[MU_NAME_CAPACITY];
    _Atomic(mu_naming *) naming;
    _Atomic(const char *) label; /* the naming's */
    mu_settings settings;
};

/* `ledger` starts as zero with its rank, size, timeout, name and settings filled in, and has one
 * reference afterwards. `destroy` runs when the last one goes, on any thread, and must call
 * mu_ledger_free. */
muster_status mu_ledger_init(mu_ledger *ledger, void (*destroy)(mu_ledger *ledger));
void mu_ledger_free(mu_ledger *ledger);

static inline void mu_ledger_lock(mu_ledger *ledger) {
    mu_lock_take(&ledger->lock);
}

static inline void mu_ledger_unlock(mu_ledger *ledger) {
    mu_lock_drop(&ledger->lock);
}

/* ---- With or without the lock ---- */

/* The number that messages give a rank of the group. */
static inline int mu_ledger_job_rank(const mu_ledger *ledger, int rank) {
    const mu_naming *naming = ledger->naming;
    return mu_job_rank(naming->job_ranks, rank);
}

static inline int mu_ledger_own_job_rank(const mu_ledger *ledger) {
    return mu_ledger_job_rank(ledger, ledger->rank);
}

/* "rank 3", or "rank 3 (group rank 1)". */
static inline void mu_text_add_culprit(mu_text *text, const mu_ledger *ledger, int rank) {
    mu_text_add(text, "rank %d", mu_ledger_job_rank(ledger, rank));
    if (mu_ledger_job_rank(ledger, rank) != rank)
        mu_text_add(text, " (group rank %d)", rank);
}

/* As mu_text_add_call does. */
static inline void mu_text_add_op(mu_text *text, const mu_op *op) {
    mu_text_add_call(text, &op->signature, op->sequence, mu_ledger_job_rank(op->ledger, op->peer));
}

static inline size_t mu_op_side_bytes(const mu_op *op, mu_side side, const size_t *starts) {
    const mu_ledger *ledger = op->ledger;
    if (side.shape == MU_NO_BLOCK || (side.root_only && op->signature.root != ledger->rank))
        return 0;
    if (side.shape == MU_ONE_BLOCK)
        return mu_op_block(op, starts, ledger->rank).count * mu_op_element_size(op);
    mu_block last = mu_op_block(op, starts, ledger->size - 1);
    return (last.start + last.count) * mu_op_element_size(op);
}

/* All that this rank reads and writes. */
static inline size_t mu_op_in_bytes(const mu_op *op) {
    return mu_op_side_bytes(op, mu_kinds[op->signature.kind].in, op->in_starts);
}

static inline size_t mu_op_out_bytes(const mu_op *op) {
    return mu_op_side_bytes(op, mu_kinds[op->signature.kind].out, op->out_starts);
}

/* mu_op_in_block and mu_op_out_block for device memory, where the blocks of a list lie anywhere. */
static inline mu_block mu_device_in_block(const mu_op *op, int rank) {
    mu_block block = mu_op_in_block(op, rank);
    return op->device.places ? (mu_block){op->device.places[rank], block.count} : block;
}

static inline mu_block mu_device_out_block(const mu_op *op, int rank) {
    mu_block block = mu_op_out_block(op, rank);
    const size_t *places = op->device.places;
    return places ? (mu_block){places[op->ledger->size + rank], block.count} : block;
}

static inline muster_status mu_ledger_failure(const mu_ledger *ledger) {
    return atomic_load_explicit(&ledger->failure.status, memory_order_acquire);
}

/* True once any rank on this machine has failed, which may be before its verdict gets here. An
 * aborted kernel can feed its peers garbage, so device work must not finish while this holds. */
static inline bool mu_ledger_machine_has_failure(const mu_ledger *ledger) {
    return *ledger->failure.machine_flag != 0;
}

/* Whether a thread sleeps until the group has news, or is about to. */
static inline bool mu_ledger_has_sleeper(const mu_ledger *ledger) {
    const mu_event_count *wakeups = ledger->wakeups;
    return wakeups->word & 1;
}

/* Wakes whoever waits in mu_progress_until, to look again. */
void mu_ledger_wake(mu_ledger *ledger);

/* A reference keeps the memory of the whole group, its backends included, after it has closed. */
static inline void mu_ledger_retain(mu_ledger *ledger) {
    mu_refcount_retain(&ledger->references);
}

/* A job that holds a reference while it is scheduled or runs. */
static inline mu_job mu_ledger_job(mu_ledger *ledger, mu_thread_kind kind, void (*run)(void *arg),
                                   void *arg) {
    return (mu_job){.kind = kind, .run = run, .arg = arg, .owner = &ledger->references};
}

/* ---- Without the lock ---- */

static inline void mu_ledger_release(mu_ledger *ledger) {
    mu_refcount_release(&ledger->references);
}

/* Drops the reference of a handle or of a blocked caller, and with it theirs to the ledger. */
void mu_ledger_release_op(mu_op *op);

/* ---- With the lock ---- */

/* Lets the host backend finish what it can with the data that has already arrived. */
void mu_ledger_drain(mu_ledger *ledger);

/* Takes the naming over. */
void mu_ledger_set_naming(mu_ledger *ledger, mu_naming *naming);
void mu_ledger_fail_locked(mu_ledger *ledger, const mu_verdict *verdict);
/* A copy of `call` from the pool, with one reference; NULL when out of memory. */
mu_op *mu_ledger_copy_op(mu_ledger *ledger, const mu_op *call);
/* Numbers the operation and makes it pending. The group must not have failed. */
void mu_ledger_post(mu_ledger *ledger, mu_op *op, int parts);
/* Reads the clock for the deadline. Apart from posting so that a send can leave first. */
void mu_ledger_stamp(mu_op *op);
/* Starts a pending operation's time anew, and that of its children. */
void mu_ledger_set_timeout(mu_op *op, int64_t timeout_ns);
/* Matching has changed a receive's signature. */
void mu_ledger_amend(const mu_op *op);
/* Marks a device operation as on its stream. Does nothing to one that is over. */
void mu_ledger_mark_submitted(mu_op *op);
/* The last part to finish makes the operation done. Does nothing to one that has failed. Unless the
 * caller holds a reference, `op` may be gone afterwards. */
void mu_ledger_finish_part(mu_op *op);
/* For a backend that needs a pooled operation after it may have failed. The backend must hold its
 * own reference to the ledger. A child's parent may go first: `parent` is then NULL. */
void mu_ledger_hold_op(mu_op *op);
void mu_ledger_drop_op(mu_op *op);

#endif
