/* Where communicators come from: the group's from ids or from its parent's, a pair's from an id
 * that its sender makes. */
#include "gpu/backend.h"

#include "base/hash.h"
#include "gpu/ipc/ipc.h"
#include "gpu/mixed.h"
#include "op/progress.h"

#include <stdlib.h>

int mu_ranks_per_root = 128;

#define EXCHANGE(step) (MU_KEY_GPU | (uint64_t)(step) << 56)

/* ---- Pairs ---- */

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
    if (!lane->has_id)
        memcpy(&lane->id, data, length);
    lane->has_id = true;
    mu_bell_ring_fenced(&lane->bell);
    mu_ledger_unlock(gpu->ledger);
}

static muster_status await_pair_id(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    mu_ledger_lock(gpu->ledger);
    if (!lane->has_id)
        mu_health_send(gpu->health, lane->peer, MU_TOPIC_GPU, "?", 1);
    while (!lane->has_id && !gpu->stopping)
        mu_lane_sleep(lane, MU_NEVER);
    mu_ledger_unlock(gpu->ledger);
    return gpu->stopping ? MUSTER_ERR_ABORTED : MUSTER_OK;
}

/* A transfer that was queued behind the handshake could hold up another lane's; see order.h. */
static muster_status await_handshake(mu_lane *lane) {
    const mu_cuda *cuda = &lane->gpu->cuda;
    int result = cuda->cuStreamQuery(lane->stream);
    while (result == MU_CUDA_NOT_READY && !lane->gpu->stopping) {
        mu_sleep_until(mu_now() + MU_MS);
        MU_TRY(mu_comm_check(&lane->comm));
        result = cuda->cuStreamQuery(lane->stream);
    }
    return mu_cuda_check(cuda, "cuStreamQuery", result);
}

static muster_status set_up_pair(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    int role = lane->kind == MU_LANE_SEND ? MU_SENDER : MU_RECEIVER;
    if (gpu->ledger->peers)
        return mu_mixed_connect(lane);
    if (role == MU_SENDER) {
        MU_TRY(MU_NCCL(&gpu->nccl, ncclGetUniqueId, &lane->id));
        mu_health_send(gpu->health, lane->peer, MU_TOPIC_GPU, &lane->id, sizeof lane->id);
    } else {
        MU_TRY(await_pair_id(lane));
    }
    MU_TRY(mu_comm_init(&lane->comm, 2, role, &lane->id, 1));
    MU_TRY(
        mu_calls_handshake(&(mu_launch){&gpu->cuda, &lane->comm, lane->stream, NULL, NULL}, role));
    return await_handshake(lane);
}

/* ---- The collective lane ---- */

static muster_status set_up_collectives(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    MU_TRY(MU_CUDA(&gpu->cuda, cuMemAlloc_v2, &lane->barrier_word, sizeof(float)));
    if (gpu->ledger->peers)
        return mu_mixed_connect(lane);
    if (gpu->ids)
        return mu_comm_init(&lane->comm, gpu->ledger->size, gpu->ledger->rank, gpu->ids,
                            gpu->id_count);
    mu_ledger_lock(gpu->ledger);
    mu_nccl_comm *inherited = gpu->inherited;
    gpu->inherited = NULL;
    mu_ledger_unlock(gpu->ledger);
    return mu_comm_adopt(&lane->comm, inherited);
}

muster_status mu_lane_set_up(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    MU_TRY(mu_cuda_make_stream(&gpu->cuda, gpu->config.high_priority, &lane->stream));
    if (!mu_lane_uses_nccl(lane))
        return MUSTER_OK;
    return lane->kind == MU_LANE_COLLECTIVE ? set_up_collectives(lane) : set_up_pair(lane);
}

/* ---- Splits ---- */

static muster_status queue_split(mu_gpu *parent, mu_gpu *child, int color, int key) {
    mu_lane *lane = NULL;
    mu_task *task = NULL;
    /* Made now, the child's lane frees the communicator even if the child never forms. */
    if (child)
        MU_TRY(mu_lane_get(child, MU_LANE_COLLECTIVE, 0, &lane));
    MU_TRY(mu_lane_get(parent, MU_LANE_COLLECTIVE, 0, &lane));
    MU_TRY(mu_task_take(lane, NULL, &task));
    task->use.child = child;
    task->use.color = child ? color : MU_NCCL_NO_COLOR;
    task->use.key = key;
    task->use.turn.number = mu_order_next();
    if (child)
        mu_ledger_retain(child->ledger);
    mu_ledger_lock(parent->ledger);
    bool queued = !parent->stopping;
    if (queued) {
        if (child)
            child->split = MU_SPLIT_PENDING;
        parent->splits_pending++;
        mu_list_append(&lane->queue, &task->link);
        mu_task_hand_over(task);
    } else {
        mu_task_drop(task);
    }
    mu_ledger_unlock(parent->ledger);
    if (child && !queued)
        mu_ledger_release(child->ledger);
    return MUSTER_OK;
}

