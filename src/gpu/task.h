/* A task on the GPU. Only task.c records, waits for and queries a task's events. All of these are
 * called without the lock. */
#ifndef MU_GPU_TASK_H
#define MU_GPU_TASK_H

#include "gpu/backend.h"

/* In the context: marks the point in the caller's stream. A call's tasks all use the mark of the
 * first, which `first` keeps; it starts as NULL. */
muster_status mu_task_mark_ready(mu_task *task, mu_task **first);
/* The one way onto a stream. In the context, by the thread that set `busy`; clears it. `partner` is
 * the send for a receive from oneself, else NULL. */
void mu_task_submit(mu_task *task, mu_task *partner);
/* In the context, once it is submitted: orders the stream's later work after the task. */
muster_status mu_task_follow(const mu_task *task, mu_stream *stream);
/* The ledger's poll of the device: finishes the tasks whose work has ended. */
bool mu_gpu_poll(void *self);

#endif
