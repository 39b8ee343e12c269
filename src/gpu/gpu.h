/* The GPU backend of one group.
 *
 * A device operation has two parts. The host backend compares its signature with the peers', and
 * this backend finishes the other part when the kernel has run. */
#ifndef MU_GPU_GPU_H
#define MU_GPU_GPU_H

#include "base/error.h"
#include "health/health.h"
#include "store/rendezvous.h"

typedef struct mu_gpu mu_gpu;
struct mu_segment;

typedef struct mu_gpu_config {
    int ordinal; /* -1: local_rank, modulo the number of devices */
    int local_rank;
    int min_ctas;
    int max_ctas;
    bool high_priority;
    bool guards_streams;
} mu_gpu_config;

/* Fast: touches neither CUDA nor NCCL. Plugs itself into ledger->device. */
muster_status mu_gpu_create(mu_ledger *ledger, mu_health *health, const mu_gpu_config *config,
                            mu_gpu **gpu);
/* On the forming thread, once the ranks have met. Returns when the group's communicator works, or
 * promptly once the group has failed. The caller fails the group with any error that it returns. */
muster_status mu_gpu_form(mu_gpu *gpu, const struct mu_segment *segment);
/* Instead, if the other ranks are PyTorch's. */
muster_status mu_gpu_form_mixed(mu_gpu *gpu, mu_rendezvous *rendezvous, mu_wait_limit limit);
/* Every rank of the parent calls this, in the order of its collectives and before the child forms,
 * so that the child's communicator is split from the parent's. `child` is NULL for no color. Waits
 * only for a pending suspend or resume; the parent's close waits for the split. */
muster_status mu_gpu_split(mu_gpu *parent, mu_gpu *child, int color, int key);
/* After a flush, or a failure: waits for the children's splits, and starts the teardown. */
void mu_gpu_stop(mu_gpu *gpu, int64_t deadline);
/* Stops, then waits for the teardown, which is slow: the peers should hear of the close first. Ends
 * by the deadline whatever NCCL does, and says what is left. If it hurries, it leaves a broken
 * group's communicators to be freed in the background, once their kernels have ended. */
muster_status mu_gpu_close(mu_gpu *gpu, bool hurries, int64_t deadline);
/* When the ledger's last reference goes. */
void mu_gpu_destroy(mu_gpu *gpu);

/* The error of a call with a factor, wherever NCCL does not move its data. */
static inline muster_status mu_refuse_factor(void) {
    return mu_error(MUSTER_ERR_UNSUPPORTED,
                    "only NCCL applies a factor; multiply the input beforehand");
}

/* Posting takes three steps. `op` is a pooled operation or a parent of several, and the caller
 * holds a reference throughout.
 *  1. prepare, without the ledger's lock: refuses what NCCL cannot do, and marks the point in the
 *     caller's stream. If the operation is not posted after all, unprepare undoes it.
 *  2. enqueue, with the lock, right after mu_ledger_post: fixes the order. No CUDA or NCCL call.
 *  3. launch, without the lock. With a handle it never blocks; without one it returns once the
 *     operation is on the caller's stream, or with the group's error. */
muster_status mu_gpu_prepare(mu_gpu *gpu, mu_op *op);
void mu_gpu_unprepare(mu_gpu *gpu, mu_op *op);
void mu_gpu_enqueue(mu_gpu *gpu, mu_op *op);
muster_status mu_gpu_launch(mu_gpu *gpu, mu_op *op);

/* For muster_work_wait_stream; the group may have closed. */
muster_status mu_gpu_wait_stream(mu_gpu *gpu, mu_op *op, void *stream);
/* Only its waiting; MUSTER_PENDING at the deadline. */
muster_status mu_gpu_wait_queued(mu_gpu *gpu, mu_op *op, int64_t deadline);
/* The last step of a flush: waits for graph replays that have started, or until the group fails.
 * False at the deadline. */
bool mu_gpu_await_replays(mu_gpu *gpu, int64_t deadline);
const char *mu_gpu_transport(const mu_gpu *gpu);

/* ---- Suspending ---- */

/* Refuses a device operation on a suspended group, and a suspend or resume during another. Only
 * with the lock does MUSTER_OK last. */
muster_status mu_gpu_check_phase(const mu_gpu *gpu, const mu_op *op);
/* With the lock, right after a suspend or resume is posted. If there is anything to do, adds a part
 * to the operation and does that in the background. */
void mu_gpu_begin_transition(mu_gpu *gpu, mu_op *op);
bool mu_gpu_is_suspended(const mu_gpu *gpu);
/* For muster_group_reclaim; MUSTER_PENDING at the deadline. */
muster_status mu_gpu_reclaim(mu_gpu *gpu, int64_t deadline);

/* ---- After a failure, without the lock; group/failure.h has the steps ---- */

/* A new place in the order of the device calls of all the process's groups. */
uint64_t mu_gpu_next_order(void);
/* The place of the first failed call whose garbage a stream may go on to read; 0 if none. */
uint64_t mu_gpu_first_spoilt(const mu_gpu *gpu);
/* Whether work that has yet to finish reads device memory, and may be queued between two places. */
bool mu_gpu_reads_between(mu_gpu *gpu, uint64_t first, uint64_t last);
/* Lets the lanes end, and with them the kernels that streams wait for. Every group that stops needs
 * it, failed or not. */
void mu_gpu_release(mu_gpu *gpu);
bool mu_gpu_is_released(const mu_gpu *gpu);

muster_status mu_gpu_register(mu_gpu *gpu, void *data, size_t bytes);
muster_status mu_gpu_deregister(mu_gpu *gpu, void *data);
/* For the NaN check: waits for the stream, then copies to the host. MUSTER_ERR_UNSUPPORTED while
 * the stream is being captured. */
muster_status mu_gpu_read(mu_gpu *gpu, void *stream, const void *data, void *copy, size_t bytes);
/* Loads the driver if need be; -1 if that fails. */
int mu_gpu_ordinal(mu_gpu *gpu);
/* For muster_probe. */
muster_status mu_gpu_probe_cuda(mu_text *text);
muster_status mu_gpu_probe_nccl(const mu_settings *settings, mu_text *text);

#endif
