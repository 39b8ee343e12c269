/* What NCCL 2.28 takes on a node of H100s with an NVSwitch. It is counted, not allocated. The rules
 * are those of NCCL's graph/connect.cc, graph/paths.cc, enqueue.cc, proxy.cc and transport/. */
#include "stand_in/nccl/comm.h"

#define MIB ((int64_t)MU_MIB)
/* Half of what two communicators of a pair took on an H100. */
#define COMM_BYTES (14 * MIB)
/* For each channel. */
#define RECEIVER_BYTES (10 * MIB)
#define SENDER_BYTES (2 * MIB)
#define NETWORK_BUFFER_BYTES (2 * MIB) /* all peers share it */
#define MULTICAST_BYTES (2 * MIB)      /* and for each of the node's ranks */
#define PROXY_SHM_BYTES (326 * MIB / 10)

enum { NODE_CHANNELS = 24, NETWORK_CHANNELS = 16, MULTICAST_CHANNELS = 16, NETWORK_PER_PEER = 2 };

static bool is_local(const mu_nccl_comm *comm, int peer) {
    return comm->shared->members[peer].host == comm->shared->members[comm->rank].host;
}

static bool spans_nodes(const mu_nccl_comm *comm) {
    return comm->used.local_ranks < comm->size;
}

static int power_of_two_from(int value) {
    int power = 1;
    while (power < value)
        power *= 2;
    return power;
}

/* Returns whether the node had that much left. */
static bool take(_Atomic int64_t *total, int64_t *own, int64_t amount, int64_t limit) {
    if (atomic_fetch_add(total, amount) + amount > limit) {
        *total -= amount;
        return false;
    }
    *own += amount;
    return true;
}

static int take_memory(mu_nccl_comm *comm, int64_t bytes) {
    _Atomic int64_t *total = &stand_in_get_node()->device_bytes[comm->device];
    return take(total, &comm->used.device_bytes, bytes, STAND_IN_DEVICE_BYTES) ? MU_NCCL_SUCCESS
                                                                               : CUDA_FAILED;
}

/* Of its memory, NCCL can suspend only the buffers for peers on the same node. */
static int take_buffers(mu_nccl_comm *comm, int64_t bytes, bool are_for_node) {
    int result = take_memory(comm, bytes);
    if (result == MU_NCCL_SUCCESS && are_for_node && stand_in_setting("NCCL_CUMEM_ENABLE", 1))
        comm->used.suspendable_bytes += bytes;
    return result;
}

void suspend_resources(mu_nccl_comm *comm) {
    stand_in_get_node()->device_bytes[comm->device] -= comm->used.suspendable_bytes;
    comm->used.device_bytes -= comm->used.suspendable_bytes;
}

int resume_resources(mu_nccl_comm *comm) {
    return take_memory(comm, comm->used.suspendable_bytes);
}

static int take_proxy(mu_nccl_comm *comm) {
    int64_t limit = stand_in_setting("STAND_IN_SHM_MIB", INT32_MAX) * MIB;
    bool has_it = comm->used.shm_bytes > 0 || take(&stand_in_get_node()->shm_bytes,
                                                   &comm->used.shm_bytes, PROXY_SHM_BYTES, limit);
    return has_it ? MU_NCCL_SUCCESS : SYSTEM_ERROR;
}

/* Before 2.29, a communicator that finds no slot goes on without multicast. */
static int take_slot(mu_nccl_comm *comm) {
    stand_in_node *node = stand_in_get_node();
    if (!comm->used.is_first_local ||
        take(&node->multicast_slots, &comm->used.multicast_slots, 1, STAND_IN_MULTICAST_SLOTS))
        return MU_NCCL_SUCCESS;
    node->multicast_refusals++;
    comm->used.multicast_channels = 0;
    return version_from(29) ? CUDA_FAILED : MU_NCCL_SUCCESS;
}

static int take_for_collectives(mu_nccl_comm *comm, bool may_multicast) {
    resources *used = &comm->used;
    int result = MU_NCCL_SUCCESS;
    if (comm->size > 1 && !used->has_ring) {
        used->has_ring = true;
        result = take_buffers(comm, used->channels * (RECEIVER_BYTES + SENDER_BYTES),
                              !spans_nodes(comm));
        if (result == MU_NCCL_SUCCESS && spans_nodes(comm))
            result = take_proxy(comm);
    }
    if (result != MU_NCCL_SUCCESS || !may_multicast || used->multicast_channels == 0 ||
        used->has_multicast_buffers)
        return result;
    used->has_multicast_buffers = true;
    result = take_memory(comm, used->multicast_channels * used->local_ranks * MULTICAST_BYTES);
    return result == MU_NCCL_SUCCESS ? take_slot(comm) : result;
}

