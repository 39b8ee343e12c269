/* muster: process groups for GPUs and CPUs.
 *
 * Rules that hold for every declaration below:
 *  - Any thread may call any function, on any handle, at any time but one: no call on a group may
 *    begin once its close has begun, and none may overlap a work's release or a store's close.
 *    A call that is under way when its group closes finishes, or returns an error.
 *    No function may be called from a signal handler.
 *  - Every call ends by a deadline, unless it is given MUSTER_NO_DEADLINE. A failure is a returned
 *    status, with a sentence in muster_last_error(), and sets the handle that the call would have
 *    given to NULL.
 *  - Option structs, strings and arrays of counts, ranks or descriptors are copied before the call
 *    returns. Data buffers belong to the operation until it is done or has failed.
 *  - A returned string is the library's and lasts for ever, unless its comment says otherwise.
 *  - A handle belongs to the process that made it; in a forked child its calls are refused.
 *  - A `timeout_ms` is a deadline, and missing it is an error; 0 is the default. A `wait_ms` only
 *    bounds one wait, which then gives MUSTER_PENDING; 0 polls. */
#ifndef MUSTER_H
#define MUSTER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#pragma GCC visibility push(default)
#endif

#define MUSTER_VERSION_MAJOR 0
#define MUSTER_VERSION_MINOR 1
#define MUSTER_VERSION_PATCH 0

/* The version of the library in use, such as "0.1.0". */
const char *muster_version(void);

typedef struct muster_group muster_group; /* freed by muster_group_close */
typedef struct muster_work muster_work;   /* freed by muster_work_release */
typedef struct muster_store muster_store; /* freed by muster_store_close */

/* ---- Errors ---- */

typedef enum muster_status {
    MUSTER_OK = 0,
    MUSTER_PENDING,         /* not an error: still running */
    MUSTER_ERR_INVALID,     /* bad argument: nothing was posted, the group is intact */
    MUSTER_ERR_UNSUPPORTED, /* likewise */
    MUSTER_ERR_MISMATCH,    /* ranks disagree; this and all below break the group */
    MUSTER_ERR_TIMEOUT,     /* a deadline passed */
    MUSTER_ERR_PEER_LOST,   /* a rank died, froze, was cut off, or closed while it was needed */
    MUSTER_ERR_ABORTED,     /* a rank called muster_group_abort */
    MUSTER_ERR_RENDEZVOUS,  /* the store failed, or the ranks could not find each other */
    MUSTER_ERR_DEVICE,      /* CUDA or NCCL is missing or failed */
    MUSTER_ERR_SYSTEM       /* out of memory, descriptors or threads; UCX is missing or failed */
} muster_status;

/* The enumerator's name, such as "MUSTER_ERR_TIMEOUT". */
const char *muster_status_name(muster_status status);
/* This thread's last error as a sentence, never NULL. Read or copy it before the thread's next call
 * that returns a status. A rank is always written "rank N", and N is its number in the whole job
 * (see muster_group_describe), except where an argument is refused. */
const char *muster_last_error(void);

/* ---- Data ---- */

typedef enum muster_dtype {
    MUSTER_I8,
    MUSTER_U8,
    MUSTER_I16,
    MUSTER_I32,
    MUSTER_U32,
    MUSTER_I64,
    MUSTER_U64,
    MUSTER_F16,
    MUSTER_BF16,
    MUSTER_F32,
    MUSTER_F64,
    MUSTER_F8E4M3,
    MUSTER_F8E5M2,
    MUSTER_BOOL,
    MUSTER_I32_LOC, /* the four structs below, in host memory */
    MUSTER_I64_LOC,
    MUSTER_F32_LOC,
    MUSTER_F64_LOC
} muster_dtype;

/* A value and where it is from, laid out like MPI's pairs. Only MUSTER_MIN and MUSTER_MAX apply,
 * and give the best value with its location; among equal values, the lowest location. */
