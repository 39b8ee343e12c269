/* How many channels a pair's lane takes.
 *
 * Over NVLink, NCCL gives a pair up to 32. Each takes megabytes of buffers, and while a transfer
 * waits for its peer, each takes a whole SM. A few lanes like that fill the GPU, and then the send
 * that the peers are waiting for cannot start. So a rank's lanes get fewer the more of them there
 * are, and all the lanes on a GPU together stay within its SMs. */
#include "gpu/nccl/state.h"

#include "base/log.h"
#include "host/shm/segment.h"

enum { MOST_DEVICES = 64 };
/* NCCL takes two for each network adapter of the GPU. */
enum { NETWORK_CHANNELS = 4 };

/* By the lanes of all this process's groups. */
static _Atomic int taken_sms[MOST_DEVICES];

static _Atomic int *taken_on(const mu_gpu *gpu) {
    return &taken_sms[gpu->cuda.ordinal % MOST_DEVICES];
}

/* A stage of a pipeline has two lanes, or four with the way back. */
static int channels_among(int lanes) {
    if (lanes <= 2)
        return MU_ALL_CHANNELS;
    return lanes <= 4 ? MU_ALL_CHANNELS / 2 : MU_FEW_CHANNELS;
}

int mu_channels_propose(const mu_lane *lane) {
    const mu_gpu *gpu = lane->gpu;
    int lanes = 0;
    int undecided = 0;
    MU_LIST_EACH(node, &gpu->lanes) {
        const mu_lane *other = MU_CONTAINER(node, mu_lane, link);
        bool is_pair = other->kind == MU_LANE_SEND || other->kind == MU_LANE_RECV;
        lanes += is_pair;
        undecided += is_pair && other->connection->taken_sms == 0;
    }
    /* Half of what is free stays so, for collectives and for later lanes. */
    int share = (gpu->cuda.sm_count - *taken_on(gpu)) / 2 / MU_MAX(undecided, 1);
    int channels = channels_among(lanes);
    while (channels > 1 && channels > share)
        channels /= 2;
    return channels;
}

void mu_channels_take(mu_lane *lane, int channels) {
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    const mu_gpu *gpu = lane->gpu;
    bool is_far = mu_segment_index_of(gpu->segment, lane->peer) < 0;
    int sms = is_far ? MU_MIN(channels, NETWORK_CHANNELS) : channels;
    int more = sms - lane->connection->taken_sms;
    int taken = atomic_fetch_add(taken_on(gpu), more) + more;
    lane->connection->taken_sms = sms;
    if (taken > gpu->cuda.sm_count && !atomic_flag_test_and_set(&has_warned))
        mu_log(MUSTER_LOG_WARN,
               "rank %d has more lanes than cuda:%d can run at once, so waiting transfers may keep "
               "others from starting; use MUSTER_GPU_LANES=group for so many peers",
               mu_ledger_own_job_rank(gpu->ledger), gpu->cuda.ordinal);
}

void mu_channels_give_back(mu_lane *lane) {
    *taken_on(lane->gpu) -= lane->connection->taken_sms;
    lane->connection->taken_sms = 0;
}
