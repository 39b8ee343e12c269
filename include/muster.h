/** @file
 * muster: process groups for GPUs and CPUs. */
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

/** @defgroup basics Basics
 * These rules hold for every call:
 *
 * - A failure is a returned status, which muster_last_error() explains. The handle that the call
 *   would have given is set to NULL.
 * - Every call ends by a deadline, unless it is given MUSTER_NO_DEADLINE. A `timeout_ms` is such a
 *   deadline: missing it is an error, and 0 means the default. A `wait_ms` only limits one wait,
 *   which then returns MUSTER_PENDING; 0 polls.
 * - Option structs, strings, and arrays of counts, ranks or descriptors are copied before the call
 *   returns. Data buffers belong to the operation until it is done or has failed.
 * - A returned string belongs to the library and stays valid, unless its call says otherwise.
 * - Any thread may call any function on any handle, but not from a signal handler. No call on a
 *   group may begin once its close has begun; one that is under way finishes or returns an error.
 *   No call may overlap the release of its work or the close of its store.
 * - A handle belongs to the process that made it. In a forked child, calls on it are refused.
 * @{ */

/** This header's major version, which is the number in the soname. */
#define MUSTER_VERSION_MAJOR 0
/** Its minor version. */
#define MUSTER_VERSION_MINOR 2
/** Its patch level. */
#define MUSTER_VERSION_PATCH 0

/** Returns the version of the library in use, such as "0.2.0". */
const char *muster_version(void);

/** One rank's membership of a group. muster_group_close() frees it. */
typedef struct muster_group muster_group;
/** A posted operation. muster_work_release() frees it. */
typedef struct muster_work muster_work;
/** A connection to a key-value store. muster_store_close() frees it. */
typedef struct muster_store muster_store;

/** The result of a call. An error from MUSTER_ERR_MISMATCH down breaks the group on every rank:
 * pending operations fail, and later calls get the same error. */
typedef enum muster_status {
    MUSTER_OK = 0,          /**< Success. */
    MUSTER_PENDING,         /**< Not an error: a `wait_ms` ran out, and the operation goes on. */
    MUSTER_ERR_INVALID,     /**< A bad argument. Nothing was posted, and the group is intact. */
    MUSTER_ERR_UNSUPPORTED, /**< Not possible here. Nothing was posted, and the group is intact. */
    MUSTER_ERR_MISMATCH,    /**< The ranks made different calls. */
    MUSTER_ERR_TIMEOUT,     /**< A deadline passed. */
    MUSTER_ERR_PEER_LOST,   /**< A rank died, froze, was cut off, or closed while it was needed. */
    MUSTER_ERR_ABORTED,     /**< A rank called muster_group_abort(). */
    MUSTER_ERR_RENDEZVOUS,  /**< The store failed, or the ranks could not find each other. */
    MUSTER_ERR_DEVICE,      /**< CUDA or NCCL is missing or failed. */
    MUSTER_ERR_SYSTEM       /**< Memory, descriptors or threads ran out, or UCX failed. */
} muster_status;

/** Returns the enumerator's name, such as "MUSTER_ERR_TIMEOUT". */
const char *muster_status_name(muster_status status);
/** Returns this thread's last error as a sentence, never NULL. Read or copy it before the thread's
 * next call that returns a status. A rank is always written "rank N". N is its number in the whole
 * job (see muster_group_describe()), except in the refusal of an argument. */
const char *muster_last_error(void);

/** @} */
/** @defgroup data Data types and reductions
 * Counts are in elements, and a buffer must be aligned for its element type. An empty buffer is
 * legal, and may be NULL.
 * @{ */

/** The type of a buffer's elements. */
typedef enum muster_dtype {
    MUSTER_I8,      /**< `int8_t` */
    MUSTER_U8,      /**< `uint8_t`; also for raw bytes */
    MUSTER_I16,     /**< `int16_t` */
    MUSTER_I32,     /**< `int32_t` */
    MUSTER_U32,     /**< `uint32_t` */
    MUSTER_I64,     /**< `int64_t` */
    MUSTER_U64,     /**< `uint64_t` */
    MUSTER_F16,     /**< IEEE half precision */
    MUSTER_BF16,    /**< bfloat16 */
    MUSTER_F32,     /**< `float` */
    MUSTER_F64,     /**< `double` */
    MUSTER_F8E4M3,  /**< PyTorch's `float8_e4m3fn` */
    MUSTER_F8E5M2,  /**< PyTorch's `float8_e5m2` */
    MUSTER_BOOL,    /**< one byte */
    MUSTER_I32_LOC, /**< muster_i32_loc */
    MUSTER_I64_LOC, /**< muster_i64_loc */
    MUSTER_F32_LOC, /**< muster_f32_loc */
    MUSTER_F64_LOC  /**< muster_f64_loc */
} muster_dtype;

