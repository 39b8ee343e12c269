/* What the files of the GPU backend share.
 *
 * A lane is a communicator with a side stream, a queue and a job. A group has one for its
 * collectives, one for each direction of each pair in use, and one for transfers to oneself. A task
 * is one launch on a lane. Where all ranks share a GPU, ipc/ takes the communicators' place.
 *
 * Lists and flags are under the ledger's lock, which is never held across a CUDA or NCCL call. */
#ifndef MU_GPU_BACKEND_H
#define MU_GPU_BACKEND_H

#include "base/clock.h"
#include "gpu/calls.h"
#include "gpu/gpu.h"
#include "gpu/layout.h"
#include "gpu/order.h"

#define MU_ROUTE_COUNT 1024
/* On one lane. It is well below the length of CUDA's launch queue, which blocks a caller when it is
 * full; and after an abort each queued kernel takes a while to give up. Tests lower it. */
extern int mu_most_in_flight;
/* How often NCCL is asked about running work, and graph replays are looked at. */
#define MU_WATCH_NS (10 * MU_MS)

typedef struct mu_graph mu_graph;
typedef struct mu_task mu_task;
typedef struct mu_ipc mu_ipc;
typedef struct mu_word_page mu_word_page;

/* A task's two events. */
typedef enum mu_mark { MU_MARK_READY, MU_MARK_DONE, MU_MARK_COUNT } mu_mark;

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
        uint64_t route;
        mu_turn turn;
        int place_in_launch; /* above 0: it follows another transfer of its batch */
        bool handed_over;    /* `ready` is recorded, and the lane's thread is to submit it */
        bool direct;         /* on the caller's stream */
        bool held;           /* streams wait for `hold_word` to reach `hold_value` */
        uint32_t hold_value;
        int64_t since_ns; /* when it, or its replay, was first seen to be unfinished */
        mu_gpu *child;    /* these three are a split's */
        int color;
        int key;
        bool matched; /* these are for ipc/ */
        bool awaited_peers;
        uint64_t last_round;
        uint32_t marked[MU_MARK_COUNT];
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
    bool busy; /* a thread is inside `comm` */
    mu_list queue;
    mu_list flying;
    int flying_count;
    mu_list graphs;
    int admitting; /* threads that may be about to add a graph */
    mu_list spare;
    int unmatched_sends; /* to oneself; below 0 for receives */
    uint64_t *routes;    /* of collectives that are connected */
    int64_t checked_ns;
    uint64_t launched; /* these two count for precheck.c */
    uint64_t launched_pairwise;
    _Atomic uint64_t matches; /* of transfers, for ipc/ */

    mu_comm comm;
    int other_end; /* these two are as in mu_launch */
    mu_averaging averaging;
    mu_stream *stream;
    float *scratch; /* two, on the device */
    void *leftover; /* of the launch that broke the lane */
    bool has_id;    /* a pair's, which its sender makes */
    mu_nccl_id id;
    mu_word_page *word_pages;

    mu_bell bell;
    mu_job job;
    bool is_served; /* the job will look at the lane again before it returns */
    mu_thread rescuer;
    bool defers_exit; /* from when the group stops; without it, nothing is freed */
    enum { MU_LANE_RUNNING, MU_LANE_FREEING, MU_LANE_ENDED } _Atomic end;
};

struct mu_gpu {
    mu_ledger *ledger;
    mu_health *health;
    mu_gpu_config config;
    const mu_layout *layout;
    _Atomic bool stopping; /* the group has failed or is closing */
    _Atomic bool polling;
    _Atomic uint32_t released;
    uint64_t first_spoilt; /* fixed once the group has failed */
    mu_turn forming;
    _Atomic bool has_captured;
    mu_list lanes; /* only grows */
    _Atomic(mu_lane *) collective_lane;
    _Atomic(mu_lane *) self_lane;
    _Atomic(mu_lane *) *pair_lanes; /* two for each peer */
    mu_list registrations;
    _Atomic int registered; /* how many of them NCCL knows */
    _Atomic int splits_pending;

    mu_lock loading_cuda; /* these two are held for long, and so never with the ledger's */
    mu_lock loading_nccl;
    bool has_device;
    _Atomic bool has_context;
    _Atomic bool has_nccl;
    bool has_stacks; /* belongs to stack.c */
    mu_cuda cuda;
    mu_nccl nccl;
    const struct mu_segment *segment; /* the host backend's */
    _Atomic(mu_ipc *) ipc;            /* set before `agreed` if the ranks share a GPU */

