/* Which lanes a group has, and how NCCL's ranks meet on each. All ranks must agree on that, so a
 * rank among PyTorch's takes their layout. */
#ifndef MU_GPU_LAYOUT_H
#define MU_GPU_LAYOUT_H

#include "gpu/transport.h"

typedef enum mu_lane_kind {
    MU_LANE_COLLECTIVE,
    MU_LANE_SELF,
    MU_LANE_SEND,
    MU_LANE_RECV
} mu_lane_kind;

typedef struct mu_layout {
    mu_lane_kind send_lane; /* for transfers with another rank */
    mu_lane_kind recv_lane;
    bool splits_batches;   /* into a task for each transfer */
    bool connects_at_once; /* the collective lane, while the group forms */
    bool needs_nccl;
    bool reserves_streams; /* see mu_cuda_reserve_streams */
    /* If set, refuses a call whose NCCL operations would not be the other ranks'. */
    muster_status (*check)(const mu_op *entry);
    /* Makes the lane's communicator: on its thread, without the lock. */
    muster_status (*connect)(mu_lane *lane);
    /* If set, follows that for a pair, so that its first transfer waits for no peer. */
    muster_status (*shake_hands)(mu_lane *lane);
    /* If set, hears the peers' messages on MU_TOPIC_GPU. */
    void (*on_message)(void *gpu, int peer, const void *data, size_t length);
    /* If set, frees the group's `layout_state`. */
    void (*free_state)(void *state);
} mu_layout;

/* Whether transfers run on the collectives' lane. */
static inline bool mu_layout_has_one_lane(const mu_layout *layout) {
    return layout->send_lane == MU_LANE_COLLECTIVE;
}

static inline mu_lane_kind mu_layout_lane_for(const mu_layout *layout, const mu_op *unit) {
    if (!mu_kind_is_transfer(unit->signature.kind))
        return MU_LANE_COLLECTIVE;
    if (unit->peer == unit->ledger->rank)
        return MU_LANE_SELF;
    return unit->signature.kind == MU_SEND ? layout->send_lane : layout->recv_lane;
}

#endif
