/* Keeps the ranks of one machine from launching kernels for calls that differ.
 *
 * Such kernels can finish, with garbage, before the host backend has compared the calls. Waiting
 * for that comparison would hold up every call. Instead, the first rank to launch a call leaves a
 * hash of it in shared memory, and the others launch only if theirs is the same. A rank whose hash
 * differs launches nothing, so the kernels wait until the host backend has failed the group.
 *
 * There is a ring of hashes for the collectives, and two for each sender and receiver: one for
 * their transfers, and one for their block of an all_to_all_v. */
#include "gpu/check.h"

#include "base/hash.h"
#include "host/shm/segment.h"

#include <sys/mman.h>

/* A slot has the hash above the lap in which it was written. */
enum { RING_SLOTS = 256, LAP_BITS = 16 };
enum { FOR_TRANSFERS, FOR_BLOCKS, RINGS_PER_PAIR };

static size_t claims_bytes(const mu_segment *segment) {
    size_t rings = 1 + RINGS_PER_PAIR * (size_t)segment->count * segment->count;
    return rings * RING_SLOTS * sizeof(uint64_t);
}

muster_status mu_check_form(mu_gpu *gpu) {
    void *claims = NULL;
    if (gpu->segment->count == 1)
        return MUSTER_OK;
    MU_TRY(mu_segment_share(gpu->segment, gpu->ledger, gpu->health, claims_bytes(gpu->segment),
                            &claims));
    gpu->claims = claims;
    return MUSTER_OK;
}

void mu_check_free(mu_gpu *gpu) {
    if (gpu->claims)
        munmap((void *)gpu->claims, claims_bytes(gpu->segment));
}

/* In the order of how much they hold a launch back. A slot is reused by a rank that is a whole ring
 * ahead. That rank has made its call, so the host backend's answer is near. */
typedef enum answer { SAME, REUSED, DIFFERENT } answer;

static answer claim(_Atomic uint64_t *ring, uint64_t index, uint64_t hash) {
    _Atomic uint64_t *slot = &ring[index % RING_SLOTS];
    uint16_t lap = (uint16_t)(index / RING_SLOTS + 1);
    uint64_t own = hash << LAP_BITS | lap;
    uint64_t found = *slot;
    while ((int16_t)(lap - (uint16_t)found) > 0) {
        if (atomic_compare_exchange_strong(slot, &found, own))
            return SAME;
    }
    if ((uint16_t)found != lap)
        return REUSED;
    return found == own ? SAME : DIFFERENT;
}

/* The ranks are named by their places on the machine. */
static _Atomic uint64_t *pair_ring(const mu_gpu *gpu, int use, int sender, int receiver) {
    size_t pair = (size_t)sender * gpu->segment->count + receiver;
    return gpu->claims + (1 + RINGS_PER_PAIR * pair + use) * RING_SLOTS;
}

static answer claim_transfer(const mu_gpu *gpu, const mu_op *op, uint64_t index) {
    int self = gpu->segment->index;
    int peer = mu_segment_index_of(gpu->segment, op->peer);
    bool sends = op->signature.kind == MU_SEND;
    mu_signature signature = op->signature;
    signature.kind = MU_SEND;
    if (peer < 0)
        return SAME;
    return claim(pair_ring(gpu, FOR_TRANSFERS, sends ? self : peer, sends ? peer : self), index,
                 mu_hash_bytes(0, &signature, sizeof signature));
}

static bool is_pairwise(const mu_op *op) {
    return op->signature.kind == MU_ALL_TO_ALL && (op->signature.flags & MU_UNEVEN);
}

static answer claim_blocks(const mu_gpu *gpu, const mu_op *op, uint64_t index) {
    const mu_segment *segment = gpu->segment;
    answer worst = SAME;
    for (int place = 0; place < segment->count; place++) {
        int peer = segment->ranks[place];
        answer sent = claim(pair_ring(gpu, FOR_BLOCKS, segment->index, place), index,
                            mu_hash_word(0, mu_op_in_block(op, peer).count));
        answer received = claim(pair_ring(gpu, FOR_BLOCKS, place, segment->index), index,
                                mu_hash_word(0, mu_op_out_block(op, peer).count));
        worst = MU_MAX(worst, MU_MAX(sent, received));
    }
    return worst;
}

/* The hash holds the call's number, which shows a rank that made an earlier call on the host. */
static answer claim_collective(const mu_lane *lane, mu_op *op) {
    uint64_t hash = mu_first_entry(op)->sequence;
    MU_EACH_ENTRY(entry, op)
        hash = mu_hash_bytes(hash, &entry->signature, sizeof entry->signature);
    answer whole = claim(lane->gpu->claims, lane->launched, hash);
    answer blocks = is_pairwise(op) ? claim_blocks(lane->gpu, op, lane->launched_pairwise) : SAME;
    return MU_MAX(whole, blocks);
}

/* The host backend cannot overrule a difference: it passes an all_to_all_v on the rank that sends a
 * wrong block, and fails it only on the one that receives it. */
static bool allows(answer found, const mu_task *task) {
    return found == SAME || (found == REUSED && mu_task_is_checked(task));
}

bool mu_check_allows(const mu_task *task) {
    const mu_lane *lane = task->lane;
    if (lane->kind == MU_LANE_SELF)
        return mu_task_is_checked(task);
    if (!lane->gpu->claims || !task->op)
        return true;
    if (lane->kind == MU_LANE_COLLECTIVE)
        return allows(claim_collective(lane, task->op), task);
    for (uint64_t index = lane->launched; task; task = mu_task_follower(task), index++) {
        if (!allows(claim_transfer(lane->gpu, task->op, index), task))
            return false;
    }
    return true;
}

void mu_check_count(mu_task *task) {
    task->lane->launched++;
    task->lane->launched_pairwise += is_pairwise(task->op);
}
