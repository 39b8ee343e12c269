/* From a task to NCCL's calls. */
#include "gpu/nccl/state.h"

#include "base/hash.h"

#define FP8_COMPUTE_MAJOR 9

/* ---- What NCCL can do ---- */

enum { NONE = -1 };

static const int nccl_types[MU_DTYPE_COUNT] = {
    [MUSTER_I8] = MU_NCCL_I8,         [MUSTER_U8] = MU_NCCL_U8,   [MUSTER_I16] = NONE,
    [MUSTER_I32] = MU_NCCL_I32,       [MUSTER_U32] = MU_NCCL_U32, [MUSTER_I64] = MU_NCCL_I64,
    [MUSTER_U64] = MU_NCCL_U64,       [MUSTER_F16] = MU_NCCL_F16, [MUSTER_BF16] = MU_NCCL_BF16,
    [MUSTER_F32] = MU_NCCL_F32,       [MUSTER_F64] = MU_NCCL_F64, [MUSTER_F8E4M3] = MU_NCCL_F8E4M3,
    [MUSTER_F8E5M2] = MU_NCCL_F8E5M2, [MUSTER_BOOL] = MU_NCCL_U8,
};

/* A bool is the byte 0 or 1, so OR is the maximum and AND the minimum. */
static const struct {
    int for_numbers;
    int for_bools;
} nccl_ops[MU_OP_COUNT] = {
    [MUSTER_SUM] = {MU_NCCL_SUM, MU_NCCL_MAX}, [MUSTER_PROD] = {MU_NCCL_PROD, MU_NCCL_MIN},
    [MUSTER_MIN] = {MU_NCCL_MIN, MU_NCCL_MIN}, [MUSTER_MAX] = {MU_NCCL_MAX, MU_NCCL_MAX},
    [MUSTER_AVG] = {MU_NCCL_AVG, NONE},        [MUSTER_BAND] = {NONE, MU_NCCL_MIN},
    [MUSTER_BOR] = {NONE, MU_NCCL_MAX},        [MUSTER_BXOR] = {NONE, NONE},
};

static int nccl_op(const mu_signature *signature) {
    return signature->dtype == MUSTER_BOOL ? nccl_ops[signature->op].for_bools
                                           : nccl_ops[signature->op].for_numbers;
}

static muster_status check_fp8(mu_gpu *gpu) {
    MU_TRY(mu_gpu_need_nccl(gpu));
    if (mu_nccl_of(gpu)->quirks.fp8 && gpu->cuda.compute_major >= FP8_COMPUTE_MAJOR)
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_UNSUPPORTED,
                    "reducing fp8 takes NCCL 2.24 and a GPU of compute capability 9.0");
}

muster_status mu_nccl_check_call(mu_gpu *gpu, const mu_signature *signature) {
    if (!mu_kinds[signature->kind].reduces)
        return MUSTER_OK;
    if (nccl_types[signature->dtype] == NONE || nccl_op(signature) == NONE)
        return mu_error(MUSTER_ERR_UNSUPPORTED,
                        "NCCL has no %s of %s; reduce in host memory (MUSTER_HOST_BUFFERS) instead",
                        muster_op_name(signature->op), mu_dtypes[signature->dtype].name);
    bool is_fp8 = signature->dtype == MUSTER_F8E4M3 || signature->dtype == MUSTER_F8E5M2;
    return is_fp8 && gpu->ledger->size > 1 ? check_fp8(gpu) : MUSTER_OK;
}

/* ---- Routes: hashes, never 0, that are equal for launches that use the same connections ---- */

/* NCCL picks an algorithm by size, and connects it on first use. Transfers need a connection to
 * each peer with a block, whatever its size. */
