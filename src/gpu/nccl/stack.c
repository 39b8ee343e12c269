/* Room for the stacks of NCCL's kernels.
 *
 * The driver enlarges its threads' stacks at the first launch that needs more, and that launch
 * waits for every running kernel. If one of those is waiting for a peer that is waiting for the
 * launch, neither ends. So the stacks get their full size before a group's first operation.
 *
 * NCCL_SET_STACK_SIZE would do that too, but it sets the limit for every new communicator, which
 * may wait likewise, and it lowers a limit that the program has raised. */
#include "gpu/nccl/state.h"

/* A transfer's kernel needs the most on most GPUs. Elsewhere a collective's needs 32 bytes more. */
#define MARGIN_BYTES 64

static muster_status issue_transfer_to_self(const void *arg, mu_nccl_comm *comm) {
    const mu_lane *lane = arg;
    const mu_nccl *nccl = lane->connection->comm.nccl;
    int self = lane->connection->other_end == MU_NO_PAIR ? lane->gpu->ledger->rank
                                                         : 1 - lane->connection->other_end;
    MU_TRY(MU_NCCL(nccl, ncclSend, lane->scratch, 1, MU_NCCL_F32, self, comm, lane->stream));
    return MU_NCCL(nccl, ncclRecv, lane->scratch + 1, 1, MU_NCCL_F32, self, comm, lane->stream);
}

static muster_status grow(mu_lane *lane) {
    const mu_cuda *cuda = &lane->gpu->cuda;
    size_t before = 0;
    size_t after = 0;
    MU_TRY(MU_CUDA(cuda, cuCtxGetLimit, &before, MU_CUDA_LIMIT_STACK_SIZE));
    MU_TRY(mu_comm_submit(&lane->connection->comm, issue_transfer_to_self, lane));
    MU_TRY(MU_CUDA(cuda, cuCtxGetLimit, &after, MU_CUDA_LIMIT_STACK_SIZE));
    if (after > before)
        MU_TRY(MU_CUDA(cuda, cuCtxSetLimit, MU_CUDA_LIMIT_STACK_SIZE, after + MARGIN_BYTES));
    lane->gpu->nccl->has_stacks = true;
    return MUSTER_OK;
}

/* The lock keeps other lanes, of any group, from starting kernels that this one would wait for. */
muster_status mu_lane_grow_stacks(mu_lane *lane) {
    static mu_lock lock = {.level = MU_LOCK_OUTER};
    mu_lock_take(&lock);
    muster_status status = lane->gpu->nccl->has_stacks ? MUSTER_OK : grow(lane);
    mu_lock_drop(&lock);
    return status;
}
