/* The state of the GPU backend, and what all its files need.
 *
 * A lane is a connection to peers with a side stream, a queue and a job. A group has one for its
 * collectives, one for transfers to oneself, and as its layout says one for each direction of each
 * pair in use. A task is one operation, or one list of them, on a lane.
 *
 * Lists and flags are under the ledger's lock, which is never held across a CUDA or NCCL call. */
#ifndef MU_GPU_BACKEND_H
#define MU_GPU_BACKEND_H

#include "base/clock.h"
#include "gpu/gpu.h"
#include "gpu/layout.h"
#include "gpu/order.h"

/* How often the transport is asked about running work, and graph replays are looked at. */
#define MU_WATCH_NS (10 * MU_MS)

/* What the ranks tell each other while they form or suspend. */
enum {
    MU_SHARE_PROFILES,
    MU_SHARE_ROOT_IDS,
    MU_SHARE_IDS,
    MU_SHARE_SETTINGS,
    MU_SHARE_LANES,
    MU_SHARE_GPUS,
    MU_SHARE_HOLDINGS
};
#define MU_GPU_KEY(step) (MU_KEY_GPU | (uint64_t)(step) << 56)

typedef struct mu_graph mu_graph;
typedef struct mu_word_page mu_word_page;

/* A step of a suspend or resume, on the lane's thread and without the lock. */
typedef muster_status mu_chore(mu_lane *lane);

/* What a suspend does with the lanes' connections. All ranks choose the same. */
typedef enum mu_suspend_method {
    MU_FREE,
    MU_PAUSE,          /* they stay, without most of their memory */
    MU_KEEP_FOR_GRAPHS /* whatever a graph may use stays as it is */
} mu_suspend_method;

struct mu_task {
    mu_list link;   /* in the lane's queue, then in flight or in a graph, then spare */
    int references; /* a list's, the poster's, and one for each thread that is using `done` */
    mu_lane *lane;
    mu_op *op;       /* NULL for a split */
    mu_event *ready; /* the point in the caller's stream */
    mu_event *done;
    _Atomic uint32_t *replay_word; /* pinned; kept, like the events, from one use to the next */
    _Atomic uint32_t *marks;       /* likewise; see ipc/marks.c */
    _Atomic uint32_t *hold_word;   /* likewise; see hold.c */
    mu_list in_unchecked;
    struct {
        mu_graph *graph; /* NULL unless it is captured */
        /* A batch records each event once. This task, with a reference, has the one that counts:
         * `ready` until the launch, and `done` after it. NULL: its own. */
        mu_task *lender;
        mu_order_place order;
        int place_in_launch; /* above 0: it follows another transfer of its batch */
        bool handed_over;    /* `ready` is recorded, and the lane's thread is to submit it */
        bool direct;         /* on the caller's stream */
        uint8_t claim;       /* belongs to check.c */
        bool held;           /* streams wait for `hold_word` to reach `hold_value` */
        uint32_t hold_value;
        int64_t since_ns; /* when it, or its replay, was first seen to be unfinished */
        struct {
            uint64_t route;
            mu_gpu *child; /* these three are a split's */
            int color;
            int key;
        } nccl;
        struct {
            bool matched;
            bool awaited_peers;
            /* The peers have read its data once this counter of theirs has this value. */
            int taken_counter;
            uint64_t taken_value;
            uint32_t marked[MU_MARK_COUNT];
        } ipc;
    } use;
};

/* What one CUDA graph has captured from one lane. */
struct mu_graph {
    mu_list link;
    uint64_t capture_id;
    mu_stream *stream; /* stands in for the side stream, which must stay out of the capture */
    mu_list tasks;
    _Atomic bool destroyed;
};

struct mu_lane {
    mu_list link;
    mu_gpu *gpu;
    mu_lane_kind kind;
    int peer;
    enum { MU_LANE_NEW, MU_LANE_READY, MU_LANE_BROKEN } _Atomic state;
    bool busy;           /* a thread is inside the transport */
    bool has_stray_work; /* a launch failed, and may still run without an event behind it */
    mu_list queue;
    mu_list in_flight;
    int in_flight_count;
    mu_list graphs;
    int admitting; /* threads that may be about to add a graph */
    mu_list spare;
    int unmatched_sends; /* to oneself; below 0 for receives */
    int64_t polled_ns;
    mu_chore *chore; /* runs once the lane is connected and its queue is empty */

    const mu_transport *added_by;          /* the group's transport when the lane was made */
    struct mu_lane_connection *connection; /* that one's, if it has any; freed with the lane */
    float *scratch;                        /* these two are device memory that is freed last */
    void *leftover;
    mu_stream *stream;
    mu_word_page *word_pages;

    mu_event_count wakeups;
    mu_job job;
    bool is_served;   /* the job will look at the lane again before it returns */
    bool defers_exit; /* from when the group stops; without it, nothing is freed */
    /* Freeing: after a close. Quiet: after an abort, once nothing touches the program's memory. */
    enum { MU_LANE_RUNNING, MU_LANE_FREEING, MU_LANE_QUIET, MU_LANE_ENDED } _Atomic end;
};

struct mu_gpu {
    mu_ledger *ledger;
    mu_health *health;
    mu_gpu_config config;
    const struct mu_segment *segment;  /* the host backend's */
    _Atomic(const mu_layout *) layout; /* changes only with the transport */
    void *layout_state;

    _Atomic(const mu_transport *) transport;
    /* What `transport` starts as, while forming may yet replace it; else NULL. */
    _Atomic(const mu_transport *) provisional;
    bool agreed;                  /* from here on, lanes connect */
    struct mu_nccl_group *nccl;   /* belongs to nccl/ */
    _Atomic(struct mu_ipc *) ipc; /* belongs to ipc/ */