/** A value and where it came from, laid out like MPI's pairs, for host memory. Only MUSTER_MIN and
 * MUSTER_MAX apply. They give the best value with its location; among equal values, the lowest
 * location. */
typedef struct muster_i32_loc {
    int32_t value;
    int32_t location;
} muster_i32_loc;
/** Like muster_i32_loc, with a 64-bit value. */
typedef struct muster_i64_loc {
    int64_t value;
    int32_t location;
} muster_i64_loc;
/** Like muster_i32_loc, with a `float`. */
typedef struct muster_f32_loc {
    float value;
    int32_t location;
} muster_f32_loc;
/** Like muster_i32_loc, with a `double`. */
typedef struct muster_f64_loc {
    double value;
    int32_t location;
} muster_f64_loc;

/** How a reduction combines the ranks' elements. */
typedef enum muster_op {
    MUSTER_SUM,  /**< The sum. Integers wrap; for bool it is OR. */
    MUSTER_PROD, /**< The product. */
    MUSTER_MIN,  /**< The minimum. */
    MUSTER_MAX,  /**< The maximum. */
    MUSTER_AVG,  /**< The mean. Integers truncate; not for bool. */
    MUSTER_BAND, /**< Bitwise AND, for integers and bool. */
    MUSTER_BOR,  /**< Bitwise OR, for integers and bool. */
    MUSTER_BXOR  /**< Bitwise XOR, for integers and bool. */
} muster_op;

/** Returns the bytes in one element; 0 for an unknown type. */
size_t muster_dtype_size(muster_dtype dtype);
/** Returns a short name such as "bf16"; NULL for an unknown type. */
const char *muster_dtype_name(muster_dtype dtype);
/** Returns a short name such as "sum"; NULL for an unknown op. */
const char *muster_op_name(muster_op op);

/** @} */
/** @defgroup options Options of a group and of a call
 * muster_options configures a group, and muster_call one operation. A NULL pointer, or zero in a
 * field, means the default. Start from one of the initialisers below: they set `size`, which lets
 * later releases add fields. An option that does not apply is refused, never ignored.
 * @{ */

#define MUSTER_ANY_RANK (-1) /**< As the peer of a receive: whichever rank sends first. */
#define MUSTER_ANY_TAG (-1)  /**< As the tag of a receive: any tag. */
#define MUSTER_NO_COLOR (-1) /**< As the color of a split: this rank wants no child. */
#define MUSTER_FOREVER (-1)  /**< As a `wait_ms`: until the operation's own deadline. */
/** As a call's `timeout_ms`: only a fault ends the operation early. It gets the group's timeout
 * once muster_group_flush() or muster_group_close() waits for it, so that those calls end. */
#define MUSTER_NO_DEADLINE INT64_MAX

/** Group flag: refuse inputs that hold a NaN, with MUSTER_ERR_INVALID. */
#define MUSTER_CHECK_NAN 1u
/** Group flag: give muster's CUDA side streams a high priority. */
#define MUSTER_HIGH_PRIORITY 2u
/** Group flag: the other ranks are the default group of a stock PyTorch job, which called
 * `init_process_group("nccl")` without `device_id`. Calls are then not compared, errors name no
 * culprit, and a peer's abort may go unseen. */
#define MUSTER_TORCH_LAZY 4u
/** Group flag: like MUSTER_TORCH_LAZY, for a PyTorch job that passed `device_id`. */
#define MUSTER_TORCH_EAGER 8u
/** Group flag, for a program that reads results from its streams without asking muster: no stream
 * gets past bad data before the failure hook has run. Across machines, streams then also wait until
 * the ranks' calls have been compared. When such a group fails, it also breaks the process's other
 * groups with this flag whose pending work may read its garbage. */
#define MUSTER_GUARD_STREAMS 16u

/** How to open a group. */
typedef struct muster_options {
    size_t size;            /**< `sizeof(muster_options)` */
    const char *rendezvous; /**< `tcp://host:port` or `file:///path`. Default: the launcher's. */
    muster_store *store;    /**< Used instead of `rendezvous`. May be closed once open returns. */
    const char *name;       /**< Tells apart groups that share a store. At most 127 bytes. */
    int rank;               /**< This process's rank. Only with `world_size`. */
    int world_size;         /**< Default: the launcher's rank and size, or else a group of one. */
    const char *device;     /**< "cpu" (default), "cuda" (chosen by local rank) or "cuda:N". */
    int64_t timeout_ms;     /**< The deadline of forming the group, and of each operation. */
    uint32_t flags;         /**< Any of the group flags. */
    int min_ctas;           /**< The fewest thread blocks for NCCL's kernels. */
    int max_ctas;           /**< The most thread blocks for NCCL's kernels. */
    const char *gpu_lanes;  /**< "pair" or "group" on all ranks. Default: `MUSTER_GPU_LANES`. */
} muster_options;

