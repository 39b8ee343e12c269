/* A lane's state, and its pool of tasks. */
#ifndef MU_GPU_LANE_H
#define MU_GPU_LANE_H

#include "gpu/backend.h"

/* On one lane. It is well below the length of CUDA's launch queue, which blocks a caller when it is
 * full; and after an abort each queued kernel takes a while to give up. Tests lower it. */
extern int mu_most_in_flight;

/* ---- With the lock ---- */

/* After any change that the lane's thread must see. Gives an idle lane a thread. */
void mu_lane_wake(mu_lane *lane);
/* Drops the lock meanwhile. Only on the lane's threads. */
void mu_lane_sleep(mu_lane *lane, int64_t deadline);
/* Whether a task may be queued behind those in flight. */
bool mu_lane_has_room(const mu_lane *lane);
/* Counts one that a thread may be about to add. */
bool mu_lane_has_graphs(const mu_lane *lane);
/* Clears `busy`. */
void mu_lane_leave(mu_lane *lane);
/* Drops the lock meanwhile: asks the transport for errors, if that is due and safe. */
void mu_lane_poll(mu_lane *lane, int64_t now);

/* Leaves a queued task to the lane's thread. */
void mu_task_hand_over(mu_task *task);
void mu_task_drop(mu_task *task);
/* Sets or clears its `lender`. */
void mu_task_borrow_event(mu_task *task, mu_task *lender);
void mu_tasks_drop_all(mu_list *tasks);

/* ---- Without the lock ---- */

/* The task has the poster's reference. `op` is NULL for a split. */
muster_status mu_task_take(mu_lane *lane, mu_op *op, mu_task **task);
/* This thread's last error ends the lane and, shortly, the group. */
void mu_lane_break(mu_lane *lane, muster_status status);
/* Waits until no thread is inside the transport; false at the deadline. */
bool mu_lane_await_idle(mu_lane *lane, int64_t deadline);
/* For a transport's abort, once it has told the kernels to end and before it frees anything: waits
 * a moment for them, and then lets a close that is in a hurry return. */
void mu_lane_await_quiet(mu_lane *lane);
void mu_lane_free(mu_lane *lane);

#endif
