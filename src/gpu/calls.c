#include "gpu/calls.h"

#include "base/hash.h"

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

muster_status mu_calls_check(const mu_signature *signature) {
    if (!mu_kinds[signature->kind].reduces ||
        (nccl_types[signature->dtype] != NONE && nccl_op(signature) != NONE))
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_UNSUPPORTED,
                    "NCCL has no %s of %s; reduce in host memory (MUSTER_HOST_BUFFERS) instead",
                    muster_op_name(signature->op), mu_dtypes[signature->dtype].name);
}

bool mu_calls_need_fp8(const mu_signature *signature) {
    return mu_kinds[signature->kind].reduces &&
           (signature->dtype == MUSTER_F8E4M3 || signature->dtype == MUSTER_F8E5M2);
}

/* NCCL picks an algorithm by size, and connects it on first use. Transfers need a connection to
 * each peer with a block, whatever its size. */
static uint64_t add_route(uint64_t hash, const mu_op *op) {
    mu_signature signature = op->signature;
    if (mu_kind_is_transfer(signature.kind))
        hash = mu_hash_word(hash, op->peer);
    if (mu_is_made_of_transfers(signature.kind)) {
        signature.count = signature.count > 0;
        signature.digest = 0;
        for (int rank = 0; (signature.flags & MU_UNEVEN) && rank < op->ledger->size; rank++)
            hash = mu_hash_word(hash, 2 * (mu_op_in_block(op, rank).count > 0) +
                                          (mu_op_out_block(op, rank).count > 0));
    }
    return mu_hash_bytes(hash, &signature, sizeof signature);
}

uint64_t mu_calls_route(mu_op *op) {
    uint64_t hash = 0;
    MU_EACH_ENTRY(entry, op)
        hash = add_route(hash, entry);
    return hash | 1;
}

/* One operation's arguments in NCCL's terms. Data that is only moved goes as bytes, so every dtype
 * works. Empty blocks are left out, as both of their ends know them to be. */
typedef struct call {
    const mu_launch *launch;
    const mu_nccl *nccl;
    mu_nccl_comm *comm;
    mu_stream *stream;
    const mu_op *op;
    const char *in;
    size_t element;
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

static mu_block only_block(mu_block block) {
    return (mu_block){0, block.count};
}

static muster_status exchange_with(const call *c, int peer) {
    const mu_op *op = c->op;
    int rank = op->ledger->rank;
    int root = op->signature.root;
    mu_block sent = mu_op_in_block(op, peer);
    mu_block received = mu_op_out_block(op, peer);
    if (op->signature.kind == MU_GATHER) {
        sent = peer == root ? only_block(mu_op_in_block(op, rank)) : (mu_block){0};
        received = rank == root ? received : (mu_block){0};
    } else if (op->signature.kind == MU_SCATTER) {
        sent = rank == root ? sent : (mu_block){0};
        received = peer == root ? only_block(mu_op_out_block(op, rank)) : (mu_block){0};
    }
    MU_TRY(send_block(c, sent, peer));
    return receive_block(c, received, peer);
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
                   nccl_types[signature->dtype], nccl_op(signature), root, c->comm, c->stream);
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
    mu_averaging averaging =
        signature->op == MUSTER_AVG ? c->launch->averaging : MU_AVERAGE_PLAINLY;
    if (averaging == MU_AVERAGE_BY_REDUCES)
        return issue_for_each_rank(c);
    if (averaging == MU_AVERAGE_WITHOUT_PAT)
        return MU_NCCL(c->nccl, ncclReduceScatterConfig, c->in, c->op->out, signature->count,
                       nccl_types[signature->dtype], MU_NCCL_AVG, c->comm, c->stream,
                       &mu_nccl_without_pat);
    return MU_NCCL(c->nccl, ncclReduceScatter, c->in, c->op->out, signature->count,
                   nccl_types[signature->dtype], nccl_op(signature), c->comm, c->stream);
}

static muster_status issue_one(const call *c) {
    void *barrier_word = c->launch->barrier_word;
    int peer = c->launch->other_end == MU_NO_PAIR ? c->op->peer : c->launch->other_end;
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
                       nccl_types[signature->dtype], nccl_op(signature), c->comm, c->stream);
    case MU_REDUCE_SCATTER:
        return reduce_scatter(c);
    default:
        return MU_NCCL(c->nccl, ncclAllGather, c->in, c->op->out, whole.count * c->element,
                       MU_NCCL_U8, c->comm, c->stream);
    }
}

muster_status mu_calls_issue(const mu_launch *launch, mu_nccl_comm *comm, const mu_op *op,
                             const char *in) {
    return issue_one(&(call){.launch = launch,
                             .nccl = launch->comm->nccl,
                             .comm = comm,
                             .stream = launch->stream,
                             .op = op,
                             .in = in,
                             .element = mu_op_element_size(op)});
}