static void choose_channels(mu_nccl_comm *comm) {
    resources *used = &comm->used;
    int channels = spans_nodes(comm) ? NETWORK_CHANNELS : NODE_CHANNELS;
    channels = MU_MIN(stand_in_setting("NCCL_MAX_NCHANNELS", channels), channels);
    channels = MU_MAX(MU_MIN(channels, comm->limits.max_ctas), comm->limits.min_ctas);
    used->channels = MU_MAX(stand_in_setting("NCCL_MIN_NCHANNELS", 1), channels);
    channels = MU_MIN(stand_in_setting("NCCL_MAX_P2P_NCHANNELS", MOST_CHANNELS), used->channels);
    channels = MU_MAX(stand_in_setting("NCCL_MIN_P2P_NCHANNELS", 1), channels);
    used->p2p_channels = power_of_two_from(channels);
    int fewest_ranks = nccl_version() >= MU_NCCL_VERSION(2, 28, 7) ? 2 : 3;
    if (used->local_ranks >= fewest_ranks && !comm->limits.forgoes_multicast &&
        stand_in_setting("NCCL_NVLS_ENABLE", 2))
        used->multicast_channels =
            MU_MAX(MU_MIN(MULTICAST_CHANNELS, comm->limits.max_ctas), comm->limits.min_ctas);
}

int take_for_comm(mu_nccl_comm *comm) {
    resources *used = &comm->used;
    for (int rank = 0; rank < comm->size; rank++) {
        used->is_first_local |= rank == comm->rank && used->local_ranks == 0;
        used->local_ranks += is_local(comm, rank);
    }
    choose_channels(comm);
    int result = take_memory(comm, COMM_BYTES);
    if (result == MU_NCCL_SUCCESS && used->multicast_channels > 0)
        result = take_slot(comm);
    if (result == MU_NCCL_SUCCESS && !connects_lazily())
        result = take_for_collectives(comm, true);
    return result;
}

static int channels_per_peer(const mu_nccl_comm *comm) {
    return MU_MIN(spans_nodes(comm) ? NETWORK_PER_PEER : MOST_CHANNELS, comm->used.p2p_channels);
}

int take_for_connection(mu_nccl_comm *comm, const request *call) {
    if (!is_transfer(call))
        return take_for_collectives(comm, call->kind == ALL_REDUCE && comm->used.local_ranks > 2);
    if (call->peer == comm->rank)
        return MU_NCCL_SUCCESS;
    if (is_local(comm, call->peer))
        return take_buffers(
            comm, channels_per_peer(comm) * (call->kind == RECV ? RECEIVER_BYTES : SENDER_BYTES),
            true);
    bool *has_buffers = &comm->used.has_network_buffers[call->kind == RECV];
    int result = take_proxy(comm);
    if (result == MU_NCCL_SUCCESS && !*has_buffers)
        result = take_memory(comm, comm->used.p2p_channels * NETWORK_BUFFER_BYTES);
    *has_buffers = true;
    return result;
}

void give_back_resources(mu_nccl_comm *comm) {
    stand_in_node *node = stand_in_get_node();
    node->device_bytes[comm->device] -= comm->used.device_bytes;
    node->shm_bytes -= comm->used.shm_bytes;
    node->multicast_slots -= comm->used.multicast_slots;
}

static int blocks_for(size_t bytes, size_t bytes_per_block, int most) {
    return (int)MU_MIN(MU_MAX(mu_round_up(bytes, bytes_per_block) / bytes_per_block, 1),
                       (size_t)most);
}

/* A transfer starts from its share of the channels, and doubles that while its parts are huge. */
static int transfer_blocks(const mu_nccl_comm *comm, size_t bytes) {
    size_t largest_part = spans_nodes(comm) ? 128 * MU_KIB : 16 * MU_MIB;
    int most = channels_per_peer(comm);
    int share = most;
    while (share > 1 && share * comm->size > comm->used.p2p_channels)
        share /= 2;
    int blocks = blocks_for(bytes, 64 * MU_KIB, share);
    while (bytes / blocks > largest_part && 2 * blocks <= most)
        blocks *= 2;
    return blocks;
}

/* A block serves a send and a receive at once. */
int count_blocks(const mu_nccl_comm *comm) {
    int sending = 0;
    int receiving = 0;
    int collective = 0;
    for (int i = 0; i < comm->request_count; i++) {
        const request *call = &comm->requests[i];
        if (is_transfer(call))
            *(call->kind == SEND ? &sending : &receiving) +=
                transfer_blocks(comm, block_bytes(call));
        else
            collective += blocks_for(block_bytes(call), 32 * MU_KIB, comm->used.channels);
    }
    int transferring = MU_MIN(MU_MAX(sending, receiving), comm->used.p2p_channels);
    return MU_MAX(transferring, MU_MIN(collective, comm->used.channels));
}
