/* One group's UCX worker. All goes as tagged messages: frames under one tag, and each large message
 * under its own, from and to its buffer. Active messages would start the handshake that context.c
 * avoids. One thread at a time may use it, and only opening and closing block. */
#ifndef MU_HOST_UCX_WORKER_H
#define MU_HOST_UCX_WORKER_H

#include "base/socket.h"
#include "host/ucx/packet.h"
#include "op/ledger.h"

typedef struct mu_ucx mu_ucx;

/* These run inside calls on the worker, and must neither make one nor fail the group. */
typedef struct mu_ucx_events {
    void *arg;
    /* Unchecked, and in any order. */
    void (*arrived)(void *arg, const mu_envelope *envelope, const void *payload, size_t bytes);
    /* What was under way with the peer, which is MUSTER_ANY_RANK if unknown, may never finish. */
    void (*broke)(void *arg, int peer, const char *cause);
} mu_ucx_events;

muster_status mu_ucx_open(const mu_ledger *ledger, const mu_address *interface,
                          mu_ucx_events events, mu_ucx **ucx);
/* Drops whatever is under way, and touches no buffer afterwards. It raises no events. */
void mu_ucx_close(mu_ucx *ucx);

const void *mu_ucx_address(const mu_ucx *ucx, size_t *length);
muster_status mu_ucx_connect(mu_ucx *ucx, int peer, const void *address);

/* These three return false when out of memory. Sending and pushing need a connection. */
bool mu_ucx_send(mu_ucx *ucx, int peer, const mu_envelope *envelope, const void *payload);
bool mu_ucx_push(mu_ucx *ucx, mu_message *message);
bool mu_ucx_pull(mu_ucx *ucx, mu_message *message);
/* Whether any of those is yet to finish. */
bool mu_ucx_is_busy(const mu_ucx *ucx);
/* True if anything moved. */
bool mu_ucx_progress(mu_ucx *ucx);
/* A message that has been pushed or pulled in full, or NULL. */
mu_message *mu_ucx_take_finished(mu_ucx *ucx);

/* Has the descriptor turn readable when there is more to do. False if there is already. */
bool mu_ucx_arm(mu_ucx *ucx);
int mu_ucx_event_fd(const mu_ucx *ucx);

#endif
