/* Tasks that CUDA graphs have captured. */
#ifndef MU_GPU_GRAPH_H
#define MU_GPU_GRAPH_H

#include "gpu/backend.h"

/* Without the lock, in the context: makes the task part of the capture. */
muster_status mu_graph_admit(mu_task *task, const mu_capture *capture);
/* Around a captured task's kernel, so that the host can see a replay begin and end. */
muster_status mu_graph_mark_replay(const mu_task *task, mu_stream *stream, bool running);
/* With the lock, which it drops meanwhile, on the lane's thread: forgets destroyed graphs, and
 * fails the group if a replay has passed its deadline. */
void mu_graphs_watch(mu_lane *lane);
/* Without the lock: whether a graph that the program still has uses the lane. */
bool mu_lane_is_held_by_graph(mu_lane *lane);

#endif