/** Call flag: the buffers are host memory, although the group is a GPU group. */
#define MUSTER_HOST_BUFFERS 1u
/** Call flag, with a work handle: run on the caller's stream if the operation can start there
 * within 50 ms, and on a side stream otherwise. Call muster_work_wait_stream() next. The two
 * together act like a call without a handle, but let the caller limit the wait in between. */
#define MUSTER_IN_STREAM 2u
/** Call flag, for muster_recv() into host memory: accept a message with fewer elements. The rest of
 * the buffer is left as it is. */
#define MUSTER_ACCEPT_FEWER 4u
/** Call flag, for a library that shares a group with its user: these transfers of host memory match
 * only each other, and no peek or MUSTER_ANY_TAG sees them. Their tags must be below `INT_MAX`. */
#define MUSTER_PRIVATE_TAG 8u
/** Call flag: `factor` points to device memory, which is read when the operation runs. */
#define MUSTER_FACTOR_ON_DEVICE 16u

/** Describes a message that was sent. */
typedef struct muster_envelope {
    size_t count;       /**< Its number of elements. */
    muster_dtype dtype; /**< Their type. */
    int source;         /**< The sender's rank. */
    int tag;            /**< The sender's tag. */
} muster_envelope;

/** How to run one operation. By default a call on host memory returns when it is done, and one on
 * device memory when it is on the default stream. */
typedef struct muster_call {
    size_t size;        /**< `sizeof(muster_call)` */
    muster_work **work; /**< If set, the call returns at once and stores a handle here. */
    void *stream;       /**< A `cudaStream_t`. The operation runs after its earlier work. */
    int64_t timeout_ms; /**< This operation's deadline, counted from the call. */
    int tag;            /**< For a send or a receive. Not negative, except for MUSTER_ANY_TAG. */
    int *source;        /**< Gets a receive's sender. Must stay valid until the receive is over. */
    uint32_t flags;     /**< Any of the call flags. */
    /** Like `source`, but gets the count and tag too. For host memory. */
    muster_envelope *envelope;
    /** One element of the call's type, by which this rank's input is multiplied on its way into a
     * lone MUSTER_SUM of floats. It is copied, unless it is on the device. Every rank passes its
     * own, or none does. Only where muster_group_device_transport() is "nccl". */
    const void *factor;
} muster_call;

/** Initialises a muster_options variable, in C and C++. */
#define MUSTER_OPTIONS_INIT \
    { sizeof(muster_options), NULL, NULL, NULL, 0, 0, NULL, 0, 0, 0, 0, NULL }
/** Initialises a variable, in C and C++: `muster_call call = MUSTER_CALL_INIT;` */
#define MUSTER_CALL_INIT \
    { sizeof(muster_call), NULL, NULL, 0, 0, NULL, 0, NULL, NULL }

#ifndef __cplusplus
/** Writes an argument in place, in C: `muster_group_open(MUSTER_OPTIONS(.name = "dp"), &group)` */
#define MUSTER_OPTIONS(...) (&(muster_options){.size = sizeof(muster_options), __VA_ARGS__})
/** Writes an argument in place, in C: `muster_barrier(group, MUSTER_CALL(.timeout_ms = 500))` */
#define MUSTER_CALL(...) (&(muster_call){.size = sizeof(muster_call), __VA_ARGS__})
#endif

/** @} */
/** @defgroup groups Groups
 * Close every group that a call gives you, even a broken one. A child takes its parent's options,
 * and may outlive it.
 * @{ */

/** Starts to form a group, and returns at once. Operations may be posted meanwhile, and run in
 * order. `options` may be NULL. */
muster_status muster_group_open(const muster_options *options, muster_group **group);
/** Waits for the group to form. Returns MUSTER_OK once it has, MUSTER_PENDING if `wait_ms` runs out
 * first, or the error that broke the group. With a `wait_ms` of 0 it is a health check. */
muster_status muster_group_ready(muster_group *group, int64_t wait_ms);
/** Returns this process's rank, also while the group forms; -1 for a NULL group. */
int muster_group_rank(const muster_group *group);
/** Returns the number of ranks, also while the group forms; -1 for a NULL group. */
int muster_group_size(const muster_group *group);
/** Returns the CUDA device's ordinal, also while the group forms; -1 for a NULL or CPU group, or if
 * there is no such device. */
int muster_group_device(const muster_group *group);
/** Returns the number that `rank` had in the group that this one was made from; -1 if it was not in
 * that group. */
int muster_group_parent_rank(const muster_group *group, int rank);
/** Sets how errors, logs, dumps and muster_inspect() name the group and its ranks. `description`,
 * of at most 127 bytes, replaces the name. `job_ranks` holds each rank's number in the whole job.
 * NULL leaves either as it is. Every rank should pass the same.
 *
 * A split or a subgroup inherits the job's numbers. When the whole job shrinks, or any group takes
 * in joiners, the new group counts as the whole job. */