    _Atomic bool stopping; /* the group has failed or is closing */
    _Atomic bool polling;
    _Atomic uint32_t released;
    uint64_t first_spoilt;  /* fixed once the group has failed */
    mu_order_place forming; /* or resuming */
    _Atomic bool has_captured;
    mu_list lanes; /* only grows */
    _Atomic(mu_lane *) collective_lane;
    _Atomic(mu_lane *) self_lane;
    _Atomic(mu_lane *) *pair_lanes; /* two for each peer */
    mu_list registrations;
    _Atomic int registered; /* how many of them the transport knows */
    _Atomic int splits_pending;

    mu_lock loading; /* held for long, and so never with the ledger's */
    bool has_device;
    _Atomic bool has_context;
    mu_cuda cuda;

    struct mu_check *check; /* belongs to check.c */
    struct {
        bool are_needed;   /* streams are guarded, and the group spans machines */
        mu_list unchecked; /* tasks, each with a reference */
        bool has_thread;
    } holds;

    struct {
        enum { MU_ACTIVE, MU_SUSPENDING, MU_SUSPENDED, MU_RESUMING } _Atomic phase;
        mu_op *op; /* the suspend or resume that the job works on, with a reference */
        mu_job job;
        _Atomic int chores_left;
        mu_holdings holdings; /* this rank's */
        mu_suspend_method method;
    } suspension;
};

/* The operations of a call: a parent's children, or the operation itself. */
static inline mu_op *mu_first_entry(mu_op *op) {
    return op->first_child ? op->first_child : op;
}

static inline mu_op *mu_next_entry(const mu_op *op, const mu_op *entry) {
    return entry == op ? NULL : entry->next_sibling;
}

#define MU_EACH_ENTRY(entry, op) \
    for (mu_op * (entry) = mu_first_entry(op); (entry); (entry) = mu_next_entry((op), entry))

/* The same, and then the transfers that follow it in its launch. */
static inline mu_op *mu_next_in_launch(const mu_op *op, const mu_op *entry) {
    return op->first_child ? entry->next_sibling : entry->device.follower;
}

static inline bool mu_is_made_of_transfers(mu_kind kind) {
    return kind == MU_GATHER || kind == MU_SCATTER || kind == MU_ALL_TO_ALL;
}

/* What a collective that is made of transfers sends to `peer`, within its input. */
static inline mu_block mu_block_sent_to(const mu_op *op, int peer) {
    int rank = op->ledger->rank;
    int root = op->signature.root;
    if (op->signature.kind == MU_GATHER)
        return (mu_block){0, peer == root ? mu_op_in_block(op, rank).count : 0};
    return op->signature.kind != MU_SCATTER || rank == root ? mu_device_in_block(op, peer)
                                                            : (mu_block){0};
}

/* And what it receives from `peer`, within its output. */
static inline mu_block mu_block_received_from(const mu_op *op, int peer) {
    int rank = op->ledger->rank;
    int root = op->signature.root;
    if (op->signature.kind == MU_SCATTER)
        return (mu_block){0, peer == root ? mu_op_out_block(op, rank).count : 0};
    return op->signature.kind != MU_GATHER || rank == root ? mu_device_out_block(op, peer)
                                                           : (mu_block){0};
}

static inline mu_task *mu_task_at(const mu_list *link) {
    return MU_CONTAINER(link, mu_task, link);
}

static inline mu_task *mu_task_follower(const mu_task *task) {
    const mu_op *follower = task->op->device.follower;
    return follower ? follower->device.task : NULL;
}

static inline const mu_task *mu_task_with_event(const mu_task *task) {
    return task->use.lender ? task->use.lender : task;
}

static inline const mu_transport *mu_lane_transport(const mu_lane *lane) {
    return lane->gpu->transport;
}

static inline bool mu_task_is_transfer(const mu_task *task) {
    return mu_kind_is_transfer(task->op->signature.kind);
}

/* A lane without peers only copies, and needs no transport for that. */
static inline bool mu_lane_has_peers(const mu_lane *lane) {
    return lane->kind != MU_LANE_SELF && lane->gpu->ledger->size > 1;
}

/* ---- Without the lock ---- */

muster_status mu_gpu_load_context(mu_gpu *gpu);

/* Loads the driver once, on whichever thread needs it first. */
static inline muster_status mu_gpu_need_context(mu_gpu *gpu) {
    return gpu->has_context ? MUSTER_OK : mu_gpu_load_context(gpu);
}

/* mu_cuda_enter for a thread of muster's own, which must work while another captures a graph. */
muster_status mu_gpu_enter_relaxed(mu_gpu *gpu, bool *pushed);

/* The error of a call that meets a group that is stopping. */
muster_status mu_gpu_refuse_stopped(const mu_gpu *gpu);
/* An error unless the group is active. */
muster_status mu_gpu_refuse_suspended(const mu_gpu *gpu);
/* Waits until no suspend or resume is pending, or the group stops. */
void mu_gpu_await_transition(mu_gpu *gpu);
/* Fails the group with this thread's last error, unless it has failed, and gives `op`'s error. */
muster_status mu_gpu_fail_op(mu_gpu *gpu, const mu_op *op, muster_status status);

/* The transport for good. Unless the settings tell, that waits until the ranks have agreed. */
const mu_transport *mu_gpu_await_transport(mu_gpu *gpu);
/* Without calling CUDA: drives the host backend until `reached` holds, which is asked without the
 * lock too. An error if the group stops first, MUSTER_PENDING at the deadline. */
muster_status mu_gpu_await_host(mu_gpu *gpu, bool (*reached)(const void *arg), const void *arg,
                                int64_t deadline);
/* Once the group is stopping: waits for mu_gpu_release. */
void mu_gpu_await_release(mu_gpu *gpu);

#endif