typedef struct muster_i32_loc {
    int32_t value;
    int32_t location;
} muster_i32_loc;
typedef struct muster_i64_loc {
    int64_t value;
    int32_t location;
} muster_i64_loc;
typedef struct muster_f32_loc {
    float value;
    int32_t location;
} muster_f32_loc;
typedef struct muster_f64_loc {
    double value;
    int32_t location;
} muster_f64_loc;

typedef enum muster_op {
    MUSTER_SUM,
    MUSTER_PROD,
    MUSTER_MIN,
    MUSTER_MAX,
    MUSTER_AVG,  /* not for bool; integers truncate */
    MUSTER_BAND, /* the bitwise ops are for integers and bool */
    MUSTER_BOR,
    MUSTER_BXOR
} muster_op;

/* Bytes in one element; 0 for an unknown type. */
size_t muster_dtype_size(muster_dtype dtype);
/* Short names such as "bf16" and "sum"; NULL for an unknown value. */
const char *muster_dtype_name(muster_dtype dtype);
const char *muster_op_name(muster_op op);

#define MUSTER_ANY_RANK (-1) /* as the peer of a receive */
#define MUSTER_ANY_TAG (-1)  /* as the tag of a receive */
#define MUSTER_NO_COLOR (-1) /* as the color of a split */
#define MUSTER_FOREVER (-1)  /* as a wait_ms: until the operation's own deadline */
/* As a call's timeout_ms: only a fault ends the operation early. It gets the group's timeout from
 * when a flush without a wait_ms, or close, begins to wait for it. */
#define MUSTER_NO_DEADLINE INT64_MAX

/* ---- Options ---- */

#define MUSTER_CHECK_NAN 1u     /* muster_options.flags: refuse inputs that hold a NaN */
#define MUSTER_HIGH_PRIORITY 2u /* muster_options.flags: high-priority CUDA side streams */
/* muster_options.flags: the other ranks are the default group of a stock PyTorch job with
 * backend="nccl". Calls are not compared, no culprit is named, and a peer's abort may go unseen. */
#define MUSTER_TORCH_LAZY 4u  /* they call init_process_group without device_id */
#define MUSTER_TORCH_EAGER 8u /* with it */
/* muster_options.flags, for a program that takes results from its streams without asking muster: no
 * stream gets past bad data before the failure hook has run. Across machines, streams then also
 * wait for the check of the calls. And when such a group fails, it breaks the others of its kind in
 * the process whose pending work may read its garbage. */
#define MUSTER_GUARD_STREAMS 16u

/* In both option structs zero is the default, and `size` lets fields be appended later. The
 * initialisers below set it. */
typedef struct muster_options {
    size_t size;
    const char *rendezvous; /* "tcp://host:port", "file:///path"; NULL: the launcher's */
    muster_store *store;    /* used instead of `rendezvous`; may be closed once open returns */
    const char *name;       /* tells apart groups that share a store; at most 127 bytes */
    int rank;               /* only with world_size */
    int world_size;     /* 0: rank and size from the launcher; with no launcher, a group of one */
    const char *device; /* "cpu" (default), "cuda" (by local rank), "cuda:N" */
    int64_t timeout_ms; /* deadline of every operation, forming the group included */
    uint32_t flags;     /* any of those above */
    int min_ctas;       /* bounds on the thread blocks of NCCL's kernels; 0: NCCL's choice */
    int max_ctas;
    const char *gpu_lanes; /* "pair" or "group", the same on all ranks; NULL: MUSTER_GPU_LANES */
} muster_options;

#define MUSTER_HOST_BUFFERS 1u /* muster_call.flags: host memory on a GPU group */
/* muster_call.flags, with a handle: the operation runs on the caller's stream if it can start there
 * within 50 ms. Either way, call muster_work_wait_stream next. This is a call without a handle in
 * two steps, so that the caller can bound the wait between them. */
#define MUSTER_IN_STREAM 2u
/* muster_call.flags, for a lone receive into host memory: the sender's count may be smaller. The
 * rest of the buffer is left as it is. */
