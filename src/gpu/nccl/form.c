/* The ranks compare their NCCLs, and agree on what their communicator is made from. */
#include "gpu/nccl/state.h"

#include "base/hash.h"
#include "base/log.h"
#include "gpu/check.h"

#include <stdlib.h>

int mu_ranks_per_root = 128;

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
    profile own = {device, mu_nccl_of(gpu)->version, mu_nccl_of(gpu)->blocking,
                   gpu->nccl->inherited != NULL};
    mu_ledger_unlock(gpu->ledger);
    return own;
}

static muster_status refuse_other_nccl(const mu_ledger *ledger, const profile *profiles, int peer) {
    char storage[256];
    mu_text text = MU_TEXT(storage);
    const int ranks[] = {MU_MIN(ledger->rank, peer), MU_MAX(ledger->rank, peer)};
    for (int i = 0; i < 2; i++) {
        mu_text_add(&text, "%srank %d has ", i ? " and " : "",
                    mu_ledger_job_rank(ledger, ranks[i]));
        mu_text_add_nccl_version(&text, profiles[ranks[i]].nccl_version);
        mu_text_add(&text, " in %s mode", profiles[ranks[i]].blocking ? "blocking" : "nonblocking");
    }
    return mu_error(MUSTER_ERR_MISMATCH, "%s; all ranks need the same NCCL and MUSTER_NCCL_MODE",
                    storage);
}

static bool nccl_can_share(const mu_gpu *gpu) {
    const char *sharing = getenv("NCCL_MULTI_RANK_GPU_ENABLE");
    return mu_nccl_of(gpu)->quirks.shares && (!sharing || !strcmp(sharing, "1"));
}

static muster_status refuse_sharing(const mu_gpu *gpu, int first, int second) {
    return mu_error(MUSTER_ERR_DEVICE,
                    "rank %d and rank %d are on the same GPU (cuda:%d), which this NCCL refuses; "
                    "give each its own, put the ranks of one GPU in a group of their own with "
                    "MUSTER_GPU_TRANSPORT unset, use NCCL 2.30.3 or later, or start them with "
                    "`muster run --share-gpu`",
                    mu_ledger_job_rank(gpu->ledger, first), mu_ledger_job_rank(gpu->ledger, second),
                    gpu->cuda.ordinal);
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
            return refuse_other_nccl(gpu->ledger, profiles, peer);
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
    muster_status status = mu_health_all_gather(
        gpu->health, NULL, size, MU_GPU_KEY(MU_SHARE_PROFILES), &own, sizeof own, profiles);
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
    int count = gpu->nccl->id_count;
    bool is_root = false;
    for (int i = 0; i < count; i++) {
        roots[i] = i * (size / count) + MU_MIN(i, size % count);
        is_root |= roots[i] == gpu->ledger->rank;
    }
    if (is_root) {
        mu_nccl_id id;
        MU_TRY(MU_NCCL(mu_nccl_of(gpu), ncclGetUniqueId, &id));
        MU_TRY(mu_health_all_gather(gpu->health, roots, count, MU_GPU_KEY(MU_SHARE_ROOT_IDS), &id,
                                    sizeof id, gpu->nccl->ids));
    }
    return mu_health_broadcast(gpu->health, NULL, size, MU_GPU_KEY(MU_SHARE_IDS), gpu->nccl->ids,
                               count * sizeof *gpu->nccl->ids);
}

muster_status mu_nccl_share_ids(mu_gpu *gpu) {
    free(gpu->nccl->ids);
    bool scalable = mu_nccl_of(gpu)->quirks.scalable_init;
    gpu->nccl->id_count = scalable ? (gpu->ledger->size - 1) / mu_ranks_per_root + 1 : 1;
    gpu->nccl->ids = calloc(gpu->nccl->id_count, sizeof *gpu->nccl->ids);
    int *roots = calloc(gpu->nccl->id_count, sizeof *roots);
    muster_status status = gpu->nccl->ids && roots ? gather_ids(gpu, roots) : mu_out_of_memory();
    free(roots);
    return status;
}

static bool split_is_over(const void *arg) {
    const mu_gpu *gpu = arg;
    return gpu->nccl->split != MU_SPLIT_PENDING || gpu->stopping;
}

/* A child outlives its parent, so if the parent broke during the split, the child starts afresh. */
muster_status mu_nccl_form(mu_gpu *gpu) {
    bool all_inherited = false;
    MU_TRY(mu_nccl_group_prepare(gpu));
    mu_progress_until(gpu->ledger, split_is_over, gpu, MU_NEVER);
    MU_TRY(compare_profiles(gpu, &all_inherited));
    MU_TRY(mu_check_form(gpu));
    return all_inherited ? MUSTER_OK : mu_nccl_share_ids(gpu);
}

static bool is_on(const char *variable) {
    const char *setting = getenv(variable);
    return setting && *setting && strcmp(setting, "0") != 0;
}

/* The variable overrides what muster asks for. */
static muster_status learn_of_shared_aborts(mu_gpu *gpu) {
    mu_votes shares;
    MU_TRY(mu_health_vote(gpu->health, MU_GPU_KEY(MU_SHARE_SETTINGS),
                          is_on("NCCL_COMM_SPLIT_SHARE_RESOURCES"), &shares));
    gpu->nccl->children_share_aborts = shares.first_yes >= 0;
    return MUSTER_OK;
}

static void warn_of_implicit_order(const mu_gpu *gpu) {
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    if (mu_nccl_of(gpu)->quirks.implicit_order && is_on("NCCL_LAUNCH_ORDER_IMPLICIT") &&
        !atomic_flag_test_and_set(&has_warned))
        mu_log(MUSTER_LOG_WARN,
               "rank %d has NCCL_LAUNCH_ORDER_IMPLICIT set, with which NCCL fails when two threads "
               "launch at once, as muster's lanes may; unset it",
               mu_ledger_own_job_rank(gpu->ledger));
}

/* NCCL puts its files of settings in the environment as it starts, so this comes afterwards. */
muster_status mu_nccl_heed_settings(mu_gpu *gpu) {
    warn_of_implicit_order(gpu);
    return learn_of_shared_aborts(gpu);
}