muster_status mu_gpu_split(mu_gpu *parent, mu_gpu *child, int color, int key) {
    if (parent->ledger->size == 1 || parent->ipc)
        return MUSTER_OK;
    muster_status status =
        queue_split(parent, child && child->ledger->size > 1 ? child : NULL, color, key);
    /* The other ranks would wait in NCCL for this one. */
    return status == MUSTER_OK ? status : mu_ledger_fail_here(parent->ledger, status);
}

static bool bequeath(mu_gpu *child, mu_nccl_comm *comm) {
    /* Whoever frees the communicator needs NCCL's functions. */
    bool able = comm && mu_gpu_need_nccl(child) == MUSTER_OK;
    mu_ledger_lock(child->ledger);
    bool taken = able && !child->stopping;
    child->inherited = taken ? comm : NULL;
    child->split = MU_SPLIT_OVER;
    mu_ledger_wake(child->ledger);
    mu_ledger_unlock(child->ledger);
    mu_ledger_release(child->ledger);
    return taken;
}

void mu_split_deliver(mu_task *task, mu_nccl_comm *comm) {
    mu_gpu *parent = task->lane->gpu;
    if (task->use.child && !bequeath(task->use.child, comm) && comm)
        parent->nccl.ncclCommAbort(comm);
    parent->splits_pending--;
}

muster_status mu_lane_split(mu_lane *lane, mu_task *task) {
    mu_nccl_comm *comm = NULL;
    muster_status status = mu_comm_split(&lane->comm, task->use.color, task->use.key,
                                         mu_now() + lane->gpu->ledger->timeout_ns, &comm);
    mu_split_deliver(task, comm);
    return status;
}

/* ---- Forming ---- */

typedef struct profile {
    uint64_t device; /* equal where NCCL would see one GPU twice */
    int32_t nccl_version;
    uint16_t blocking;
    uint16_t inherited;
} profile;

static profile own_profile(mu_gpu *gpu) {
    const char *host_id = getenv("NCCL_HOSTID");
    uint64_t device = mu_hash_bytes(0, gpu->cuda.uuid, sizeof gpu->cuda.uuid);
    if (host_id)
        device = mu_hash_bytes(device, host_id, strlen(host_id));
    mu_ledger_lock(gpu->ledger);
    profile own = {device, gpu->nccl.version, gpu->nccl.blocking, gpu->inherited != NULL};
    mu_ledger_unlock(gpu->ledger);
    return own;
}

static muster_status refuse_other_nccl(const profile *profiles, int rank, int peer) {
    char storage[256];
    mu_text text = MU_TEXT(storage);
    const int ranks[] = {MU_MIN(rank, peer), MU_MAX(rank, peer)};
    for (int i = 0; i < 2; i++) {
        mu_text_add(&text, "%srank %d has ", i ? " and " : "", ranks[i]);
        mu_text_add_nccl_version(&text, profiles[ranks[i]].nccl_version);
        mu_text_add(&text, " in %s mode", profiles[ranks[i]].blocking ? "blocking" : "nonblocking");
    }
    return mu_error(MUSTER_ERR_MISMATCH, "%s; all ranks need the same NCCL and MUSTER_NCCL_MODE",
                    storage);
}

static bool nccl_can_share(const mu_gpu *gpu) {
    const char *sharing = getenv("NCCL_MULTI_RANK_GPU_ENABLE");
    return gpu->nccl.quirks->shares && (!sharing || !strcmp(sharing, "1"));
}

static muster_status refuse_sharing(const mu_gpu *gpu, int first, int second) {
    return mu_error(MUSTER_ERR_DEVICE,
                    "rank %d and rank %d are on the same GPU (cuda:%d), which this NCCL refuses; "
                    "give each its own, put the ranks of one GPU in a group of their own with "
                    "MUSTER_GPU_TRANSPORT unset, use NCCL 2.30.3 or later, or start them with "
                    "`muster run --share-gpu`",
                    first, second, gpu->cuda.ordinal);
}

static int compare_devices(const void *left, const void *right) {
    uint64_t a = ((const profile *)left)->device;
    uint64_t b = ((const profile *)right)->device;
    return (a > b) - (a < b);
}

/* Every rank's NCCL checks all pairs, so each needs the setting. Sorts the profiles. */
static muster_status allow_sharing(const mu_gpu *gpu, profile *profiles) {
    qsort(profiles, gpu->ledger->size, sizeof *profiles, compare_devices);
    for (int at = 1; at < gpu->ledger->size; at++) {
        if (profiles[at].device == profiles[at - 1].device)
            return mu_nccl_allow_sharing();
    }
    return MUSTER_OK;
}