muster_status muster_group_describe(muster_group *group, const char *description,
                                    const int *job_ranks);
/** Returns how host buffers reach `peer` once the group has formed: "self", "shm", "ucx", or "tcp"
 * without UCX. */
const char *muster_group_transport(muster_group *group, int peer);
/** Returns what moves device memory once the group has formed: "nccl", "ipc", or "none" in a CPU
 * group or a group of one. */
const char *muster_group_device_transport(muster_group *group);
/** Waits for all that this rank has posted. MUSTER_OK means that its data is good. After replaying
 * a CUDA graph, synchronise its stream and then call this. */
muster_status muster_group_flush(muster_group *group);
/** Like muster_group_flush(), but returns MUSTER_PENDING if `wait_ms` runs out first. */
muster_status muster_group_flush_for(muster_group *group, int64_t wait_ms);
/** Flushes every open group of the process. If one is broken, returns its error without waiting for
 * the rest. With a `wait_ms` of 0 it is a health check of them all. */
muster_status muster_flush_all(int64_t wait_ms);
/** Divides the group: ranks with the same `color` form a child, ordered by `key` and then by rank.
 * MUSTER_NO_COLOR gives NULL. It is a collective, and returns once all ranks have called. The child
 * forms in the background. */
muster_status muster_group_split(muster_group *group, int color, int key, muster_group **child);
/** Makes a child of the listed ranks, in the list's order. Only they call, all with the same list.
 * Returns at once. Until they all have called, it counts as pending work of `group`. */
muster_status muster_group_subgroup(muster_group *group, const int *ranks, int length,
                                    muster_group **child);
/** Breaks the group on every rank. Pending and later calls fail with MUSTER_ERR_ABORTED, and quote
 * `reason`, which may be NULL. */
muster_status muster_group_abort(muster_group *group, const char *reason);
/** Breaks the group and all its descendants on every rank, so that each rank leaves whatever it
 * waits in and can recover. Their error is the first failure that this process has had among them,
 * or else `reason`.
 *
 * Splits and subgroups descend from their parent. A shrunk or grown group takes its parent's place
 * in the tree instead. */
muster_status muster_group_abort_tree(muster_group *group, const char *reason);
/** Makes `child`, which was opened on its own, a descendant of `group` in this process. Call it
 * before `child` has children. */
muster_status muster_group_adopt(muster_group *group, muster_group *child);
/** Flushes the group, and frees it even if that fails. To give up pending work instead, abort
 * first. Peers need not close at the same time. Children and work handles stay valid. NULL is
 * allowed. */
muster_status muster_group_close(muster_group *group);

/** @} */
/** @defgroup recovery Failure and recovery
 * A broken group can still be shrunk, dumped and inspected. Shrinking and growing make a new group,
 * and the old one must still be closed.
 * @{ */

/** Why a group broke. It is valid until the hook returns. */
typedef struct muster_failure {
    muster_status status; /**< The group's error. */
    const char *message;  /**< Its sentence. */
    int left_unfinished;  /**< Not 0 if operations of this rank failed. */
    int spoils_streams;   /**< Not 0 if one that writes device memory is on a stream or graph. */
} muster_failure;

/** Calls `hook` once when the group breaks, on a thread of its own. If the group is broken already,
 * the hook runs inside this call. It may call muster, and has finished when close returns.
 *
 * A stream that waits in a failed operation goes on only after the hook has returned on every rank
 * that can be reached, so the hook must not wait for the GPU. A group has one hook, which children
 * do not inherit. NULL removes it. */
muster_status muster_group_on_failure(muster_group *group,
                                      void (*hook)(const muster_failure *failure, void *arg),
                                      void *arg);

/** Returns how many ranks are known to be dead, frozen, cut off or closed; -1 for a NULL group.
 * Writes the first `capacity` of them to `ranks` in rising order, unless it is NULL. */
int muster_group_lost(muster_group *group, int *ranks, int capacity);
/** Makes a group of the ranks that are left, in their old order. Fails if fewer than `min_size`
 * remain. Every survivor calls it, one thread at a time; a rank that has not called as the deadline
 * nears is left out.
 *
 * All who get MUSTER_OK have the same members. In a network partition that holds only if `min_size`
 * is a majority. */
muster_status muster_group_shrink(muster_group *group, int min_size, muster_group **survivors);
/** Makes a group of `new_size`: these ranks, followed by processes that call muster_group_join().
 * It is a collective, and waits for enough of them. */
muster_status muster_group_grow(muster_group *group, int new_size, muster_group **grown);
/** Like muster_group_grow(), but takes in only processes that wait already, up to a size of `most`.
 * If there are none, or the store is gone, `*grown` is NULL on every rank. */
