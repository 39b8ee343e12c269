/* Keeps work that reaches its stream late from being shut out by work that was posted after it.
 *
 * All streams of a process share a few hardware queues. Work that waits for other work waits at the
 * head of its queue, and holds up whatever any stream puts there afterwards, NCCL's own set-up
 * included. So while a turn is owed, later operations may start, but nothing may be queued behind
 * them: they may be waiting for a peer that is waiting for that turn. */
#ifndef MU_GPU_ORDER_H
#define MU_GPU_ORDER_H

#include "base/list.h"

#include <stdint.h>

/* A place in the order of all groups' calls. Zero is no place: it is never owed, nor overtakes. */
typedef struct mu_turn {
    mu_list link;
    uint64_t number;
    bool owed;
} mu_turn;

uint64_t mu_order_next(void);
/* A turn's owner makes these two calls one at a time. Either may be repeated. */
void mu_order_owe(mu_turn *turn);
void mu_order_settle(mu_turn *turn);
/* Whether an earlier turn is owed, or another one with this number. */
bool mu_order_overtakes(uint64_t number);

#endif
