/* How a lane's data gets to its peers: by NCCL (nccl/), or by CUDA IPC where all ranks share a GPU
 * (ipc/). Only form.c chooses. Until it has, calls are queued as if for NCCL.
 *
 * "With the lock" means the ledger's; all else is called without it. A function that says
 * "optional" may be NULL. */
#ifndef MU_GPU_TRANSPORT_H
#define MU_GPU_TRANSPORT_H

#include "gpu/cuda.h"
#include "op/ledger.h"

typedef struct mu_gpu mu_gpu;
typedef struct mu_lane mu_lane;
typedef struct mu_task mu_task;

/* The status of an error that a peer may have caused, by dying or by another call. */
#define MU_SYMPTOM MUSTER_ERR_PEER_LOST

/* The two ends of a pair's lane, whichever ranks of the group they are. */
enum { MU_NO_PAIR = -1, MU_SENDER, MU_RECEIVER };

/* A task's two events: its input is ready, and its work is done. */
typedef enum mu_mark { MU_MARK_READY, MU_MARK_DONE, MU_MARK_COUNT } mu_mark;

/* The device memory of a lane's connection, of a rank's, or of a group's. */
typedef struct mu_holdings {
    uint64_t bytes;
    uint64_t pausable_bytes;
    uint32_t has_graphs;
    uint32_t cannot_pause;
} mu_holdings;

typedef struct mu_transport {
    const char *name;
    /* It launches before the peers have called, and its kernels wait for them. Launches then need
     * the rule of order.h, and a batch's transfers on one lane share one. */
    bool waits_on_gpu;
    bool applies_factors; /* muster_call's */

    /* ---- Connecting ---- */

    /* Optional. With the lock: gives a new lane its `connection`. */
    muster_status (*add_lane)(mu_lane *lane);
    /* Optional. On the thread of a lane that has peers, before its first task. May wait for them.
     */
    muster_status (*connect)(mu_lane *lane);
    /* Optional. On the forming thread, once the collective lane is connected. */
    muster_status (*finish_forming)(mu_gpu *gpu);
    /* Optional. With the lock: whether an idle lane must keep the thread that it has. */
    bool (*keeps_thread)(const mu_lane *lane);

    /* ---- Launching ---- */

    /* Optional. Refuses an operation that it cannot do. */
    muster_status (*check)(mu_gpu *gpu, const mu_signature *signature);
    /* Optional. Before the task is queued. */
    void (*prepare)(mu_task *task);
    /* Optional. Waits until the caller's thread could launch the task, or the deadline. */
    void (*await_peers)(mu_task *task, int64_t deadline);
    /* With the lock: whether the caller's thread may launch the task, and would wait for no peer.
     */
    bool (*launches_at_once)(const mu_task *task);
    /* Optional. With the lock: false while the lane's thread has to leave the task queued, such as
     * a transfer without its other half. Whatever changes that wakes the lane. */
    bool (*may_launch)(const mu_task *task);
    /* Optional. With the lock, which it drops meanwhile, on an idle lane's thread: waits for a
     * match or the deadline. False if there is none to wait for. */
    bool (*await_match)(mu_lane *lane, int64_t deadline);
    /* Optional. With the lock, as the lane's thread is about to launch the task: has transfers that
     * are queued right behind it share the launch. */
    void (*choose_followers)(mu_task *task);
    /* For mu_task_submit alone. MUSTER_OK means that the task's work, and its followers', is on
     * the stream. May wait for the peers' processes, until the group fails. */
    muster_status (*launch)(mu_task *task, mu_stream *stream);
    /* Optional. Before one of the task's events is recorded, and before a stream waits for it. */
    muster_status (*before_record)(mu_task *task, mu_mark mark, mu_stream *stream);
    muster_status (*before_wait)(const mu_task *task, mu_mark mark, mu_stream *stream);

    /* ---- Polling ---- */

    /* Optional. With the lock: false for a submitted task that cannot end yet, and that later
     * ones may overtake. */
    bool (*may_end)(const mu_task *task);
    /* Optional. Once the `done` event has passed: whether the peers have finished with the task. */
    bool (*is_over)(const mu_task *task);
    /* Optional. Reports an error of the work that is running. Never blocks. */
    muster_status (*poll)(mu_lane *lane);

    /* ---- Registered memory; optional. A NULL handle needs no deregistering. ---- */

    muster_status (*register_buffer)(mu_lane *lane, void *data, size_t bytes, void **handle);
    muster_status (*deregister_buffer)(mu_lane *lane, void *handle);

    /* ---- Children; optional. A split is a task without an operation. ---- */

    /* As mu_gpu_split. */
    muster_status (*queue_split)(mu_gpu *parent, mu_gpu *child, int color, int key);
    /* On the lane's thread. Each queued split gets one of these two. */
    muster_status (*run_split)(mu_task *task);
    void (*cancel_split)(mu_task *task);

    /* ---- Giving memory back. The first three are chores of a lane that has peers. ---- */

    /* Optional, for a transport that can pause. */
    void (*survey)(mu_lane *lane, mu_holdings *holdings);
    /* By the method that the group has chosen. May wait for the peers' lanes. */
    muster_status (*suspend)(mu_lane *lane);
    /* Optional. */
    muster_status (*resume)(mu_lane *lane);
    /* Optional. As mu_gpu_reclaim, which fails the group with any error. */
    muster_status (*reclaim)(mu_gpu *gpu, int64_t deadline);
    /* Optional. Hears the peers' messages on MU_TOPIC_GPU, in place of the layout. */
    void (*on_message)(void *gpu, int peer, const void *data, size_t length);

    /* ---- Ending, in this order; all optional ---- */

    /* With the lock, as the group fails: sees to it that a thread inside the lane will return. */
    void (*interrupt)(mu_lane *lane);
    /* Once a failed group's streams may go on. */
    void (*release)(mu_gpu *gpu);
    /* On a healthy lane's thread: lets its work end, and frees what it can. */
    void (*close)(mu_lane *lane, int64_t deadline);
    /* On the thread of every lane that it has added, even if the group then chose another: stops
     * what still runs, and frees the rest. May block for good. */
    void (*abort)(mu_lane *lane);
    /* On the lane's thread, once no graph is left. */
    void (*free_lane)(mu_lane *lane);
} mu_transport;

#endif