muster_status muster_group_admit(muster_group *group, int most, muster_group **grown);
/** Returns how many processes wait to join, as far as this rank has heard; -1 for a NULL group. It
 * never blocks: from the first call on rank 0, a thread there asks the store every 20 ms and tells
 * the others. Ranks hear at different moments, so they must agree before muster_group_admit(). */
int muster_group_joiners(muster_group *group);
/** Waits until a running group takes this process in. Pass the rendezvous and name that the job's
 * first group was opened with, and leave `rank` and `world_size` 0. A spare of `muster run` waits
 * with no deadline until it is first admitted. */
muster_status muster_group_join(const muster_options *options, muster_group **group);

/** @} */
/** @defgroup transfers Sends and receives
 * Transfers match in order for each peer and tag, and both ends must name the same count and dtype.
 * A message goes to the first posted receive that can take it. A send may wait for its receive, so
 * two ranks that send to each other need a batch or work handles.
 * @{ */

/** Sends `count` elements to `peer`. It is done once the buffer may be used again. */
muster_status muster_send(muster_group *group, const void *data, size_t count, muster_dtype dtype,
                          int peer, const muster_call *call);
/** Receives `count` elements from `peer`. For host buffers `peer` may be MUSTER_ANY_RANK, and the
 * tag MUSTER_ANY_TAG. */
muster_status muster_recv(muster_group *group, void *data, size_t count, muster_dtype dtype,
                          int peer, const muster_call *call);

/** Describes the message that a receive into host memory with this `peer` and `tag` would get,
 * without receiving it. Returns MUSTER_PENDING if none has come when `wait_ms` runs out. `found`
 * may be NULL. */
muster_status muster_peek(muster_group *group, int peer, int tag, int64_t wait_ms,
                          muster_envelope *found);

/** Which way a transfer of a batch goes. */
typedef enum muster_direction { MUSTER_SEND, MUSTER_RECV } muster_direction;

/** One transfer of a batch: the arguments of muster_send() or muster_recv(). A send only reads its
 * data. */
typedef struct muster_transfer {
    muster_direction direction;
    void *data;
    size_t count;
    muster_dtype dtype;
    int peer;
    int tag;
} muster_transfer;

/** Posts transfers that progress together, as one operation. If one is refused, none is posted. */
muster_status muster_batch(muster_group *group, const muster_transfer *transfers, size_t length,
                           const muster_call *call);

/** @} */
/** @defgroup collectives Collectives
 * Every rank makes the same calls in the same order, so threads that share a group must take turns.
 * `count` is the number of elements in one rank's block. A buffer that only the root uses may be
 * NULL on the other ranks.
 *
 * To work in place, pass the same buffer as `in` and `out`. If one holds a single block and the
 * other a block for each rank, the single one is this rank's block of the other. Any other overlap
 * is refused.
 *
 * The `_v` forms take an array with a count for each rank. Their blocks lie back to back in rank
 * order, and every rank passes the same `counts`.
 * @{ */

/** Waits until every rank has called it. */
muster_status muster_barrier(muster_group *group, const muster_call *call);
/** Copies the root's `data` to every other rank's. */
muster_status muster_broadcast(muster_group *group, void *data, size_t count, muster_dtype dtype,
                               int root, const muster_call *call);
/** Combines all ranks' `in` with `op`, element by element, into every rank's `out`. */
muster_status muster_all_reduce(muster_group *group, const void *in, void *out, size_t count,
                                muster_dtype dtype, muster_op op, const muster_call *call);
/** Like muster_all_reduce(), but only the root gets the result. */
muster_status muster_reduce(muster_group *group, const void *in, void *out, size_t count,
                            muster_dtype dtype, muster_op op, int root, const muster_call *call);
/** Reduces `in`, which holds a block for each rank. Rank r gets block r of the result. */
muster_status muster_reduce_scatter(muster_group *group, const void *in, void *out, size_t count,
                                    muster_dtype dtype, muster_op op, const muster_call *call);
/** Gives rank r the reduction over ranks 0 to r. For host memory, and any op but MUSTER_AVG. */
muster_status muster_scan(muster_group *group, const void *in, void *out, size_t count,
                          muster_dtype dtype, muster_op op, const muster_call *call);
/** Like muster_scan(), over ranks 0 to r - 1. Rank 0's `out` is left as it is. */
muster_status muster_exclusive_scan(muster_group *group, const void *in, void *out, size_t count,
                                    muster_dtype dtype, muster_op op, const muster_call *call);
/** Copies rank r's `in` to block r of every rank's `out`. */
muster_status muster_all_gather(muster_group *group, const void *in, void *out, size_t count,
                                muster_dtype dtype, const muster_call *call);
/** Copies rank r's `in` to block r of the root's `out`. */
muster_status muster_gather(muster_group *group, const void *in, void *out, size_t count,
                            muster_dtype dtype, int root, const muster_call *call);
/** Copies block r of the root's `in` to rank r's `out`. */
muster_status muster_scatter(muster_group *group, const void *in, void *out, size_t count,
                             muster_dtype dtype, int root, const muster_call *call);
