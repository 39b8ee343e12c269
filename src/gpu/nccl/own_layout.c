/* The layouts among muster's own ranks, which MUSTER_GPU_LANES chooses between: a lane for each
 * direction of a pair, or everything on the collective lane.
 *
 * A pair's communicator comes from an id that its sender makes; the collective lane's comes from
 * the group's ids or from its parent's. */
#include "gpu/nccl/layouts.h"

#include "gpu/lane.h"
#include "gpu/nccl/state.h"
#include "gpu/worker.h"

/* An id goes from the sender to the receiver; one byte, the other way, asks for it. Either makes
 * the lane at once, so connecting never waits for the peer's program. */
static void on_message(void *arg, int peer, const void *data, size_t length) {
    mu_gpu *gpu = arg;
    bool is_id = length == sizeof(mu_nccl_id);
    mu_lane *lane = NULL;
    muster_status status = mu_lane_get(gpu, is_id ? MU_LANE_RECV : MU_LANE_SEND, peer, &lane);
    if (status != MUSTER_OK && !gpu->stopping)
        mu_ledger_fail_here(gpu->ledger, status);
    if (status != MUSTER_OK || !is_id)
        return;
    mu_ledger_lock(gpu->ledger);
    if (!lane->connection->has_id)
        memcpy(&lane->connection->id, data, length);
    lane->connection->has_id = true;
    mu_lane_wake(lane);
    mu_ledger_unlock(gpu->ledger);
}

static muster_status await_pair_id(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    mu_ledger_lock(gpu->ledger);
    if (!lane->connection->has_id)
        mu_health_send(gpu->health, lane->peer, MU_TOPIC_GPU, "?", 1);
    while (!lane->connection->has_id && !gpu->stopping)
        mu_lane_sleep(lane, MU_NEVER);
    mu_ledger_unlock(gpu->ledger);
    return gpu->stopping ? MUSTER_ERR_ABORTED : MUSTER_OK;
}

static muster_status issue_empty_transfer(const void *arg, mu_nccl_comm *comm) {
    const mu_lane *lane = arg;
    const mu_nccl *nccl = mu_nccl_of(lane->gpu);
    if (lane->kind == MU_LANE_SEND)
        return MU_NCCL(nccl, ncclSend, NULL, 0, MU_NCCL_U8, MU_RECEIVER, comm, lane->stream);
    return MU_NCCL(nccl, ncclRecv, NULL, 0, MU_NCCL_U8, MU_SENDER, comm, lane->stream);
}

/* A transfer that was queued behind the handshake could hold up another lane's; see order.h. */
static muster_status shake_hands(mu_lane *lane) {
    const mu_cuda *cuda = &lane->gpu->cuda;
    MU_TRY(mu_comm_submit(&lane->connection->comm, issue_empty_transfer, lane));
    int result = cuda->cuStreamQuery(lane->stream);
    while (result == MU_CUDA_NOT_READY && !lane->gpu->stopping) {
        mu_sleep_until(mu_now() + MU_MS);
        MU_TRY(mu_comm_check(&lane->connection->comm));
        result = cuda->cuStreamQuery(lane->stream);
    }
    return mu_cuda_check(cuda, "cuStreamQuery", result);
}

static muster_status connect_pair(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    int role = lane->kind == MU_LANE_SEND ? MU_SENDER : MU_RECEIVER;
    lane->connection->other_end = role == MU_SENDER ? MU_RECEIVER : MU_SENDER;
    if (role == MU_SENDER) {
        MU_TRY(MU_NCCL(mu_nccl_of(gpu), ncclGetUniqueId, &lane->connection->id));
        mu_health_send(gpu->health, lane->peer, MU_TOPIC_GPU, &lane->connection->id,
                       sizeof lane->connection->id);
    } else {
        MU_TRY(await_pair_id(lane));
    }
    return mu_comm_init(&lane->connection->comm, 2, role, &lane->connection->id, 1);
}

static muster_status connect_all(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    if (gpu->nccl->ids)
        MU_TRY(mu_comm_init(&lane->connection->comm, gpu->ledger->size, gpu->ledger->rank,
                            gpu->nccl->ids, gpu->nccl->id_count));
    else
        MU_TRY(mu_comm_adopt(&lane->connection->comm, mu_split_take(gpu)));
    lane->connection->averaging = mu_nccl_choose_averaging(mu_nccl_of(gpu));
    return MUSTER_OK;
}

static muster_status connect_lane(mu_lane *lane) {
    return lane->kind == MU_LANE_COLLECTIVE ? connect_all(lane) : connect_pair(lane);
}

const mu_layout mu_pair_layout = {.send_lane = MU_LANE_SEND,
                                  .recv_lane = MU_LANE_RECV,
                                  .connect = connect_lane,
                                  .shake_hands = shake_hands,
                                  .on_message = on_message,
                                  .splits_batches = true,
                                  .connects_at_once = true,
                                  .reserves_streams = true};

const mu_layout mu_group_layout = {.send_lane = MU_LANE_COLLECTIVE,
                                   .recv_lane = MU_LANE_COLLECTIVE,
                                   .connect = connect_all,
                                   .splits_batches = true,
                                   .connects_at_once = true};
