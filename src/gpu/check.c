/* Keeps the ranks of one machine from launching kernels for calls that differ.
 *
 * Such kernels can finish, with garbage, before the host backend has compared the calls. Waiting
 * for that comparison would hold up every call. Instead, the first rank to launch a call leaves a
 * hash of it in shared memory, and the others launch only if theirs is the same. A rank whose hash
 * differs launches nothing, so the kernels wait until the host backend has failed the group.
 *
 * There is a ring of hashes for the collectives, and two for each sender and receiver: one for
 * their transfers, and one for their block of an all_to_all_v.
 *
 * Where a group has one lane, a pair's transfers share a connection with its blocks of gathers,
 * scatters and all-to-alls. If the two ranks put these in different orders, each call would get the
 * other's data. So blocks then take slots among the transfers, and a transfer's signature says how
 * many blocks came before it. */
#include "gpu/check.h"

#include "base/hash.h"
#include "host/shm/segment.h"

#include <stdlib.h>
#include <sys/mman.h>

/* A slot has the hash above the lap in which it was written. */
enum { RING_SLOTS = 256, LAP_BITS = 16 };
enum { FOR_TRANSFERS, FOR_BLOCKS, RINGS_PER_PAIR };
enum { OUTWARD, INWARD, DIRECTIONS };

/* Under the ledger's lock. */
typedef struct mu_check {
    _Atomic uint64_t *claims; /* the rings; NULL unless ranks share this machine */
    uint64_t collectives;     /* these two count the slots that this rank has claimed */
    uint64_t pairwise;
    struct pair_counts {
        uint64_t claimed;
        uint64_t blocks_queued;
    } pairs[][DIRECTIONS];
} mu_check;

muster_status mu_check_create(mu_gpu *gpu) {
    gpu->check = calloc(1, sizeof *gpu->check + gpu->ledger->size * sizeof *gpu->check->pairs);
    return gpu->check ? MUSTER_OK : mu_out_of_memory();
}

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
    gpu->check->claims = claims;
    return MUSTER_OK;
}

void mu_check_free(mu_gpu *gpu) {
    if (gpu->check && gpu->check->claims)
        munmap((void *)gpu->check->claims, claims_bytes(gpu->segment));
    free(gpu->check);
}

/* ---- The order of transfers and blocks ---- */

static int direction_of(const mu_op *transfer) {
    return transfer->signature.kind == MU_SEND ? OUTWARD : INWARD;
}

static bool shares_connections(const mu_gpu *gpu, const mu_op *entry) {
    return mu_is_made_of_transfers(entry->signature.kind) && mu_layout_has_one_lane(gpu->layout);
}

static bool has_block(const mu_op *entry, int peer, int direction) {
    mu_block block =
        direction == OUTWARD ? mu_block_sent_to(entry, peer) : mu_block_received_from(entry, peer);
    return block.count > 0 && peer != entry->ledger->rank;
}

void mu_check_sign(mu_task *task) {
    const mu_gpu *gpu = task->lane->gpu;
    MU_EACH_ENTRY(entry, task->op) {
        if (mu_kind_is_transfer(entry->signature.kind))
            entry->signature.digest =
                gpu->check->pairs[entry->peer][direction_of(entry)].blocks_queued;
        for (int peer = 0; shares_connections(gpu, entry) && peer < gpu->ledger->size; peer++) {
            for (int direction = 0; direction < DIRECTIONS; direction++)
                gpu->check->pairs[peer][direction].blocks_queued +=
                    has_block(entry, peer, direction);
        }
    }
}

/* The peer's collective may have taken the data of an earlier send, or sent its own to an earlier
 * receive. It must not pass its check before that transfer has. */
bool mu_check_may_compare(void *gpu, const mu_op *collective) {
    if (!shares_connections(gpu, collective))
        return true;
    MU_LIST_EACH(node, &collective->ledger->pending) {
        const mu_op *op = MU_CONTAINER(node, mu_op, in_ledger);
        if (op == collective)
            break;
        if (mu_op_on_device(op) && mu_kind_is_transfer(op->signature.kind) && !op->host.finished &&
            has_block(collective, op->peer, direction_of(op)))
            return false;
    }
    return true;
}

/* ---- Claims ---- */

/* In the order of how much they hold a launch back. A slot is reused by a rank that is a whole ring
 * ahead. That rank has made its call, so the host backend's answer is near. */
typedef enum answer { UNCLAIMED, SAME, REUSED, DIFFERENT } answer;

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
    return gpu->check->claims + (1 + RINGS_PER_PAIR * pair + use) * RING_SLOTS;
}

static answer claim_message(const mu_gpu *gpu, int peer, int direction, uint64_t hash) {
    int self = gpu->segment->index;
    int place = mu_segment_index_of(gpu->segment, peer);
    if (place < 0)
        return SAME;
    _Atomic uint64_t *ring = direction == OUTWARD ? pair_ring(gpu, FOR_TRANSFERS, self, place)
                                                  : pair_ring(gpu, FOR_TRANSFERS, place, self);
    return claim(ring, gpu->check->pairs[peer][direction].claimed++, hash);
}

static answer claim_transfer(const mu_gpu *gpu, const mu_op *op) {
    mu_signature signature = op->signature;
    signature.kind = MU_SEND;
    return claim_message(gpu, op->peer, direction_of(op),
                         mu_hash_bytes(0, &signature, sizeof signature));
}

static answer claim_among_transfers(const mu_gpu *gpu, const mu_op *entry) {
    answer worst = SAME;
    for (int place = 0; place < gpu->segment->count; place++) {
        int peer = gpu->segment->ranks[place];
        for (int direction = 0; direction < DIRECTIONS; direction++) {
            answer found = has_block(entry, peer, direction)
                               ? claim_message(gpu, peer, direction, entry->sequence)
                               : SAME;
            worst = MU_MAX(worst, found);
        }
    }
    return worst;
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
static answer claim_collective(const mu_gpu *gpu, mu_op *op) {
    uint64_t hash = mu_first_entry(op)->sequence;
    answer worst = is_pairwise(op) ? claim_blocks(gpu, op, gpu->check->pairwise++) : SAME;
    MU_EACH_ENTRY(entry, op) {
        hash = mu_hash_bytes(hash, &entry->signature, sizeof entry->signature);
        answer found = shares_connections(gpu, entry) ? claim_among_transfers(gpu, entry) : SAME;
        worst = MU_MAX(worst, found);
    }
    answer whole = claim(gpu->check->claims, gpu->check->collectives++, hash);
    return MU_MAX(whole, worst);
}

/* The host backend cannot overrule a difference: it passes an all_to_all_v on the rank that sends a
 * wrong block, and fails it only on the one that receives it. */
static bool allows(mu_task *task) {
    const mu_gpu *gpu = task->lane->gpu;
    if (task->use.claim == UNCLAIMED)
        task->use.claim = mu_task_is_transfer(task) ? claim_transfer(gpu, task->op)
                                                    : claim_collective(gpu, task->op);
    return task->use.claim == SAME || (task->use.claim == REUSED && mu_task_is_checked(task));
}

bool mu_check_allows(mu_task *task) {
    if (task->lane->kind == MU_LANE_SELF)
        return mu_task_is_checked(task);
    if (!task->lane->gpu->check->claims || !task->op)
        return true;
    while (task && allows(task))
        task = mu_task_follower(task);
    return !task;
}