/** Copies block r of rank s's `in` to block s of rank r's `out`, for all r and s. */
muster_status muster_all_to_all(muster_group *group, const void *in, void *out, size_t count,
                                muster_dtype dtype, const muster_call *call);

/** Like muster_reduce_scatter(), where block r has `counts[r]` elements. */
muster_status muster_reduce_scatter_v(muster_group *group, const void *in, void *out,
                                      const size_t *counts, muster_dtype dtype, muster_op op,
                                      const muster_call *call);
/** Like muster_all_gather(), where block r has `counts[r]` elements. */
muster_status muster_all_gather_v(muster_group *group, const void *in, void *out,
                                  const size_t *counts, muster_dtype dtype,
                                  const muster_call *call);
/** Like muster_gather(), where block r has `counts[r]` elements. */
muster_status muster_gather_v(muster_group *group, const void *in, void *out, const size_t *counts,
                              muster_dtype dtype, int root, const muster_call *call);
/** Like muster_scatter(), where block r has `counts[r]` elements. */
muster_status muster_scatter_v(muster_group *group, const void *in, void *out, const size_t *counts,
                               muster_dtype dtype, int root, const muster_call *call);
/** Like muster_all_to_all(), where `in_counts[r]` elements go to rank r and `out_counts[r]` come
 * from it. Each rank passes its own counts. In place, the two arrays must be equal. */
muster_status muster_all_to_all_v(muster_group *group, const void *in, const size_t *in_counts,
                                  void *out, const size_t *out_counts, muster_dtype dtype,
                                  const muster_call *call);
/** Like muster_all_to_all_v(), for blocks of device memory that may lie anywhere: `in[r]` goes to
 * rank r, and `out[r]` comes from it. No output may overlap another block. Some ranks may call this
 * while others call muster_all_to_all_v(). */
muster_status muster_all_to_all_list(muster_group *group, const void *const *in,
                                     const size_t *in_counts, void *const *out,
                                     const size_t *out_counts, muster_dtype dtype,
                                     const muster_call *call);

/** The collectives that muster_coalesce() takes. */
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

/** One collective of a list: the arguments of the function that `kind` names. A broadcast's data is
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

/** Posts independent collectives as one operation. On a GPU they share one NCCL launch, where
 * NCCL's version allows. If one is refused, none is posted. */
muster_status muster_coalesce(muster_group *group, const muster_collective *collectives,
                              size_t length, const muster_call *call);

/** @} */
/** @defgroup buffers Buffers that save a copy
 * Operations take any memory. These calls are only for speed.
 * @{ */

/** Registers device memory with the group's NCCL communicator, so that collectives may skip a copy.
 * In a collective, either all ranks pass registered memory or none does. In an all-reduce,
 * all-gather or reduce-scatter, the offsets into it must be equal too. Anything else is
 * MUSTER_ERR_MISMATCH. */
muster_status muster_buffer_register(muster_group *group, void *data, size_t bytes);
/** Undoes muster_buffer_register(). Call it, or close the group, before freeing the memory. */
muster_status muster_buffer_deregister(muster_group *group, void *data);

/** Allocates zeroed, page-aligned host memory that the other ranks of the machine can read in
 * place, where they would otherwise get a copy. The call is local. Any group may use the memory,
 * and ranks may mix it with other memory.
 *
 * A forked child gets a private view: its writes and its muster_free() do not reach the parent.
 * Pages that the child has not written go on showing the parent's changes. */
muster_status muster_alloc(size_t bytes, void **data);
/** Frees memory from muster_alloc(), and breaks any group in which a pending operation uses it.
 * NULL is allowed. */
void muster_free(void *data);

/** @} */
/** @defgroup suspending Giving GPU memory back
 * An idle GPU group can give its GPU memory to other work, and take it again later.
 * @{ */

/** Waits for the group's earlier device operations, and then gives back its communicators, staging
 * memory and streams. It is a collective, and is done when every rank has done so. Freeing waits
 * for all work on the device.
 *
 * Until the group has resumed, calls on device memory and muster_buffer_register() give
 * MUSTER_ERR_INVALID. Host buffers still work, deaths are noticed, and the group may be split,
 * shrunk, grown or closed. Its children are not suspended. Registered buffers stay registered.
 *
 * CUDA graphs stay valid, but must not be replayed meanwhile. The memory that they use is kept,
 * unless NCCL can suspend it (from 2.29.7).
 *
 * `call` may be NULL, and may set only `work` and `timeout_ms`. Suspend and resume are refused
 * while one of them is pending, and in a group with stock PyTorch ranks. In a CPU group, or one
 * that is suspended already, the call only waits for the other ranks. */
muster_status muster_group_suspend(muster_group *group, const muster_call *call);
/** Undoes muster_group_suspend(), and is a collective with the same rules for `call`. Once it is
 * done, the group takes device memory again. In a group that is not suspended, the call only waits
 * for the other ranks. */