static muster_status compare(const mu_gpu *gpu, const profile *profiles, bool *all_inherited) {
    int rank = gpu->ledger->rank;
    const profile *own = &profiles[rank];
    *all_inherited = true;
    for (int peer = 0; peer < gpu->ledger->size; peer++) {
        const profile *other = &profiles[peer];
        if (other->nccl_version != own->nccl_version || other->blocking != own->blocking)
            return refuse_other_nccl(profiles, rank, peer);
        if (peer != rank && other->device == own->device && !nccl_can_share(gpu))
            return refuse_sharing(gpu, MU_MIN(rank, peer), MU_MAX(rank, peer));
        *all_inherited &= other->inherited;
    }
    return MUSTER_OK;
}

static muster_status compare_profiles(mu_gpu *gpu, bool *all_inherited) {
    int size = gpu->ledger->size;
    profile own = own_profile(gpu);
    profile *profiles = calloc(size, sizeof *profiles);
    if (!profiles)
        return mu_out_of_memory();
    muster_status status =
        mu_health_all_gather(gpu->health, NULL, size, EXCHANGE(0), &own, sizeof own, profiles);
    if (status == MUSTER_OK)
        status = compare(gpu, profiles, all_inherited);
    if (status == MUSTER_OK && nccl_can_share(gpu))
        status = allow_sharing(gpu, profiles);
    free(profiles);
    return status;
}

/* Each root is the first of the ranks that NCCL assigns to it: even blocks, the larger first. */
static muster_status gather_ids(mu_gpu *gpu, int *roots) {
    int size = gpu->ledger->size;
    int count = gpu->id_count;
    bool is_root = false;
    for (int i = 0; i < count; i++) {
        roots[i] = i * (size / count) + MU_MIN(i, size % count);
        is_root |= roots[i] == gpu->ledger->rank;
    }
    if (is_root) {
        mu_nccl_id id;
        MU_TRY(MU_NCCL(&gpu->nccl, ncclGetUniqueId, &id));
        MU_TRY(
            mu_health_all_gather(gpu->health, roots, count, EXCHANGE(1), &id, sizeof id, gpu->ids));
    }
    return mu_health_broadcast(gpu->health, NULL, size, EXCHANGE(2), gpu->ids,
                               count * sizeof *gpu->ids);
}

static muster_status share_ids(mu_gpu *gpu) {
    bool scalable = gpu->nccl.quirks->scalable_init;
    gpu->id_count = scalable ? (gpu->ledger->size - 1) / mu_ranks_per_root + 1 : 1;
    gpu->ids = calloc(gpu->id_count, sizeof *gpu->ids);
    int *roots = calloc(gpu->id_count, sizeof *roots);
    muster_status status = gpu->ids && roots ? gather_ids(gpu, roots) : mu_out_of_memory();
    free(roots);
    return status;
}

static bool split_is_over(const void *arg) {
    const mu_gpu *gpu = arg;
    return gpu->split != MU_SPLIT_PENDING || gpu->stopping;
}

/* A child outlives its parent, so if the parent broke during the split, the child starts afresh. */
static muster_status agree(mu_gpu *gpu) {
    bool all_inherited = false;
    mu_cuda_relax(&gpu->cuda);
    MU_TRY(mu_ipc_form(gpu));
    if (gpu->ipc)
        return MUSTER_OK;
    MU_TRY(mu_cuda_reserve_streams(&gpu->cuda));
    MU_TRY(mu_gpu_need_nccl(gpu));
    mu_progress_until(gpu->ledger, split_is_over, gpu, MU_NEVER);
    MU_TRY(compare_profiles(gpu, &all_inherited));
    return all_inherited ? MUSTER_OK : share_ids(gpu);
}

static bool is_ready_or_stopping(const void *arg) {
    const mu_lane *lane = arg;
    return lane->state == MU_LANE_READY || lane->gpu->stopping;
}

muster_status mu_gpu_form(mu_gpu *gpu, const struct mu_segment *segment) {
    mu_ledger *ledger = gpu->ledger;
    mu_lane *lane = NULL;
    gpu->segment = segment;
    MU_TRY(mu_gpu_need_context(gpu));
    if (ledger->size > 1) {
        bool pushed = false;
        MU_TRY(mu_cuda_enter(&gpu->cuda, &pushed));
        muster_status status = agree(gpu);
        mu_cuda_leave(&gpu->cuda, pushed);
        MU_TRY(status);
    }
    MU_TRY(mu_lane_get(gpu, MU_LANE_COLLECTIVE, 0, &lane));
    mu_ledger_lock(ledger);
    gpu->agreed = true;
    MU_LIST_EACH(node, &gpu->lanes)
        mu_bell_ring_fenced(&MU_CONTAINER(node, mu_lane, link)->bell);
    mu_ledger_unlock(ledger);
    mu_health_subscribe(gpu->health, MU_TOPIC_GPU, on_message, gpu);
    mu_progress_until(ledger, is_ready_or_stopping, lane, MU_NEVER);
    mu_ledger_lock(ledger);
    mu_order_settle(&gpu->forming);
    mu_ledger_unlock(ledger);
    return mu_ledger_failure(ledger) == MUSTER_OK ? MUSTER_OK : mu_ledger_report(ledger, NULL);
}
