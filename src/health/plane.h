/* The control plane of this process: the node of control/node.h, its sockets, and the one thread
 * that serves them. It exists while any group or endpoint is open.
 *
 * One lock guards all of it, and each group's part. It is an inner lock: a thread may take it with
 * a ledger's, and nothing that can block is done under it. */
#ifndef MU_HEALTH_PLANE_H
#define MU_HEALTH_PLANE_H

#include "base/thread.h"
#include "health/inspect.h"
#include "health/sockets.h"

typedef struct mu_plane {
    mu_node node;
    mu_sockets sockets;
    mu_inspection inspection;
    mu_thread thread;
    int users;
    bool stopping;
    int64_t skipped_before_ns; /* by the clock, before this plane began */
    int64_t tick_ns;
    mu_buffer deaths; /* ranks that were seen to die; see bridge.c */
} mu_plane;

/* Without the lock. The first user starts the thread, and the last ends it. */
muster_status mu_plane_enter(mu_plane **plane);
void mu_plane_leave(mu_plane *plane);

/* The lock outlives any plane. */
void mu_plane_lock(void);
void mu_plane_unlock(void);

/* ---- With the lock: before passing anything to the node, and after. ---- */

void mu_plane_read_clock(mu_plane *plane);
void mu_plane_step(mu_plane *plane);

#endif