#define MUSTER_ACCEPT_FEWER 4u
/* muster_call.flags, for a library that shares a group with its user: these transfers of host
 * memory match only each other, and no peek or MUSTER_ANY_TAG sees them. Tags are below INT_MAX. */
#define MUSTER_PRIVATE_TAG 8u

/* What was sent. */
typedef struct muster_envelope {
    size_t count;
    muster_dtype dtype;
    int source;
    int tag;
} muster_envelope;

/* NULL means: return when done (host), or when on the default stream (GPU). */
typedef struct muster_call {
    size_t size;
    muster_work **work; /* set: return at once, with a handle to release (NULL on an error) */
    void *stream;       /* a cudaStream_t: the operation runs after its earlier work */
    int64_t timeout_ms; /* this operation's deadline, counted from the call */
    int tag;            /* send and recv; not negative */
    int *source;        /* recv: who sent; the operation's, like a buffer, until it is over */
    uint32_t flags;     /* any of those above */
    muster_envelope *envelope; /* recv into host memory: like `source`, and tells more */
} muster_call;

/* For a variable, in C and C++: muster_call call = MUSTER_CALL_INIT; call.tag = 7; */
#define MUSTER_OPTIONS_INIT \
    { sizeof(muster_options), NULL, NULL, NULL, 0, 0, NULL, 0, 0, 0, 0, NULL }
#define MUSTER_CALL_INIT \
    { sizeof(muster_call), NULL, NULL, 0, 0, NULL, 0, NULL }

#ifndef __cplusplus
/* For an argument, in C: muster_send(..., MUSTER_CALL(.tag = 7)). */
#define MUSTER_OPTIONS(...) (&(muster_options){.size = sizeof(muster_options), __VA_ARGS__})
#define MUSTER_CALL(...) (&(muster_call){.size = sizeof(muster_call), __VA_ARGS__})
#endif

/* ---- Groups ----
 * Each group that a call hands out is closed with muster_group_close, broken or not. A child takes
 * its parent's options and outlives it. Split and grow are collectives, and keep their order. */

/* Returns at once and the group forms in the background; operations may be posted meanwhile and
 * run in order. `options` may be NULL. */
muster_status muster_group_open(const muster_options *options, muster_group **group);
/* MUSTER_OK once formed, MUSTER_PENDING if wait_ms runs out first, or the error that broke the
 * group. With wait_ms 0 it is a health check. */
muster_status muster_group_ready(muster_group *group, int64_t wait_ms);
/* These four answer also while the group forms; -1 for a NULL group. */
int muster_group_rank(const muster_group *group);
int muster_group_size(const muster_group *group);
/* The CUDA device's ordinal; -1 for a CPU group, or if there is no such device. */
int muster_group_device(const muster_group *group);
/* What `rank` was called in the group that this one came from; -1 if it was not in it. */
int muster_group_parent_rank(const muster_group *group, int rank);
/* Sets the words that errors, logs, dumps and muster_inspect use: a description of at most 127
 * bytes in place of the name, and for each rank its number in the whole job. NULL leaves either as
 * it is. Every rank should pass the same. A split or a subgroup knows its numbers by itself. When
 * the whole job shrinks, or any group takes in joiners, the new group counts as the whole job. */
muster_status muster_group_describe(muster_group *group, const char *description,
                                    const int *job_ranks);
/* How host buffers reach `peer` once formed: "self", "shm", "ucx", or "tcp" without UCX. */
const char *muster_group_transport(muster_group *group, int peer);
/* What moves device memory once formed: "nccl", "ipc", or "none" in a CPU group or one of one. */
const char *muster_group_device_transport(muster_group *group);
/* Waits for all that was posted; MUSTER_OK means that its data is good. After replaying a CUDA
 * graph, synchronise its stream and then call this. */