    _Atomic uint64_t *claims; /* belongs to precheck.c */
    struct {
        mu_list unchecked; /* tasks, each with a reference */
        bool has_thread;
    } holds;

    bool children_share_aborts; /* if they are split from it, under NCCL's settings */
    /* What the collective lane's communicator is made from: the parent's split, or else ids. */
    bool agreed;
    enum { MU_NO_SPLIT, MU_SPLIT_PENDING, MU_SPLIT_OVER } _Atomic split;
    mu_nccl_comm *inherited;
    mu_nccl_id *ids;
    int id_count;
    mu_rendezvous *rendezvous; /* where the ids are, if the other ranks are PyTorch's */
};

/* A unit is the part of a call that is one task. */
static inline mu_op *mu_first_unit(const mu_gpu *gpu, mu_op *op) {
    return op->signature.kind == MU_BATCH && gpu->layout->splits_batches ? op->first_child : op;
}

#define MU_EACH_UNIT(unit, gpu, op) \
    for (mu_op * (unit) = mu_first_unit((gpu), (op)); (unit); (unit) = mu_next_entry((op), unit))

/* ---- gpu.c ---- */

/* With the lock: sets `stopping`, and has the lanes end. */
void mu_gpu_stop_lanes(mu_gpu *gpu);
/* Each does its work once, on whichever thread needs it first. */
muster_status mu_gpu_need_context(mu_gpu *gpu);
muster_status mu_gpu_need_nccl(mu_gpu *gpu);

/* The error of a call that meets a group that is stopping. */
muster_status mu_gpu_refuse_stopped(const mu_gpu *gpu);

/* Fails the group with this thread's last error, unless it has failed, and gives `op`'s error. */
muster_status mu_gpu_fail_op(mu_gpu *gpu, const mu_op *op, muster_status status);

/* ---- follow.c: without the lock ---- */

/* Returns once the caller may queue work behind the task (see order.h); MUSTER_PENDING at the
 * deadline. */
muster_status mu_task_await_place(const mu_task *task, int64_t deadline);
/* From then on, in the context: orders the stream's later work after the task. */
muster_status mu_task_follow(const mu_task *task, mu_stream *stream);

/* ---- release.c ---- */

/* With the lock, as the group fails. */
void mu_gpu_note_spoilt(mu_gpu *gpu);
/* Without the lock, once it is stopping. */
void mu_gpu_await_release(mu_gpu *gpu);

/* ---- precheck.c ---- */

/* On the forming thread, if the group uses NCCL. */
muster_status mu_precheck_form(mu_gpu *gpu);
void mu_precheck_free(mu_gpu *gpu);
/* With the lock, for the next task of its lane: whether it may be launched, with its followers. */
bool mu_precheck_passes(const mu_task *task);
/* With the lock, once it has been. */
void mu_precheck_count(mu_task *task);

/* ---- hold.c ---- */

/* Without the lock, in the context, before the task is launched: sets `held` if streams are to wait
 * for its check as well as for its kernel. */
muster_status mu_hold_begin(mu_task *task);
muster_status mu_hold_stream(const mu_task *task, mu_stream *stream);
/* Without the lock, once the group is stopping and its streams may go on. */
void mu_holds_open_all(mu_gpu *gpu);

/* ---- words.c ---- */

/* Without the lock, in the context: a word of pinned memory, at first 0, unless `*word` is one. */
muster_status mu_lane_take_word(mu_lane *lane, _Atomic uint32_t **word);
/* Without the lock, once no graph is left. */
void mu_lane_free_words(mu_lane *lane);

/* ---- form.c ---- */

/* Large groups get one bootstrap root for this many ranks. Tests lower it. */
extern int mu_ranks_per_root;

/* ---- split.c: on a lane's thread, without the lock ---- */

muster_status mu_lane_split(mu_lane *lane, mu_task *task);
/* Ends a split's wait, with the child's communicator or with NULL. */
void mu_split_deliver(mu_task *task, mu_nccl_comm *comm);
/* Gives the child's communicator once, and NULL otherwise. */
mu_nccl_comm *mu_split_take(mu_gpu *child);

/* ---- lane.c ---- */