static uint64_t add_route(uint64_t hash, const mu_op *op) {
    mu_signature signature = op->signature;
    if (mu_kind_is_transfer(signature.kind))
        return mu_hash_word(mu_hash_word(hash, op->peer),
                            2 * signature.kind + (signature.count > 0));
    if (mu_is_made_of_transfers(signature.kind)) {
        signature.count = signature.count > 0;
        signature.digest = 0;
        for (int rank = 0; (signature.flags & MU_UNEVEN) && rank < op->ledger->size; rank++)
            hash = mu_hash_word(hash, 2 * (mu_op_in_block(op, rank).count > 0) +
                                          (mu_op_out_block(op, rank).count > 0));
    }
    return mu_hash_bytes(hash, &signature, sizeof signature);
}

void mu_nccl_find_route(mu_task *task) {
    uint64_t hash = 0;
    if (!task->lane->connection->has_routes)
        return;
    MU_EACH_ENTRY(entry, task->op)
        hash = add_route(hash, entry);
    task->use.nccl.route = hash | 1;
}

static uint64_t *slot_of_route(const mu_task *task) {
    return &task->lane->connection->routes[task->use.nccl.route / 2 % MU_ROUTE_COUNT];
}

bool mu_nccl_launches_at_once(const mu_task *task) {
    const mu_lane *lane = task->lane;
    for (; task && lane->connection->has_routes; task = mu_task_follower(task)) {
        if (*slot_of_route(task) != task->use.nccl.route)
            return false;
    }
    return !mu_lane_has_peers(lane) || !mu_comm_needs_own_thread(&lane->connection->comm);
}

/* ---- One operation ---- */

/* One operation's arguments in NCCL's terms. Data that is only moved goes as bytes, so every dtype
 * works. Empty blocks are left out, as both of their ends know them to be. */
typedef struct call {
    const mu_lane *lane;
    const mu_nccl *nccl;
    mu_nccl_comm *comm;
    mu_stream *stream;
    const mu_op *op;
    const char *in;
    size_t element;
    int reduction;
} call;

static muster_status send_block(const call *c, mu_block block, int peer) {
    if (block.count == 0)
        return MUSTER_OK;
    return MU_NCCL(c->nccl, ncclSend, c->in + block.start * c->element, block.count * c->element,
                   MU_NCCL_U8, peer, c->comm, c->stream);
}

static muster_status receive_block(const call *c, mu_block block, int peer) {
    if (block.count == 0)
        return MUSTER_OK;
    return MU_NCCL(c->nccl, ncclRecv, c->op->out + block.start * c->element,
                   block.count * c->element, MU_NCCL_U8, peer, c->comm, c->stream);
}

static muster_status exchange_with(const call *c, int peer) {
    MU_TRY(send_block(c, mu_block_sent_to(c->op, peer), peer));
    return receive_block(c, mu_block_received_from(c->op, peer), peer);
}

static muster_status broadcast_block(const call *c, mu_block block, int root) {
    if (block.count == 0)
        return MUSTER_OK;
    char *out = c->op->out + block.start * c->element;
    return MU_NCCL(c->nccl, ncclBroadcast, root == c->op->ledger->rank ? c->in : out, out,
                   block.count * c->element, MU_NCCL_U8, root, c->comm, c->stream);
}

static muster_status reduce_block(const call *c, mu_block block, int root) {
    const mu_signature *signature = &c->op->signature;
    if (block.count == 0)
        return MUSTER_OK;
    return MU_NCCL(c->nccl, ncclReduce, c->in + block.start * c->element,
                   root == c->op->ledger->rank ? c->op->out : NULL, block.count,
                   nccl_types[signature->dtype], c->reduction, root, c->comm, c->stream);
}

/* What NCCL has no single call for. */
static muster_status issue_for_each_rank(const call *c) {
    const mu_op *op = c->op;
    for (int rank = 0; rank < op->ledger->size; rank++) {
        if (op->signature.kind == MU_ALL_GATHER)
            MU_TRY(broadcast_block(c, mu_op_out_block(op, rank), rank));
        else if (op->signature.kind == MU_REDUCE_SCATTER)
            MU_TRY(reduce_block(c, mu_op_in_block(op, rank), rank));
        else
            MU_TRY(exchange_with(c, rank));
    }
    return MUSTER_OK;
}