muster_status muster_group_flush(muster_group *group);
/* The same, but MUSTER_PENDING if wait_ms runs out first. */
muster_status muster_group_flush_for(muster_group *group, int64_t wait_ms);
/* Flushes every open group of the process, and gives the error of any that is broken without
 * waiting for the rest. With wait_ms 0 it is a health check of them all. */
muster_status muster_flush_all(int64_t wait_ms);
/* A collective. Ranks of one color form a child, ordered by key and then by rank;
 * MUSTER_NO_COLOR gives NULL. Returns once all have called; the child forms in the background. */
muster_status muster_group_split(muster_group *group, int color, int key, muster_group **child);
/* A child of the listed ranks, in the list's order. Only they call, all with the same list. Returns
 * at once; until they all have, it is pending work of `group`. */
muster_status muster_group_subgroup(muster_group *group, const int *ranks, int length,
                                    muster_group **child);
/* Breaks the group on every rank: pending and later calls fail with `reason` (may be NULL). */
muster_status muster_group_abort(muster_group *group, const char *reason);
/* Breaks the group and all that descend from it, on every rank, so that each leaves whatever it
 * waits in and can recover. Their error is the first failure that this process has had among them,
 * or else `reason`. Splits and subgroups descend from their parent. A shrunk or grown group takes
 * its parent's place in the tree instead. */
muster_status muster_group_abort_tree(muster_group *group, const char *reason);
/* Makes a group that was opened on its own descend from `group`, in this process. Call it before
 * that one has children. */
muster_status muster_group_adopt(muster_group *group, muster_group *child);
/* Flushes, then frees, whatever it returns; to give up pending work instead, abort first. Peers
 * need not call it at the same time, and children and work handles outlive it. NULL is allowed. */
muster_status muster_group_close(muster_group *group);

/* ---- Recovery ---- */

/* Why a group broke. It lasts until the hook returns. */
typedef struct muster_failure {
    muster_status status;
    const char *message;
    int left_unfinished; /* not 0: operations of this rank failed */
    int spoils_streams;  /* not 0: one that writes device memory is on a stream or in a graph */
} muster_failure;

/* Calls `hook` once when the group breaks, on a thread of its own; if it is broken already, here.
 * A stream that waits in a failed operation goes on only after the hook has returned on every rank
 * that can be reached, so the hook must not wait for the GPU. It may call muster. A group has one
 * hook, which children do not inherit; NULL removes it. It has finished when close returns. */
muster_status muster_group_on_failure(muster_group *group,
                                      void (*hook)(const muster_failure *failure, void *arg),
                                      void *arg);

/* How many ranks are known to be gone (dead, frozen, cut off or closed); -1 for a NULL group. The
 * first `capacity` are written to `ranks`, which may be NULL, in rising order. */
int muster_group_lost(muster_group *group, int *ranks, int capacity);
/* The survivors, in their old order; an error if fewer than min_size remain. All who get MUSTER_OK
 * have the same members; across a network partition, provided that min_size is a majority. A rank
 * that has not called as the deadline nears is left out. One thread at a time may shrink a group,
 * which is still to be closed. */
muster_status muster_group_shrink(muster_group *group, int min_size, muster_group **survivors);
/* A collective. Gives a group of `new_size`: these ranks, then processes that call
 * muster_group_join with the rendezvous and name that the first group was opened with. */
muster_status muster_group_grow(muster_group *group, int new_size, muster_group **grown);
/* Like grow, but it takes in only those that wait already, up to a size of `most`, and waits for
 * nobody. If there are none, or the store is gone, `*grown` is NULL on every rank. */
muster_status muster_group_admit(muster_group *group, int most, muster_group **grown);
/* How many processes wait to join, as far as this rank has heard; -1 for a NULL group. It never
 * blocks: from the first call on rank 0, a thread there asks the store every 20 ms and tells the
 * others. Ranks hear at different moments, so they must agree before they call admit. */
int muster_group_joiners(muster_group *group);
/* Waits until a running group grows. The options' rank and world_size must be 0. A spare of
 * `muster run` waits with no deadline until it is first admitted. */