/* Without the lock; makes it if need be. */
muster_status mu_lane_get(mu_gpu *gpu, mu_lane_kind kind, int peer, mu_lane **lane);
/* With the lock, after any change that the lane's thread must see. Gives an idle lane a thread. */
void mu_lane_wake(mu_lane *lane);
/* With the lock, which it drops meanwhile, and only on the lane's threads. */
void mu_lane_sleep(mu_lane *lane, int64_t deadline);
/* With the lock: whether a task may be queued behind those in flight. */
bool mu_lane_has_room(const mu_lane *lane);
/* With the lock: clears `busy`. */
void mu_lane_leave(mu_lane *lane);
/* Without the lock: this thread's last error ends the lane and, shortly, the group. */
void mu_lane_break(mu_lane *lane, muster_status status);
/* With the lock, which it drops meanwhile: asks NCCL for errors, if that is due and safe. */
void mu_lane_check(mu_lane *lane, int64_t now);
void mu_lane_free(mu_lane *lane);

static inline bool mu_lane_uses_nccl(const mu_lane *lane) {
    return lane->kind != MU_LANE_SELF && lane->gpu->ledger->size > 1 && !lane->gpu->ipc;
}

static inline mu_launch mu_lane_launch(mu_lane *lane, mu_stream *stream) {
    return (mu_launch){.cuda = &lane->gpu->cuda,
                       .comm = &lane->comm,
                       .stream = stream,
                       .other_end = lane->other_end,
                       .averaging = lane->averaging,
                       .barrier_word = lane->scratch};
}

/* ---- stack.c ---- */

/* On the lane's thread, without the lock, before its communicator's first operation. */
muster_status mu_lane_grow_stacks(mu_lane *lane);

/* ---- teardown.c ---- */

/* With the lock, once the group has failed: frees whoever is stuck inside the lane. */
void mu_lane_start_rescue(mu_lane *lane);
/* The last act of the lane's thread, without the lock. False if the process's exit cut it short. */
bool mu_lane_tear_down(mu_lane *lane);

/* ---- task.c ---- */

/* Without the lock. The task has the poster's reference. `op` is NULL for a split. */
muster_status mu_task_take(mu_lane *lane, mu_op *op, mu_task **task);
/* Without the lock, in the context: marks the point in the caller's stream. */
muster_status mu_task_mark_ready(mu_task *task);
/* Without the lock, in the context, by the thread that set `busy`; clears it. `partner` is the
 * send for a receive from oneself, else NULL. */
void mu_task_submit(mu_task *task, mu_task *partner);
/* The rest are called with the lock. */
void mu_task_hand_over(mu_task *task);
void mu_task_drop(mu_task *task);
void mu_task_finish(mu_task *task);
void mu_tasks_drop_all(mu_list *tasks);

static inline mu_task *mu_task_follower(const mu_task *task) {
    const mu_op *follower = task->op->device.follower;
    return follower ? follower->device.task : NULL;
}

/* Whether the ranks' calls are known to match. The host checks the entries of a list in order. */
static inline bool mu_task_is_checked(const mu_task *task) {
    const mu_op *last = NULL;
    MU_EACH_ENTRY(entry, task->op)
        last = entry;
    return last->host.finished;
}

/* ---- poll.c ---- */

bool mu_gpu_poll(void *self);
/* Without the lock, and without calling CUDA: drives the host backend until `reached` holds, which
 * is asked without the lock too. An error if the group stops first, MUSTER_PENDING at the deadline.
 */
muster_status mu_gpu_await_host(mu_gpu *gpu, bool (*reached)(const void *arg), const void *arg,
                                int64_t deadline);

/* ---- graph.c ---- */

/* Without the lock, in the context: makes the task part of the capture. */
muster_status mu_graph_admit(mu_task *task, const mu_capture *capture);
/* Around a captured task's kernel, so that the host can see a replay begin and end. */
muster_status mu_graph_mark_replay(const mu_task *task, mu_stream *stream, bool running);
/* With the lock, which it drops meanwhile, on the lane's thread: forgets destroyed graphs, and
 * fails the group if a replay has passed its deadline. */
void mu_graphs_watch(mu_lane *lane);

/* ---- memory.c ---- */

/* Without the lock: adds to a collective's signature which of its buffers are registered. */
void mu_registrations_sign(mu_gpu *gpu, mu_op *entry);
/* Without the lock, at the collective lane's end. Aborting needs no deregistration. */
void mu_registrations_clear(mu_gpu *gpu, bool deregister);

#endif