static muster_status reduce_scatter(const call *c) {
    const mu_signature *signature = &c->op->signature;
    bool scales = signature->op == MUSTER_AVG || (signature->flags & MU_HAS_FACTOR);
    mu_averaging averaging = scales ? c->lane->connection->averaging : MU_AVERAGE_PLAINLY;
    if (averaging == MU_AVERAGE_BY_REDUCES)
        return issue_for_each_rank(c);
    if (averaging == MU_AVERAGE_WITHOUT_PAT)
        return MU_NCCL(c->nccl, ncclReduceScatterConfig, c->in, c->op->out, signature->count,
                       nccl_types[signature->dtype], c->reduction, c->comm, c->stream,
                       &mu_nccl_without_pat);
    return MU_NCCL(c->nccl, ncclReduceScatter, c->in, c->op->out, signature->count,
                   nccl_types[signature->dtype], c->reduction, c->comm, c->stream);
}

static muster_status issue_one(const call *c) {
    void *barrier_word = c->lane->scratch;
    int other_end = c->lane->connection->other_end;
    int peer = other_end == MU_NO_PAIR ? c->op->peer : other_end;
    const mu_signature *signature = &c->op->signature;
    mu_block whole = {0, signature->count};
    if (signature->kind == MU_BARRIER)
        return MU_NCCL(c->nccl, ncclAllReduce, barrier_word, barrier_word, 1, MU_NCCL_F32,
                       MU_NCCL_SUM, c->comm, c->stream);
    if ((signature->flags & MU_UNEVEN) || mu_is_made_of_transfers(signature->kind))
        return issue_for_each_rank(c);
    if (whole.count == 0)
        return MUSTER_OK;
    switch (signature->kind) {
    case MU_SEND:
        return send_block(c, whole, peer);
    case MU_RECV:
        return receive_block(c, whole, peer);
    case MU_BROADCAST:
        return broadcast_block(c, whole, signature->root);
    case MU_REDUCE:
        return reduce_block(c, whole, signature->root);
    case MU_ALL_REDUCE:
        return MU_NCCL(c->nccl, ncclAllReduce, c->in, c->op->out, whole.count,
                       nccl_types[signature->dtype], c->reduction, c->comm, c->stream);
    case MU_REDUCE_SCATTER:
        return reduce_scatter(c);
    default:
        return MU_NCCL(c->nccl, ncclAllGather, c->in, c->op->out, whole.count * c->element,
                       MU_NCCL_U8, c->comm, c->stream);
    }
}

/* NCCL copies an op as it takes a call, so the op need not last until the launch. */
static muster_status issue_with_factor(call *c) {
    const mu_device_part *device = &c->op->device;
    bool on_device = device->factor_is_on_device;
    MU_TRY(MU_NCCL(c->nccl, ncclRedOpCreatePreMulSum, &c->reduction,
                   on_device ? device->factor.address : &device->factor.bits,
                   nccl_types[c->op->signature.dtype],
                   on_device ? MU_NCCL_SCALAR_ON_DEVICE : MU_NCCL_SCALAR_ON_HOST, c->comm));
    muster_status status = issue_one(c);
    c->nccl->ncclRedOpDestroy(c->reduction, c->comm);
    return status;
}

/* ---- One launch: NCCL's groups, with the copies that they need ---- */

/* NCCL's transfers would overwrite blocks that have yet to leave, so an all-to-all in place sends
 * from a copy. Returns its size. */
static size_t staged_bytes(const mu_op *op) {
    return op->signature.kind == MU_ALL_TO_ALL && op->in == op->out ? mu_op_in_bytes(op) : 0;
}

typedef struct submission {
    mu_lane *lane;
    mu_stream *stream;
    mu_op *op;
    char *staging;
    const mu_op *alone; /* the one entry to issue; NULL: all that need not go alone */
} submission;