muster_status muster_group_join(const muster_options *options, muster_group **group);

/* ---- Transfers ----
 * They match in order for each peer and tag, and both ends must name the same count and dtype. */

muster_status muster_send(muster_group *group, const void *data, size_t count, muster_dtype dtype,
                          int peer, const muster_call *call);
/* For host buffers `peer` may be MUSTER_ANY_RANK, and the tag MUSTER_ANY_TAG. */
muster_status muster_recv(muster_group *group, void *data, size_t count, muster_dtype dtype,
                          int peer, const muster_call *call);

/* Tells of the message in host memory that such a receive would get, and leaves it there.
 * MUSTER_PENDING if none has come when wait_ms runs out. `found` may be NULL. */
muster_status muster_peek(muster_group *group, int peer, int tag, int64_t wait_ms,
                          muster_envelope *found);

typedef enum muster_direction { MUSTER_SEND, MUSTER_RECV } muster_direction;

/* One transfer of a batch. A send only reads its data. */
typedef struct muster_transfer {
    muster_direction direction;
    void *data;
    size_t count;
    muster_dtype dtype;
    int peer;
    int tag;
} muster_transfer;

/* Transfers that progress together, under one handle. If one is refused, none is posted. */
muster_status muster_batch(muster_group *group, const muster_transfer *transfers, size_t length,
                           const muster_call *call);

/* ---- Collectives ----
 * Every rank makes the same calls in the same order, so threads that share a group take turns.
 * `count` is the elements of one rank's block. `in` may be `out`, or this rank's block of it (and
 * the reverse for scatters); other overlaps are refused. A buffer that only the root uses may be
 * NULL elsewhere. */

muster_status muster_barrier(muster_group *group, const muster_call *call);
muster_status muster_broadcast(muster_group *group, void *data, size_t count, muster_dtype dtype,
                               int root, const muster_call *call);
muster_status muster_all_reduce(muster_group *group, const void *in, void *out, size_t count,
                                muster_dtype dtype, muster_op op, const muster_call *call);
muster_status muster_reduce(muster_group *group, const void *in, void *out, size_t count,
                            muster_dtype dtype, muster_op op, int root, const muster_call *call);
muster_status muster_reduce_scatter(muster_group *group, const void *in, void *out, size_t count,
                                    muster_dtype dtype, muster_op op, const muster_call *call);
/* Rank r gets the reduction over ranks 0 to r. In host memory, and with any op but MUSTER_AVG. */
muster_status muster_scan(muster_group *group, const void *in, void *out, size_t count,
                          muster_dtype dtype, muster_op op, const muster_call *call);
/* The same over ranks 0 to r - 1. Rank 0's `out` is left as it is. */
muster_status muster_exclusive_scan(muster_group *group, const void *in, void *out, size_t count,
                                    muster_dtype dtype, muster_op op, const muster_call *call);
muster_status muster_all_gather(muster_group *group, const void *in, void *out, size_t count,
                                muster_dtype dtype, const muster_call *call);
muster_status muster_gather(muster_group *group, const void *in, void *out, size_t count,
                            muster_dtype dtype, int root, const muster_call *call);
muster_status muster_scatter(muster_group *group, const void *in, void *out, size_t count,
                             muster_dtype dtype, int root, const muster_call *call);
muster_status muster_all_to_all(muster_group *group, const void *in, void *out, size_t count,
                                muster_dtype dtype, const muster_call *call);

/* The same with a count for each rank. Blocks lie back to back in rank order, and every rank passes
 * the same `counts`. */
muster_status muster_reduce_scatter_v(muster_group *group, const void *in, void *out,
                                      const size_t *counts, muster_dtype dtype, muster_op op,
                                      const muster_call *call);
muster_status muster_all_gather_v(muster_group *group, const void *in, void *out,
                                  const size_t *counts, muster_dtype dtype,
                                  const muster_call *call);
