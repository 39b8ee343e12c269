/* A group's account of its operations: which are pending, what became of the rest, and what broke
 * the group. Only this file changes an operation's state, so nothing can be done after a failure:
 * failing the group fails all that is pending, in the same hold of the lock.
 *
 * The lock also guards the backends' queues. It is never held across a call that can block. */
#ifndef MU_OP_LEDGER_H
#define MU_OP_LEDGER_H

#include "base/clock.h"
#include "base/lock.h"
#include "base/pool.h"
#include "base/settings.h"
#include "base/thread.h"
#include "op/op.h"
#include "op/record.h"

#define MU_NAME_CAPACITY 128
#define MU_LABEL_CAPACITY 192
#define MU_SUBJECT_CAPACITY 96
#define MU_VERDICT_CAPACITY 1400

/* Why a group broke. Every rank gets a copy. */
typedef struct mu_verdict {
    int32_t status;
    char subject[MU_SUBJECT_CAPACITY]; /* the call that went wrong; may be empty */
    char text[MU_VERDICT_CAPACITY];
} mu_verdict;

/* What a higher layer plugs in. Any function may be NULL. */
typedef struct mu_engine {
    void *self;
    /* Does a bounded amount of work; true if anything moved. The host's is called with the lock.
     * The device's is called without it, from any number of threads at once. */
    bool (*poll)(void *self);
    /* The group has broken. Called once, with the lock, before pending operations are failed. */
    void (*fail)(void *self);
    /* An error is about to reach the program, which may exit at once. Called without the lock. */
    void (*before_error)(void *self);
    /* The device's: with it, device transfers match by tag too, and it hears of each match, with
     * the lock. Set while the group forms. */
    void (*matched)(void *self, mu_op *transfer);
} mu_engine;

/* A thread that starts when it is first needed. */
typedef struct mu_helper {
    mu_thread thread;
    mu_bell bell;
} mu_helper;

/* Whose the other ranks are; gpu/torch_layout.c tells PyTorch's two kinds apart. */
typedef enum mu_peers { MU_MUSTER_PEERS, MU_LAZY_TORCH_PEERS, MU_EAGER_TORCH_PEERS } mu_peers;

struct mu_ledger {
    mu_lock lock;
    _Atomic muster_status failure; /* once set, `verdict` is fixed and needs no lock */
    _Atomic int drivers;           /* callers inside mu_progress_until */
    _Atomic int device_pending;    /* pending operations on the device */
    _Atomic int unattended;        /* pending operations that no blocked caller drives */
    _Atomic(mu_bell *) bell;       /* rung on any news; moves to shared memory for peers to ring */
    _Atomic bool caller_drove;     /* since the background thread last rested */
    _Atomic int64_t spin_ns;
    int rank;
    int size;
    mu_peers peers;
    int64_t timeout_ns;
    _Atomic int64_t no_yield_until_ns;
    mu_rough_clock clock;
    mu_list pending; /* in posting order; without parents */
    mu_list spare;
    uint64_t collectives_posted;
    uint64_t transfers_posted;
    uint64_t records_written;
    _Atomic uint64_t records_over; /* all up to this one are done or failed */
    mu_record *records;
    mu_engine host;
    mu_engine device;
    mu_engine health;
    mu_engine group;

    _Atomic bool set_up; /* on this rank; before that no other can have formed */
    _Atomic bool formed;
    _Atomic bool stopping;
    _Atomic(_Atomic uint32_t *) machine_failed; /* moves to shared memory too */
    mu_bell own_bell;
    _Atomic uint32_t own_failed;
    mu_helper progress;
    mu_helper notifier;
    mu_list callbacks;

    mu_refcount references;
    void (*destroy)(mu_ledger *ledger);
    uint64_t id; /* the same on all ranks, from when they have met */
    char name[MU_NAME_CAPACITY];
    char label[MU_LABEL_CAPACITY]; /* the name, quoted for messages */
    mu_settings settings;
    int64_t suspected_ns; /* 0: no suspicion */
    mu_verdict suspicion;
    mu_verdict verdict;
    char unfinished[MU_SUBJECT_CAPACITY + 32]; /* what was pending here when the group broke */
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

static inline muster_status mu_ledger_failure(const mu_ledger *ledger) {
    return atomic_load_explicit(&ledger->failure, memory_order_acquire);
}

/* True once any rank on this machine has failed, which may be before its verdict gets here. An
 * aborted kernel can feed its peers garbage, so device work must not finish while this holds. */
static inline bool mu_ledger_in_doubt(const mu_ledger *ledger) {
    return *ledger->machine_failed != 0;
}

/* Whether a thread sleeps on the group's bell, or is about to. */
static inline bool mu_ledger_has_sleeper(const mu_ledger *ledger) {
    const mu_bell *bell = ledger->bell;
    return bell->word & 1;
}

/* Makes the verdict this thread's last error, and returns its status. `op` may be NULL. */
muster_status mu_ledger_report(const mu_ledger *ledger, const mu_op *op);
/* The same for the whole group, with what was pending here when it broke. */
muster_status mu_ledger_report_unfinished(const mu_ledger *ledger);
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

/* Before the program hears that the group has failed, in any way: waits until its buffers are its
 * own again. Failed operations end at once, but a transport may take a moment to stop. */
void mu_ledger_await_buffers(mu_ledger *ledger);
/* Breaks the group on every rank, unless it is broken already. Returns mu_ledger_report. */
muster_status mu_ledger_fail(mu_ledger *ledger, muster_status status, const char *format, ...)
    MU_PRINTF(3, 4);
/* The same for this thread's last error, blamed on this rank. */
muster_status mu_ledger_fail_here(mu_ledger *ledger, muster_status status);
/* For a symptom, such as NCCL's report of a closed connection: nothing finishes on this rank's
 * devices any more, and the group fails shortly, with the cause if that has surfaced by then. */
void mu_ledger_suspect(mu_ledger *ledger, muster_status status, const char *format, ...)
    MU_PRINTF(3, 4);
/* Drops the reference of a handle or of a blocked caller, and with it theirs to the ledger. */
void mu_ledger_release_op(mu_op *op);

/* ---- With the lock ---- */

/* Lets the host backend finish what it can with the data that has already arrived. */
void mu_ledger_drain(mu_ledger *ledger);

void mu_ledger_fail_locked(mu_ledger *ledger, const mu_verdict *verdict);
/* A copy of `call` from the pool, with one reference; NULL when out of memory. */
mu_op *mu_ledger_copy_op(mu_ledger *ledger, const mu_op *call);
/* Numbers the operation and makes it pending. The group must not have failed. */
void mu_ledger_post(mu_ledger *ledger, mu_op *op, int parts);
/* Reads the clock for the deadline. Apart from posting so that a send can leave first. */
void mu_ledger_stamp(mu_op *op);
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