/* Before 2.28, a kernel can touch an illegal address if its group has both transfers and
 * collectives, or several transfers to oneself among others (NCCL issue 1021). */
static bool goes_alone(const submission *s, const mu_op *entry) {
    return mu_nccl_of(s->lane->gpu)->quirks.fragile_groups && entry != s->op &&
           mu_is_made_of_transfers(entry->signature.kind);
}

static muster_status issue_all(const void *arg, mu_nccl_comm *comm) {
    const submission *s = arg;
    size_t staged = 0;
    for (mu_op *entry = mu_first_entry(s->op); entry; entry = mu_next_in_launch(s->op, entry)) {
        size_t bytes = staged_bytes(entry);
        call c = {.lane = s->lane,
                  .nccl = mu_nccl_of(s->lane->gpu),
                  .comm = comm,
                  .stream = s->stream,
                  .op = entry,
                  .in = bytes ? s->staging + staged : entry->in,
                  .element = mu_op_element_size(entry),
                  .reduction = nccl_op(&entry->signature)};
        if (s->alone ? entry == s->alone : !goes_alone(s, entry))
            MU_TRY(entry->signature.flags & MU_HAS_FACTOR ? issue_with_factor(&c) : issue_one(&c));
        staged += bytes;
    }
    return MUSTER_OK;
}

/* Collectives go first, as they do within one of NCCL's kernels. */
static muster_status submit(submission *s) {
    MU_TRY(mu_comm_submit(&s->lane->connection->comm, issue_all, s));
    MU_EACH_ENTRY(entry, s->op) {
        s->alone = entry;
        if (goes_alone(s, entry))
            MU_TRY(mu_comm_submit(&s->lane->connection->comm, issue_all, s));
    }
    return MUSTER_OK;
}

static muster_status stage_and_submit(submission *s) {
    char *to = s->staging;
    MU_EACH_ENTRY(entry, s->op) {
        MU_TRY(mu_cuda_copy(&s->lane->gpu->cuda, to, entry->in, staged_bytes(entry), s->stream));
        to += staged_bytes(entry);
    }
    return submit(s);
}

static muster_status launch(mu_task *task, mu_stream *stream) {
    const mu_cuda *cuda = &task->lane->gpu->cuda;
    submission s = {.lane = task->lane, .stream = stream, .op = task->op};
    size_t bytes = 0;
    MU_EACH_ENTRY(entry, task->op)
        bytes += staged_bytes(entry);
    if (bytes == 0)
        return submit(&s);
    MU_TRY(MU_CUDA(cuda, cuMemAllocAsync, (void **)&s.staging, bytes, stream));
    muster_status status = stage_and_submit(&s);
    /* NCCL may yet put a failed launch on the stream, so its memory lasts as long as the lane. */
    if (status != MUSTER_OK && !task->use.graph) {
        task->lane->leftover = s.staging;
        return status;
    }
    int freed = cuda->cuMemFreeAsync(s.staging, stream);
    MU_TRY(status);
    return mu_cuda_check(cuda, "cuMemFreeAsync", freed);
}

/* Two ranks that each connect a send first get each other's handshake, and NCCL fails on that. */
static muster_status explain(const mu_task *task, muster_status status) {
    if (status != MU_SYMPTOM || task->lane->kind != MU_LANE_COLLECTIVE ||
        !mu_task_is_transfer(task))
        return status;
    return mu_error(status,
                    "%s; if rank %d began with a transfer that crosses this one, put them in one "
                    "batch, as the group has only one lane",
                    muster_last_error(), mu_ledger_job_rank(task->op->ledger, task->op->peer));
}

muster_status mu_nccl_launch(mu_task *task, mu_stream *stream) {
    MU_TRY(explain(task, launch(task, stream)));
    for (; task && task->lane->connection->has_routes; task = mu_task_follower(task))
        *slot_of_route(task) = task->use.nccl.route;
    return MUSTER_OK;
}