muster_status muster_gather_v(muster_group *group, const void *in, void *out, const size_t *counts,
                              muster_dtype dtype, int root, const muster_call *call);
muster_status muster_scatter_v(muster_group *group, const void *in, void *out, const size_t *counts,
                               muster_dtype dtype, int root, const muster_call *call);
/* in_counts[r] elements go to rank r and out_counts[r] come from it; in place, both are equal. */
muster_status muster_all_to_all_v(muster_group *group, const void *in, const size_t *in_counts,
                                  void *out, const size_t *out_counts, muster_dtype dtype,
                                  const muster_call *call);

typedef enum muster_kind {
    MUSTER_BROADCAST,
    MUSTER_ALL_REDUCE,
    MUSTER_REDUCE,
    MUSTER_REDUCE_SCATTER,
    MUSTER_ALL_GATHER,
    MUSTER_GATHER,
    MUSTER_SCATTER,
    MUSTER_ALL_TO_ALL
} muster_kind;

/* One collective of a list: the arguments of the function that `kind` names. A broadcast's data is
 * `out`, and its `in` is NULL or the same. */
typedef struct muster_collective {
    muster_kind kind;
    const void *in;
    void *out;
    size_t count;
    muster_dtype dtype;
    muster_op op;
    int root;
} muster_collective;

/* Independent collectives under one handle; on a GPU, in one NCCL launch where its version
 * allows. If one is refused, none is posted. */
muster_status muster_coalesce(muster_group *group, const muster_collective *collectives,
                              size_t length, const muster_call *call);

/* Registers device memory with the group's NCCL communicator, so that collectives may skip a copy.
 * In a collective, all ranks or none must pass registered memory, and at equal offsets; else it is
 * MUSTER_ERR_MISMATCH. Deregister before freeing the memory; close deregisters what is left. */
muster_status muster_buffer_register(muster_group *group, void *data, size_t bytes);
muster_status muster_buffer_deregister(muster_group *group, void *data);

/* ---- Giving GPU memory back ---- */

/* A collective. Waits for the group's earlier device operations, and then gives back its
 * communicators, staging and streams; it is done when every rank has. Freeing waits for all work on
 * the device. Until the group has resumed, calls on device memory and muster_buffer_register are
 * MUSTER_ERR_INVALID. Host buffers work, deaths are noticed, and the group may be split, shrunk,
 * grown or closed; its children are not suspended. Registered buffers stay registered.
 * CUDA graphs stay valid, but must not be replayed meanwhile. What they use is kept, unless NCCL
 * can suspend it (from 2.29.7).
 * Of `call`, which may be NULL, only `work` and `timeout_ms` may be set. Suspend and resume are
 * refused while one of them is pending, and with PyTorch's ranks. In a CPU group, or one that is
 * suspended already, the ranks only meet. */
muster_status muster_group_suspend(muster_group *group, const muster_call *call);
/* A collective, with the same `call`. Once it is done, the group takes device memory again. In a
 * group that is not suspended, the ranks only meet. */
muster_status muster_group_resume(muster_group *group, const muster_call *call);
/* Not 0 from a GPU group's call of suspend until its resume is done. */
int muster_group_is_suspended(muster_group *group);
/* These two suspend or resume every open GPU group of the process side by side, bar those with
 * PyTorch's ranks. The other ranks of each group must do the same to it. A group that fails does
 * not stop the rest, and the first error is returned. */
muster_status muster_suspend_all(void);
muster_status muster_resume_all(void);
/* On a shared GPU, memory that this rank has sent from and then freed stays taken until the peers
 * unmap it, which they do by themselves a little later. This has them do it now, and returns once
 * the memory is back on the GPU. They make no call, but first finish their queued GPU work.
 * MUSTER_PENDING if wait_ms runs out first. Other groups have nothing to wait for. */
muster_status muster_group_reclaim(muster_group *group, int64_t wait_ms);

/* ---- Shared buffers ---- */