muster_status muster_group_resume(muster_group *group, const muster_call *call);
/** Returns nonzero from a GPU group's call of suspend until its resume is done. */
int muster_group_is_suspended(muster_group *group);
/** Suspends all open GPU groups of the process concurrently, except those with stock PyTorch ranks.
 * The other ranks of each group must suspend it too. A group that fails does not stop the rest, and
 * the first error is returned. */
muster_status muster_suspend_all(void);
/** Like muster_suspend_all(), but resumes the groups. */
muster_status muster_resume_all(void);
/** Waits until memory that this rank has sent from and then freed is back on the GPU. Returns
 * MUSTER_PENDING if `wait_ms` runs out first.
 *
 * On a shared GPU, such memory stays taken until the peers unmap it, which they do by themselves a
 * little later. This has them do it now. They need make no call, but first finish their queued GPU
 * work. Other groups have nothing to wait for. */
muster_status muster_group_reclaim(muster_group *group, int64_t wait_ms);

/** @} */
/** @defgroup work Work handles
 * A call with `work` set in its muster_call gives a handle. Any threads may wait on it, any number
 * of times, until it is released. It keeps its group's memory allocated, even after the group is
 * closed.
 * @{ */

/** Waits until the operation is over. MUSTER_OK means that its data is good. Returns MUSTER_PENDING
 * if `wait_ms` runs out first; the operation then goes on. */
muster_status muster_work_wait(muster_work *work, int64_t wait_ms);
/** Waits until one of the works is over, sets `*index` to the first that is, and returns its
 * status. With MUSTER_PENDING, `*index` is `count`. NULL entries are skipped, but there must be one
 * work. If the works belong to several groups, the wait may end up to 1 ms late. */
muster_status muster_work_wait_any(muster_work *const *works, size_t count, int64_t wait_ms,
                                   size_t *index);
/** Makes the stream's later work run after the operation. For host buffers it waits for the
 * operation instead.
 *
 * It normally does not wait for the GPU, only until the operation has been put on a stream. That
 * needs the peer on a pair's first transfer. On a shared GPU it always needs the peer, except for a
 * send of up to 32 KiB, of which 64 are buffered for each peer. If an earlier call has yet to reach
 * its stream, this also waits until that one has, or until this operation has run. */
muster_status muster_work_wait_stream(muster_work *work, void *stream);
/** Waits until muster_work_wait_stream() would return at once. Returns MUSTER_PENDING if `wait_ms`
 * runs out first. */
muster_status muster_work_wait_queued(muster_work *work, int64_t wait_ms);
/** Moves the operation's deadline to `timeout_ms` from now. Does nothing once it is over. */
muster_status muster_work_set_timeout(muster_work *work, int64_t timeout_ms);
/** Returns nonzero if the operation was captured in a CUDA graph. */
int muster_work_is_captured(const muster_work *work);
/** Calls `done` once, with the operation's status and `arg`. If the operation is over already, that
 * happens inside this call. Otherwise a thread of muster's runs the group's callbacks, one at a
 * time. `done` may call muster, and muster_last_error() holds the error inside it. A work takes one
 * callback, which runs even if the handle has been released. */
muster_status muster_work_on_done(muster_work *work, void (*done)(muster_status, void *),
                                  void *arg);
/** Frees the handle. The operation is not cancelled, and keeps its buffers until it is over. NULL
 * is allowed. */
void muster_work_release(muster_work *work);

/** @} */
/** @defgroup observing Observing
 * The log, the flight recorder, and what `muster status` shows.
 * @{ */

/** The levels of the variable `MUSTER_LOG`. */
typedef enum muster_log_level {
    MUSTER_LOG_OFF,
    MUSTER_LOG_WARN,
    MUSTER_LOG_INFO,
    MUSTER_LOG_DEBUG
} muster_log_level;

/** Sends the process's log to `log` instead of stderr; NULL undoes that. `log` runs on any thread,
 * one call at a time, and must neither block nor call muster. `line` is valid until it returns. Any
 * call of the previous function has finished when this returns. */
void muster_set_log(void (*log)(muster_log_level level, const char *line, void *arg), void *arg);

/** Writes this rank's flight recorder under `directory`; if NULL, under `MUSTER_TRACE_DIR`. */
muster_status muster_group_dump(muster_group *group, const char *directory);

/** How one rank keeps the others waiting, in the collectives that need every rank. */
typedef struct muster_lateness {
    uint64_t compared;   /**< Collectives whose arrivals were compared: a sample, if many. */
    uint64_t times_last; /**< Those to which this rank came last. */
    int64_t cost_ns;     /**< The total time that the average other rank waited for it in those. */
    double share;        /**< If it is the straggler, the part of the others' time lost; else 0. */
} muster_lateness;

