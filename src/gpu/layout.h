/* Which lanes a group has, and how each gets its communicator. All ranks must agree on that, so a
 * rank among PyTorch's takes their layout. */
#ifndef MU_GPU_LAYOUT_H
#define MU_GPU_LAYOUT_H

#include "op/ledger.h"

typedef struct mu_lane mu_lane;

typedef enum mu_lane_kind {
    MU_LANE_COLLECTIVE,
    MU_LANE_SELF,
    MU_LANE_SEND,
    MU_LANE_RECV
} mu_lane_kind;

typedef struct mu_layout {
    mu_lane_kind (*lane_kind)(const mu_op *unit);
    /* If set, refuses a call whose NCCL operations would not be the other ranks'. */
    muster_status (*check)(const mu_op *entry);
    /* On the lane's thread, without the lock. */
    muster_status (*connect)(mu_lane *lane);
    /* If set, follows that for a pair, so that its first transfer waits for no peer. */
    muster_status (*shake_hands)(mu_lane *lane);
    /* If set, hears the peers' messages on MU_TOPIC_GPU. */
    void (*on_message)(void *gpu, int peer, const void *data, size_t length);
    bool splits_batches;   /* into a task for each transfer, on its own lane */
    bool connects_at_once; /* the collective lane, while the group forms */
} mu_layout;

extern const mu_layout mu_own_layout;
extern const mu_layout mu_eager_torch_layout;
extern const mu_layout mu_lazy_torch_layout;

#endif