/* Zeroed host memory, aligned to a page, that the other ranks of the machine read in place where
 * they would otherwise get a copy. Any group may use it, and ranks may mix it with other memory.
 * A forked child may read and write it, without the parent seeing that; pages that the child has
 * not written go on showing the parent's changes. */
muster_status muster_alloc(size_t bytes, void **data);
/* Breaks any group in which a pending operation uses the memory. NULL is allowed. */
void muster_free(void *data);

/* ---- Work handles ----
 * A handle may be waited on any number of times, by any threads, until it is released. It keeps its
 * group's memory, also past the group's close. */

/* MUSTER_PENDING when wait_ms runs out first; the operation goes on. */
muster_status muster_work_wait(muster_work *work, int64_t wait_ms);
/* Waits until one of the works is over, sets `*index` to the first that is, and returns its status.
 * NULL entries are skipped, but one must be a work. With MUSTER_PENDING, `*index` is `count`. The
 * works may be of several groups; a wait then notices an end up to 1 ms later. */
muster_status muster_work_wait_any(muster_work *const *works, size_t count, int64_t wait_ms,
                                   size_t *index);
/* Orders the stream's later work after the operation, without waiting for the GPU. It does wait
 * until the operation is on a stream, and until earlier calls are too or it has run. That takes the
 * peer on first contact; on a shared GPU it always does, bar a send of up to 32 KiB, of which 64
 * are buffered for each peer. For host buffers it waits for the operation. */
muster_status muster_work_wait_stream(muster_work *work, void *stream);
/* Only the waiting of muster_work_wait_stream; MUSTER_PENDING if wait_ms runs out first. */
muster_status muster_work_wait_queued(muster_work *work, int64_t wait_ms);
/* Moves the operation's deadline to timeout_ms from now. Does nothing once it is over. */
muster_status muster_work_set_timeout(muster_work *work, int64_t timeout_ms);
/* Not 0 if the operation went into a CUDA graph. */
int muster_work_is_captured(const muster_work *work);
/* Calls `done` once: here if the work is over, else on a thread that runs nothing but callbacks, a
 * group's one at a time. It may call muster, and muster_last_error() holds the error inside it. A
 * work takes one callback, which runs even if the handle has been released. */
muster_status muster_work_on_done(muster_work *work, void (*done)(muster_status, void *),
                                  void *arg);
/* Cancels nothing: the buffers stay the operation's until it is over. NULL is allowed. */
void muster_work_release(muster_work *work);

/* ---- Observing ---- */

typedef enum muster_log_level {
    MUSTER_LOG_OFF,
    MUSTER_LOG_WARN,
    MUSTER_LOG_INFO,
    MUSTER_LOG_DEBUG
} muster_log_level;

/* Sends the lines that MUSTER_LOG admits to `log` instead of stderr; NULL undoes it. `log` runs on
 * any thread, one call at a time, and must neither block nor call muster; `line` lasts until it
 * returns. There is one for the process, and the last one has finished when this returns. */
void muster_set_log(void (*log)(muster_log_level level, const char *line, void *arg), void *arg);

/* Writes this rank's flight recorder under `directory` (NULL: MUSTER_TRACE_DIR). */
muster_status muster_group_dump(muster_group *group, const char *directory);

/* How one rank keeps the others waiting, in the collectives that need every rank. */
typedef struct muster_lateness {
    uint64_t compared;   /* collectives whose arrivals were compared; a sample, if there are many */
    uint64_t times_last; /* those to which this rank came last */
    int64_t cost_ns;     /* how long the others waited for it in those, on average among them */
    double share;        /* if it is the straggler, the part of their time that it costs; else 0 */
} muster_lateness;

/* The rank that has lately kept the others waiting, step after step; else -1. Every rank gets the
 * same answer within a moment, and the call never blocks. */
int muster_group_straggler(muster_group *group);
muster_status muster_group_lateness(muster_group *group, int rank, muster_lateness *lateness);