/** Returns the rank that has lately kept the others waiting, step after step; else -1. Every rank
 * soon gets the same answer, and the call never blocks. */
int muster_group_straggler(muster_group *group);
/** Fills in how `rank` has kept the others waiting. */
muster_status muster_group_lateness(muster_group *group, int rank, muster_lateness *lateness);

/** One rank of one live group. The strings are valid until the visitor returns. The counts run from
 * the opening of the group, and are 0 for a rank that does not answer. */
typedef struct muster_rank_report {
    const char *group; /**< The group's name. */
    uint64_t group_id; /**< The same on all of a group's ranks. */
    int rank;          /**< Its number in the group. */
    int world_size;    /**< The group's size. */
    const char *host;  /**< Its machine's name. */
    int pid;           /**< Its process there. */
    /** "forming", "idle", "waiting", "failed", "stuck", "silent", "lost" or "closed". */
    const char *state;
    const char *operation;    /**< The oldest pending one, else the last one, else empty. */
    int64_t elapsed_ms;       /**< Since it was posted or, if it is over, since it ended. */
    const char *waits_for;    /**< Such as "rank 2" or "ranks 1-3"; else empty. */
    const char *error;        /**< What broke the group; else empty. */
    const char *description;  /**< From muster_group_describe(); else empty. */
    int job_rank;             /**< Its number in the whole job, which the strings use too. */
    uint64_t collectives;     /**< Collectives posted. */
    uint64_t transfers;       /**< Sends and receives posted. */
    uint64_t bytes;           /**< The sum over operations of each one's larger buffer. */
    uint64_t failures;        /**< Operations that have failed. */
    muster_lateness lateness; /**< How it keeps the others waiting. */
} muster_rank_report;

/** Calls `visit`, on this thread, for every rank of each group that process `pid` is in, wherever
 * that rank runs. A `pid` of 0 stands for all of this user's processes on this machine. */
muster_status muster_inspect(int pid, void (*visit)(const muster_rank_report *, void *), void *arg);

/** Like muster_inspect(), but passes Prometheus's text format to `write`, in several pieces. */
muster_status muster_metrics(int pid, void (*write)(const char *text, size_t length, void *arg),
                             void *arg);

/** Tries to load the component "cuda", "nccl" or "ucx", and writes its version and features to
 * `text`, cut to `capacity`. A library that loads stays loaded.
 *
 * For the component "address" it writes an address of this machine that the job's other machines
 * can reach: that of `MUSTER_INTERFACE`, or loopback if no other machines are known. */
muster_status muster_probe(const char *component, char *text, size_t capacity);

/** @} */
/** @defgroup store The store
 * Keys and values through which ranks find each other, compatible with PyTorch's `TCPStore` and
 * `FileStore`. A store's errors break no group. A returned value belongs to the caller, who frees
 * it with muster_store_free(). It is followed by a NUL byte that `length` does not count.
 * @{ */

/** Hosts a store at `tcp://host:port`, listening on that address alone. Port 0 picks a free one. */
muster_status muster_store_serve(const char *address, muster_store **store);
/** Opens `file:///path`, or connects to `tcp://host:port` and waits for it to appear. `timeout_ms`
 * is the deadline of this call and of each later request. */
muster_status muster_store_connect(const char *address, int64_t timeout_ms, muster_store **store);
/** Returns the TCP port; -1 for a file. */
int muster_store_port(const muster_store *store);
/** Sets a key. Every client sees the value once this has returned. */
muster_status muster_store_set(muster_store *store, const char *key, const void *value,
                               size_t length);
/** Waits for the key, and returns its value; MUSTER_PENDING if `wait_ms` runs out first. */
muster_status muster_store_get(muster_store *store, const char *key, int64_t wait_ms, void **value,
                               size_t *length);
/** Waits for all the keys; MUSTER_PENDING if `wait_ms` runs out first. */
muster_status muster_store_wait(muster_store *store, const char *const *keys, size_t count,
                                int64_t wait_ms);
/** Adds to a decimal counter that starts at 0, and stores the sum in `total`, which may be NULL. */
muster_status muster_store_add(muster_store *store, const char *key, int64_t amount,
                               int64_t *total);
/** Stores `desired` if the key holds `expected`, or if it is absent and `expected` is empty.
 * Returns the value that the key holds afterwards. */
muster_status muster_store_compare_set(muster_store *store, const char *key, const void *expected,
                                       size_t expected_length, const void *desired,
                                       size_t desired_length, void **value, size_t *length);
/** Removes a key. An absent key is no error. */
muster_status muster_store_remove(muster_store *store, const char *key);
/** Frees a value that the store returned. NULL is allowed. */
void muster_store_free(void *value);
/** Frees the handle. A hosted store stops once no group uses it. NULL is allowed. */
void muster_store_close(muster_store *store);

/** @} */

#if defined(__GNUC__)
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif
#endif
