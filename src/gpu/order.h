/* Keeps a launch that reaches its stream late from being blocked by work that was posted after it.
 *
 * All streams of a process share a few hardware queues. Work that waits for other work waits at the
 * head of its queue, and holds up whatever any stream puts there afterwards, NCCL's own set-up
 * included. So while a launch is late, later operations may start, but nothing may be queued behind
 * them: they may be waiting for a peer that is waiting for the late one. */
#ifndef MU_GPU_ORDER_H
#define MU_GPU_ORDER_H

#include "base/list.h"

#include <stdint.h>

/* A place in the order of all groups' calls. Zero is no place: it is never late, nor overtakes. */
typedef struct mu_order_place {
    mu_list link;
    uint64_t number;
    bool is_late;
} mu_order_place;

uint64_t mu_order_next(void);
/* A place's owner makes these two calls one at a time. Either may be repeated. */
void mu_order_set_late(mu_order_place *place);
void mu_order_clear_late(mu_order_place *place);
/* Whether an earlier call, or another part of this one, has yet to reach its stream. */
bool mu_order_overtakes(uint64_t number);

#endif