/* One rank of one live group. The strings last until the visitor returns. */
typedef struct muster_rank_report {
    const char *group;
    uint64_t group_id; /* the same on all of a group's ranks */
    int rank;
    int world_size;
    const char *host;
    int pid;
    /* "forming", "idle", "waiting", "failed", "stuck", "silent", "lost" or "closed" */
    const char *state;
    const char *operation;   /* the oldest pending one, else the last one, else "" */
    int64_t elapsed_ms;      /* since it was posted or, if it is over, since it ended */
    const char *waits_for;   /* such as "rank 2" or "ranks 1-3"; else "" */
    const char *error;       /* what broke the group; else "" */
    const char *description; /* from muster_group_describe; else "" */
    int job_rank;            /* in the whole job, like the ranks in the strings above */
    /* Since the group was opened; 0 for a rank that does not answer. */
    uint64_t collectives;
    uint64_t transfers;
    uint64_t bytes;    /* of each operation's larger buffer */
    uint64_t failures; /* operations that have failed */
    muster_lateness lateness;
} muster_rank_report;

/* Visits every rank, on any machine, of each group that process `pid` is in. With pid 0: of each
 * group that a process of this user on this machine is in. `visit` runs on the calling thread. */
muster_status muster_inspect(int pid, void (*visit)(const muster_rank_report *, void *), void *arg);

/* Writes the same in Prometheus's text format, in several pieces, on the calling thread. */
muster_status muster_metrics(int pid, void (*write)(const char *text, size_t length, void *arg),
                             void *arg);

/* Tries to load "cuda", "nccl" or "ucx", and writes its version and what it offers to `text`,
 * cut to `capacity`. A library that loads stays loaded. For "address" it writes one of this machine
 * that the job's others can reach: MUSTER_INTERFACE's, or loopback if no others are known. */
muster_status muster_probe(const char *component, char *text, size_t capacity);

/* ---- Store ----
 * Keys and values for ranks to find each other, compatible with PyTorch's TCPStore and FileStore.
 * A store's errors break no group. Values that it returns are followed by a NUL byte that `length`
 * does not count; release them with muster_store_free. */

/* Hosts a store at "tcp://host:port", listening on that address alone. Port 0 picks a free one. */
muster_status muster_store_serve(const char *address, muster_store **store);
/* Opens "tcp://host:port", waiting for it to appear, or "file:///path". timeout_ms bounds this and
 * each later request; 0: the default deadline. */
muster_status muster_store_connect(const char *address, int64_t timeout_ms, muster_store **store);
/* The TCP port; -1 for a file. */
int muster_store_port(const muster_store *store);
/* Everybody sees the value once this has returned. */
muster_status muster_store_set(muster_store *store, const char *key, const void *value,
                               size_t length);
/* Waits for the key; MUSTER_PENDING if wait_ms runs out first. The value is the caller's. */
muster_status muster_store_get(muster_store *store, const char *key, int64_t wait_ms, void **value,
                               size_t *length);
/* Waits for all the keys; MUSTER_PENDING if wait_ms runs out first. */
muster_status muster_store_wait(muster_store *store, const char *const *keys, size_t count,
                                int64_t wait_ms);
/* Adds to a decimal counter that starts at 0. `total` may be NULL. */
muster_status muster_store_add(muster_store *store, const char *key, int64_t amount,
                               int64_t *total);
/* Stores `desired` if the key holds `expected` (empty: if it is absent), and returns what the key
 * holds afterwards. The value is the caller's. */
muster_status muster_store_compare_set(muster_store *store, const char *key, const void *expected,
                                       size_t expected_length, const void *desired,
                                       size_t desired_length, void **value, size_t *length);
/* Removing an absent key is no error. */
muster_status muster_store_remove(muster_store *store, const char *key);
/* NULL is allowed. */
void muster_store_free(void *value);
/* A hosted store stops once no group uses it. NULL is allowed. */
void muster_store_close(muster_store *store);

#if defined(__GNUC__)
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif
#endif
