/* Giving back a lane's communicator while its group is suspended.
 *
 * NCCL's own calls pause a communicator: its addresses stay, so graphs stay valid, and resuming
 * needs no new connections. But they give back only the buffers for peers on the same machine. */
#include "gpu/nccl/state.h"

#include "base/log.h"
#include "gpu/exit.h"

/* As in a close: a communicator that takes longer to finish is aborted. */
#define FINISHING_NS (1500 * MU_MS)

/* NCCL refuses to pause communicators that share their resources. */
void mu_nccl_survey(mu_lane *lane, mu_holdings *holdings) {
    holdings->cannot_pause =
        lane->gpu->nccl->children_share_aborts ||
        !mu_comm_measure(&lane->connection->comm, &holdings->bytes, &holdings->pausable_bytes);
}

/* The communicator leaves the lane first, or a failure could have it interrupted as it is freed. */
static muster_status free_communicator(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    mu_comm *comm = &lane->connection->comm;
    mu_comm taken = {.nccl = comm->nccl};
    mu_ledger_lock(gpu->ledger);
    bool may_free = !gpu->stopping && mu_exit_defer();
    if (may_free) {
        taken.root = comm->root;
        taken.working = comm->working;
        comm->working = comm->root = NULL;
    }
    mu_ledger_unlock(gpu->ledger);
    if (!may_free)
        return mu_error(MUSTER_ERR_ABORTED, "the group or the process ended during a suspend");
    if (mu_comm_finish(&taken, mu_now() + FINISHING_NS) != MUSTER_OK)
        mu_comm_abort(&taken, NULL, NULL);
    mu_exit_allow();
    return MUSTER_OK;
}

static muster_status disconnect(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    mu_lane_connection *connection = lane->connection;
    MU_TRY(free_communicator(lane));
    connection->comm.max_ctas = gpu->config.max_ctas;
    if (connection->has_routes)
        memset(connection->routes, 0, MU_ROUTE_COUNT * sizeof *connection->routes);
    mu_ledger_lock(gpu->ledger);
    connection->peer_offer = (mu_pair_offer){0};
    mu_channels_give_back(lane);
    mu_ledger_unlock(gpu->ledger);
    float *scratch = lane->scratch;
    lane->scratch = NULL;
    return MU_CUDA(&gpu->cuda, cuMemFree_v2, scratch);
}

muster_status mu_nccl_suspend(mu_lane *lane) {
    const mu_gpu *gpu = lane->gpu;
    if (gpu->suspension.method == MU_FREE)
        return disconnect(lane);
    if (gpu->suspension.method == MU_PAUSE)
        return mu_comm_pause(&lane->connection->comm);
    if (lane->kind == MU_LANE_COLLECTIVE && gpu->ledger->rank == 0)
        mu_log(MUSTER_LOG_WARN,
               "group %s keeps its communicators while it is suspended, since CUDA graphs use "
               "them; destroy the graphs first, or use NCCL 2.29.7 or later without registered "
               "buffers",
               gpu->ledger->label);
    return MUSTER_OK;
}

muster_status mu_nccl_resume(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    if (gpu->suspension.method == MU_KEEP_FOR_GRAPHS)
        return MUSTER_OK;
    if (gpu->suspension.method == MU_PAUSE)
        return mu_comm_unpause(&lane->connection->comm);
    if (lane->kind == MU_LANE_COLLECTIVE)
        MU_TRY(mu_nccl_share_ids(gpu));
    return mu_lane_transport(lane)->connect(lane);
}
