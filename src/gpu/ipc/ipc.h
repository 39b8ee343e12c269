/* The transport of a group whose ranks all share one GPU. It takes NCCL's place in the lanes.
 *
 * Ranks copy straight out of each other's memory, ordered by words that their streams write and
 * wait for. A waiting stream blocks its hardware queue, and with it other streams; and a thread
 * that waits for the device can hold up every other thread's CUDA calls. Hence the one rule: a wait
 * is put on a stream only after the write that ends it has been put on the peer's. So an operation
 * reaches its stream only once the peers have called too, and then needs no more help. */
#ifndef MU_GPU_IPC_IPC_H
#define MU_GPU_IPC_IPC_H

#include "gpu/backend.h"

/* A buffer of more than this is offered as it is; a smaller one is quicker to copy than to map. */
extern size_t mu_ipc_direct_bytes;
/* Of a lane's larger staging buffer. Tests lower both. */
extern size_t mu_ipc_staging_bytes;

/* ---- setup.c ---- */

/* On the forming thread, in the context. Sets gpu->ipc if the ranks are to use this transport. */
muster_status mu_ipc_form(mu_gpu *gpu);
/* Whether the group uses it. Unless the settings tell, that waits until the ranks have agreed. */
bool mu_ipc_is_chosen(mu_gpu *gpu);
/* After a failure: ends the waits of this rank's streams. */
void mu_ipc_release(mu_ipc *ipc);
/* On the lane's thread, in its teardown, once no graph is left. */
void mu_ipc_end_lane(mu_lane *lane);
void mu_ipc_destroy(mu_ipc *ipc);

/* ---- turns.c: transfers run in the order in which they find their other halves ---- */

/* With the lock: whether the task could be launched next, as far as matching goes. */
bool mu_ipc_has_turn(const mu_task *task);
/* Without the lock, in the context, for a task that was to share an NCCL launch. If it was posted
 * while the group formed, it may yet have to run by itself. */
muster_status mu_ipc_ready_follower(mu_task *task);
/* Without the lock: waits for the peers' calls, as mu_gpu_await_host does. */
muster_status mu_ipc_await_check(mu_task *task, int64_t deadline);
/* With the lock, which it drops meanwhile, on an idle lane's thread: waits for a match or until the
 * deadline. False if there is none to wait for. */
bool mu_ipc_await_turn(mu_lane *lane, int64_t deadline);

/* ---- marks.c: without the lock, in the context; on other transports they do nothing ---- */

/* Before one of the task's events is recorded, and before a stream waits for it. */
muster_status mu_ipc_mark(mu_task *task, mu_mark mark, mu_stream *stream);
muster_status mu_ipc_await_mark(const mu_task *task, mu_mark mark, mu_stream *stream);

/* ---- launch.c ---- */

/* As mu_calls_launch. Waits for the peers' processes, or until the group fails. */
muster_status mu_ipc_launch(mu_task *task, mu_stream *stream);
/* Whether the peers have finished with what the task gave them. */
bool mu_ipc_is_taken(const mu_task *task);

#endif
