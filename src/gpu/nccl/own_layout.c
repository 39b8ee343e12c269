/* The layouts among muster's own ranks, which MUSTER_GPU_LANES chooses between: a lane for each
 * direction of a pair, or everything on the collective lane.
 *
 * A pair's communicator comes from an id that its sender makes; the collective lane's comes from
 * the group's ids or from its parent's. */
#include "gpu/nccl/layouts.h"

#include "gpu/lane.h"
#include "gpu/nccl/state.h"
#include "gpu/worker.h"

/* The peer's offer makes the lane at once, so connecting never waits for the peer's program. */
static void on_message(void *arg, int peer, const void *data, size_t length) {
    mu_gpu *gpu = arg;
    mu_lane *lane = NULL;
    mu_pair_offer offer;
    if (length != sizeof offer)
        return;
    memcpy(&offer, data, length);
    muster_status status =
        mu_lane_make(gpu, offer.sends ? MU_LANE_RECV : MU_LANE_SEND, peer, true, &lane);
    if (status != MUSTER_OK) {
        if (!gpu->stopping)
            mu_ledger_fail_here(gpu->ledger, status);
        return;
    }
    mu_ledger_lock(gpu->ledger);
    lane->connection->peer_offer = offer;
    mu_lane_wake(lane);
    mu_ledger_unlock(gpu->ledger);
}

/* Completes `own`, and then makes it what both ends have agreed on. */
static muster_status swap_offers(mu_lane *lane, mu_pair_offer *own) {
    mu_gpu *gpu = lane->gpu;
    const mu_pair_offer *theirs = &lane->connection->peer_offer;
    mu_ledger_lock(gpu->ledger);
    own->channels = mu_channels_propose(lane);
    if (theirs->channels > 0)
        own->channels = MU_MIN(own->channels, theirs->channels);
    mu_channels_take(lane, own->channels);
    mu_health_send(gpu->health, lane->peer, MU_TOPIC_GPU, own, sizeof *own);
    while (theirs->channels == 0 && !gpu->stopping)
        mu_lane_sleep(lane, MU_NEVER);
    bool is_agreed = !gpu->stopping;
    if (is_agreed) {
        own->channels = MU_MIN(own->channels, theirs->channels);
        own->insists_on_blocking |= theirs->insists_on_blocking;
        own->id = own->sends ? own->id : theirs->id;
        mu_channels_take(lane, own->channels);
    }
    mu_ledger_unlock(gpu->ledger);
    return is_agreed ? MUSTER_OK : MUSTER_ERR_ABORTED;
}

/* A blocking child makes calls quicker, but doubles what a lane takes of memory, multicast slots
 * and time to make. Among many lanes that is too dear. */
static void configure(mu_comm *comm, const mu_pair_offer *agreed) {
    int most = comm->max_ctas > 0 ? MU_MIN(comm->max_ctas, agreed->channels) : agreed->channels;
    if (agreed->channels < MU_ALL_CHANNELS)
        comm->max_ctas = MU_MAX(most, comm->min_ctas);
    comm->blocking &= agreed->channels > MU_FEW_CHANNELS || agreed->insists_on_blocking;
    comm->forgoes_multicast = true;
}

/* NCCL's own words for these causes do not say that muster can do without them. */
static muster_status explain(const mu_lane *lane, muster_status status) {
    if (status == MUSTER_OK || lane->gpu->stopping)
        return status;
    return mu_error(
        status,
        "the lane %s rank %d cannot be made: %s; if NCCL lacks /dev/shm, multicast slots or a "
        "direct route, MUSTER_GPU_LANES=group needs no communicator for a pair",
        lane->kind == MU_LANE_SEND ? "to" : "from",
        mu_ledger_job_rank(lane->gpu->ledger, lane->peer), muster_last_error());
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
    MU_TRY(explain(lane, mu_comm_submit(&lane->connection->comm, issue_empty_transfer, lane)));
    int result = cuda->cuStreamQuery(lane->stream);
    while (result == MU_CUDA_NOT_READY && !lane->gpu->stopping) {
        mu_sleep_until(mu_now() + MU_MS);
        MU_TRY(mu_comm_check(&lane->connection->comm));
        result = cuda->cuStreamQuery(lane->stream);
    }
    return mu_cuda_check(cuda, "cuStreamQuery", result);
}

static muster_status connect_pair(mu_lane *lane) {
    const mu_gpu *gpu = lane->gpu;
    mu_comm *comm = &lane->connection->comm;
    mu_pair_offer offer = {.sends = lane->kind == MU_LANE_SEND,
                           .insists_on_blocking =
                               gpu->ledger->settings.nccl_mode == MU_NCCL_BLOCKING};
    lane->connection->other_end = offer.sends ? MU_RECEIVER : MU_SENDER;
    if (offer.sends)
        MU_TRY(MU_NCCL(comm->nccl, ncclGetUniqueId, &offer.id));
    MU_TRY(swap_offers(lane, &offer));
    configure(comm, &offer);
    return explain(lane,
                   mu_comm_init(comm, 2, offer.sends ? MU_SENDER : MU_RECEIVER, &offer.id, 1));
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
