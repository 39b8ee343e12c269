/* Frees a thread that is stuck inside NCCL when its group fails. */
#include "gpu/nccl/state.h"

#include "gpu/lane.h"

/* How long a thread inside NCCL gets to come out unasked. One that polls does so at once. */
#define BLOCKING_GRACE_NS (20 * MU_MS)
#define POLLING_GRACE_NS (500 * MU_MS)

static void await_exit(void *lane) {
    mu_lane_await_idle(lane, MU_NEVER);
}

/* Without a context NCCL would still interrupt, but on the way make one for device 0. */
static void interrupt(mu_lane *lane) {
    const mu_cuda *cuda = &lane->gpu->cuda;
    bool pushed = false;
    (void)mu_cuda_enter(cuda, &pushed);
    mu_cuda_relax(cuda);
    mu_comm_interrupt(&lane->connection->comm, await_exit, lane);
    mu_cuda_leave(cuda, pushed);
}

static int64_t grace_for(const mu_lane *lane) {
    const mu_comm *comm = &lane->connection->comm;
    bool may_block = comm->working ? comm->blocking : comm->nccl->blocking;
    return may_block ? BLOCKING_GRACE_NS : POLLING_GRACE_NS;
}

static void *rescue(void *arg) {
    mu_lane *lane = arg;
    mu_gpu *gpu = lane->gpu;
    mu_gpu_await_release(gpu);
    /* A lane that is being set up may yet get a communicator, and stick in its handshake. */
    while (!mu_lane_await_idle(lane, mu_now() + grace_for(lane))) {
        if (lane->connection->comm.working) {
            interrupt(lane);
            break;
        }
    }
    return NULL;
}

void mu_rescue_start(mu_lane *lane) {
    /* Without a rescuer the lane stays stuck, which close reports. */
    if (lane->busy && lane->defers_exit && lane->gpu->nccl->is_loaded)
        (void)mu_thread_start(&lane->connection->rescuer, "muster-rescue", rescue, lane);
}
