/* Forming: the ranks agree on a transport and, for NCCL, on what their communicator is made from.
 */
#include "gpu/backend.h"

#include "base/hash.h"
#include "gpu/ipc/ipc.h"
#include "op/progress.h"
#include "store/torch_job.h"

#include <stdlib.h>

int mu_ranks_per_root = 128;

#define EXCHANGE(step) (MU_KEY_GPU | (uint64_t)(step) << 56)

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
    return gpu->nccl.quirks.shares && (!sharing || !strcmp(sharing, "1"));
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
    bool scalable = gpu->nccl.quirks.scalable_init;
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

static muster_status prepare_for_nccl(mu_gpu *gpu) {
    MU_TRY(mu_cuda_reserve_streams(&gpu->cuda, (int)gpu->ledger->settings.gpu_streams));
    return mu_gpu_need_nccl(gpu);
}

/* A child outlives its parent, so if the parent broke during the split, the child starts afresh. */
static muster_status agree(mu_gpu *gpu) {
    bool all_inherited = false;
    if (gpu->ledger->size == 1)
        return MUSTER_OK;
    MU_TRY(mu_ipc_form(gpu));
    if (gpu->ipc)
        return MUSTER_OK;
    MU_TRY(prepare_for_nccl(gpu));
    mu_progress_until(gpu->ledger, split_is_over, gpu, MU_NEVER);
    MU_TRY(compare_profiles(gpu, &all_inherited));
    MU_TRY(mu_precheck_form(gpu));
    return all_inherited ? MUSTER_OK : share_ids(gpu);
}

static muster_status in_context(mu_gpu *gpu, muster_status (*step)(mu_gpu *)) {
    bool pushed = false;
    MU_TRY(mu_gpu_need_context(gpu));
    MU_TRY(mu_cuda_enter(&gpu->cuda, &pushed));
    mu_cuda_relax(&gpu->cuda);
    muster_status status = step(gpu);
    mu_cuda_leave(&gpu->cuda, pushed);
    return status;
}

static bool is_ready_or_stopping(const void *arg) {
    const mu_lane *lane = arg;
    return lane->state == MU_LANE_READY || lane->gpu->stopping;
}

static muster_status connect_lanes(mu_gpu *gpu) {
    mu_ledger *ledger = gpu->ledger;
    mu_lane *lane = NULL;
    if (gpu->layout->connects_at_once)
        MU_TRY(mu_lane_get(gpu, MU_LANE_COLLECTIVE, 0, &lane));
    mu_ledger_lock(ledger);
    gpu->agreed = true;
    MU_LIST_EACH(node, &gpu->lanes)
        mu_lane_wake(MU_CONTAINER(node, mu_lane, link));
    mu_ledger_unlock(ledger);
    if (gpu->layout->on_message)
        mu_health_subscribe(gpu->health, MU_TOPIC_GPU, gpu->layout->on_message, gpu);
    if (lane)
        mu_progress_until(ledger, is_ready_or_stopping, lane, MU_NEVER);
    mu_ledger_lock(ledger);
    mu_order_settle(&gpu->forming);
    mu_ledger_unlock(ledger);
    return mu_ledger_failure(ledger) == MUSTER_OK ? MUSTER_OK : mu_ledger_report(ledger, NULL);
}

/* The variable overrides what muster asks for. NCCL puts its files of settings in the environment
 * as it starts, so this is asked afterwards. */
static muster_status learn_of_shared_aborts(mu_gpu *gpu) {
    int size = gpu->ledger->size;
    const char *setting = getenv("NCCL_COMM_SPLIT_SHARE_RESOURCES");
    char own = setting && *setting && strcmp(setting, "0") != 0;
    char *all = malloc(size);
    if (!all)
        return mu_out_of_memory();
    muster_status status = mu_health_all_gather(gpu->health, NULL, size, EXCHANGE(3), &own, 1, all);
    gpu->children_share_aborts = status == MUSTER_OK && memchr(all, 1, size);
    free(all);
    return status;
}

muster_status mu_gpu_form(mu_gpu *gpu, const struct mu_segment *segment) {
    gpu->segment = segment;
    MU_TRY(in_context(gpu, agree));
    MU_TRY(connect_lanes(gpu));
    return gpu->ledger->size > 1 && !gpu->ipc ? learn_of_shared_aborts(gpu) : MUSTER_OK;
}

muster_status mu_gpu_form_mixed(mu_gpu *gpu, mu_rendezvous *rendezvous, mu_patience patience) {
    MU_TRY(mu_torch_job_check_in(rendezvous, patience));
    MU_TRY(in_context(gpu, prepare_for_nccl));
    gpu->rendezvous = mu_rendezvous_retain(rendezvous);
    return connect_lanes(gpu);
}
