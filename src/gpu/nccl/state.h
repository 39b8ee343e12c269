/* What the files of the NCCL transport share. */
#ifndef MU_GPU_NCCL_STATE_H
#define MU_GPU_NCCL_STATE_H

#include "gpu/nccl/comm.h"
#include "gpu/nccl/transport.h"

#define MU_ROUTE_COUNT 1024

/* For a pair's lane. With the first, NCCL chooses for itself. */
enum { MU_ALL_CHANNELS = 32, MU_FEW_CHANNELS = 4 };

/* What each end of a pair's lane tells the other. */
typedef struct mu_pair_offer {
    int32_t channels; /* the most that it wants; never 0 */
    uint16_t sends;
    uint16_t insists_on_blocking;
    mu_nccl_id id; /* the sender's */
} mu_pair_offer;

typedef struct mu_nccl_group {
    mu_lock loading; /* held for long, and so never with the ledger's */
    _Atomic bool is_loaded;
    mu_nccl library;
    bool has_stacks;            /* belongs to stack.c */
    bool children_share_aborts; /* if they are split from it, under NCCL's settings */

    /* What the collective lane's communicator is made from: the parent's split, or else ids. */
    enum { MU_NO_SPLIT, MU_SPLIT_PENDING, MU_SPLIT_OVER } _Atomic split;
    mu_nccl_comm *inherited;
    mu_nccl_id *ids;
    int id_count;
} mu_nccl_group;

typedef struct mu_lane_connection {
    mu_comm comm;
    int other_end; /* the peer's rank in a pair's communicator; else MU_NO_PAIR */
    mu_averaging averaging;
    mu_pair_offer peer_offer; /* these two are under the lock */
    int taken_sms;
    mu_thread rescuer;
    /* NCCL connects on first use, so these are the kinds of launch that have run. They belong to
     * whoever is inside the lane. A lane that is connected from the start has none. */
    bool has_routes;
    uint64_t routes[];
} mu_lane_connection;

static inline const mu_nccl *mu_nccl_of(const mu_gpu *gpu) {
    return &gpu->nccl->library;
}

/* ---- group.c ---- */

/* Loads NCCL once, on whichever thread needs it first. */
muster_status mu_gpu_need_nccl(mu_gpu *gpu);
/* On the forming thread, in the context: what has to precede any communicator. */
muster_status mu_nccl_group_prepare(mu_gpu *gpu);

/* ---- launch.c: as in mu_transport ---- */

muster_status mu_nccl_check_call(mu_gpu *gpu, const mu_signature *signature);
void mu_nccl_find_route(mu_task *task);
bool mu_nccl_launches_at_once(const mu_task *task);
muster_status mu_nccl_launch(mu_task *task, mu_stream *stream);

/* ---- channels.c ---- */

/* With the lock: a power of two, by how many lanes there are. */
int mu_channels_propose(const mu_lane *lane);
/* With the lock: counts them against the GPU's SMs, in place of any that the lane took before. */
void mu_channels_take(mu_lane *lane, int channels);
/* With the lock, once the lane's communicator is gone. */
void mu_channels_give_back(mu_lane *lane);

/* ---- stack.c ---- */

/* On the lane's thread, without the lock, before its communicator's first operation. */
muster_status mu_lane_grow_stacks(mu_lane *lane);

/* ---- split.c: the first four as in mu_transport ---- */

bool mu_split_may_launch(const mu_task *task);
muster_status mu_split_queue(mu_gpu *parent, mu_gpu *child, int color, int key);
muster_status mu_split_run(mu_task *task);
void mu_split_cancel(mu_task *task);
/* Without the lock: gives the child's communicator once, and NULL otherwise. */
mu_nccl_comm *mu_split_take(mu_gpu *child);

/* ---- form.c ---- */

/* mu_transport's finish_forming. */
muster_status mu_nccl_heed_settings(mu_gpu *gpu);
/* Has the ranks agree on new ids for the collective lane's communicator. */
muster_status mu_nccl_share_ids(mu_gpu *gpu);

/* ---- suspend.c: as in mu_transport ---- */

void mu_nccl_survey(mu_lane *lane, mu_holdings *holdings);
muster_status mu_nccl_suspend(mu_lane *lane);
muster_status mu_nccl_resume(mu_lane *lane);

/* ---- rescue.c ---- */

/* mu_transport's interrupt. */
void mu_rescue_start(mu_lane *lane);

#endif
