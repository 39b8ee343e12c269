#include "group/describe.h"

#include "base/clock.h"
#include "base/hash.h"
#include "base/log.h"
#include "group/mixed.h"

#include <stdlib.h>

/* No machine addresses more, and it keeps products of sizes from overflowing. */
#define MOST_BYTES (UINT64_C(1) << 55)

static bool receives(mu_kind kind) {
    return kind == MU_RECV || kind == MU_PEEK;
}

static muster_status read_call(const muster_group *group, const muster_call *call, mu_op *op) {
    mu_kind kind = op->signature.kind;
    MU_REFUSE_IF(call->flags & ~(MUSTER_HOST_BUFFERS | MUSTER_IN_STREAM | MUSTER_ACCEPT_FEWER |
                                 MUSTER_PRIVATE_TAG | MUSTER_FACTOR_ON_DEVICE),
                 "flags 0x%x hold an unknown one", call->flags);
    MU_REFUSE_IF(call->timeout_ms < 0, "timeout_ms is negative");
    MU_REFUSE_IF(call->tag != 0 && !mu_kind_is_transfer(kind),
                 "only a lone send or recv takes a tag");
    MU_REFUSE_IF(call->source && kind != MU_RECV, "only a lone recv takes a source");
    if (group->gpu && !(call->flags & MUSTER_HOST_BUFFERS))
        op->signature.flags |= MU_ON_DEVICE;
    else
        MU_TRY(mu_mixed_refuse(group, "host buffers"));
    MU_REFUSE_IF(call->stream && !mu_op_on_device(op), "host buffers take no stream");
    op->has_handle = call->work != NULL;
    op->device.in_stream = call->flags & MUSTER_IN_STREAM;
    MU_REFUSE_IF(op->device.in_stream && !(op->has_handle && mu_op_on_device(op)),
                 "MUSTER_IN_STREAM is for device memory, with a work handle");
    op->accepts_fewer = call->flags & MUSTER_ACCEPT_FEWER;
    MU_REFUSE_IF(op->accepts_fewer && (kind != MU_RECV || mu_op_on_device(op)),
                 "MUSTER_ACCEPT_FEWER is for a lone recv into host memory");
    MU_REFUSE_IF(call->envelope && (!receives(kind) || mu_op_on_device(op)),
                 "only a lone recv into host memory takes an envelope");
    op->envelope = call->envelope;
    op->source = call->source;
    op->stream = call->stream;
    op->timeout_ns = call->timeout_ms ? mu_ms_to_ns(call->timeout_ms) : group->ledger.timeout_ns;
    return MUSTER_OK;
}

static muster_status read_ranks(const mu_arguments *arguments, mu_op *op) {
    int size = op->ledger->size;
    bool from_any = receives(op->signature.kind) && arguments->rank == MUSTER_ANY_RANK;
    bool any_tag = receives(op->signature.kind) && arguments->tag == MUSTER_ANY_TAG;
    MU_REFUSE_IF(!from_any && (arguments->rank < 0 || arguments->rank >= size),
                 "the %s is rank %d, but the group has ranks 0 to %d",
                 mu_kind_is_transfer(op->signature.kind) ? "peer" : "root", arguments->rank,
                 size - 1);
    MU_REFUSE_IF(arguments->tag < 0 && !any_tag, "tag %d is negative", arguments->tag);
    if (MU_UNLIKELY(from_any && mu_op_on_device(op)))
        return mu_error(MUSTER_ERR_UNSUPPORTED,
                        "a GPU cannot receive from any rank; name the peer, or use host buffers");
    if (MU_UNLIKELY(any_tag && mu_op_on_device(op)))
        return mu_error(MUSTER_ERR_UNSUPPORTED,
                        "a GPU cannot receive with any tag; name it, or use host buffers");
    if (mu_kind_is_transfer(op->signature.kind)) {
        op->peer = arguments->rank;
        op->signature.tag = arguments->tag;
    } else {
        op->signature.root = arguments->rank;
    }
    return MUSTER_OK;
}

/* A batch itself has no tag, but its entries do. */
static MU_NEVER_INLINE muster_status make_tag_private(mu_op *op) {
    mu_signature *signature = &op->signature;
    if (signature->kind == MU_BATCH)
        return MUSTER_OK;
    MU_REFUSE_IF(!mu_kind_is_transfer(signature->kind) || mu_op_on_device(op),
                 "MUSTER_PRIVATE_TAG is for transfers of host memory");
    MU_REFUSE_IF(signature->tag == MUSTER_ANY_TAG || signature->tag == INT32_MAX,
                 "private tag %d is not from 0 to %d", signature->tag, INT32_MAX - 1);
    signature->tag = mu_flip_private_tag(signature->tag);
    return MUSTER_OK;
}

static bool applies(mu_kind kind, muster_dtype dtype, muster_op reduction) {
    if (mu_dtype_is_located(dtype))
        return !mu_kinds[kind].reduces || reduction == MUSTER_MIN || reduction == MUSTER_MAX;
    return !(reduction == MUSTER_AVG && dtype == MUSTER_BOOL) &&
           !(reduction >= MUSTER_BAND && mu_dtypes[dtype].floating);
}

static muster_status read_type(const mu_arguments *arguments, mu_op *op) {
    mu_kind kind = op->signature.kind;
    muster_dtype dtype = arguments->dtype;
    muster_op reduction = arguments->op;
    MU_REFUSE_IF((unsigned)dtype >= MU_DTYPE_COUNT, "dtype %d is no muster_dtype", (int)dtype);
    MU_REFUSE_IF((unsigned)reduction >= MU_OP_COUNT, "op %d is no muster_op", (int)reduction);
    MU_REFUSE_IF(!applies(kind, dtype, reduction), "op %s does not apply to %s",
                 muster_op_name(reduction), mu_dtypes[dtype].name);
    MU_REFUSE_IF(mu_kind_scans(kind) && reduction == MUSTER_AVG, "op avg does not apply to a scan");
    if (MU_UNLIKELY(mu_op_on_device(op) && (mu_kind_scans(kind) || mu_dtype_is_located(dtype))))
        return mu_error(MUSTER_ERR_UNSUPPORTED, "a GPU has no %s; use host buffers",
                        mu_kind_scans(kind) ? mu_kinds[kind].name : mu_dtypes[dtype].name);
    op->signature.dtype = (uint8_t)dtype;
    op->signature.op = (uint8_t)reduction;
    return MUSTER_OK;
}

static MU_NEVER_INLINE muster_status read_factor(const muster_call *call, mu_op *op) {
    mu_signature *signature = &op->signature;
    const mu_dtype_info *dtype = &mu_dtypes[signature->dtype];
    MU_REFUSE_IF(!call->factor, "MUSTER_FACTOR_ON_DEVICE needs a factor");
    MU_REFUSE_IF(!mu_kinds[signature->kind].reduces || signature->op != MUSTER_SUM ||
                     !dtype->floating,
                 "only a lone sum of floats takes a factor");
    MU_REFUSE_IF((uintptr_t)call->factor % dtype->alignment, "the factor is not aligned for %s",
                 dtype->name);
    if (!mu_op_on_device(op))
        return mu_refuse_factor();
    signature->flags |= MU_HAS_FACTOR;
    op->device.factor_is_on_device = call->flags & MUSTER_FACTOR_ON_DEVICE;
    if (op->device.factor_is_on_device)
        op->device.factor.address = call->factor;
    else
        memcpy(&op->device.factor.bits, call->factor, dtype->size);
    return MUSTER_OK;
}

static muster_status add_up(const size_t *counts, size_t *starts, const mu_op *op) {
    starts[0] = 0;
    for (int rank = 0; rank < op->ledger->size; rank++) {
        MU_REFUSE_IF(counts[rank] > MOST_BYTES / mu_op_element_size(op) - starts[rank],
                     "the count for rank %d, %zu, is too large", rank, counts[rank]);
        starts[rank + 1] = starts[rank] + counts[rank];
    }
    return MUSTER_OK;
}

static MU_NEVER_INLINE muster_status read_counts(const mu_arguments *arguments, mu_op *op) {
    int size = op->ledger->size;
    int rank = op->ledger->rank;
    bool pairwise = op->signature.kind == MU_ALL_TO_ALL;
    MU_REFUSE_IF(!arguments->in_counts || (pairwise && !arguments->out_counts),
                 "the counts are NULL");
    MU_REFUSE_IF(pairwise && arguments->in_counts[rank] != arguments->out_counts[rank],
                 "rank %d sends itself %zu elements, but expects %zu", rank,
                 arguments->in_counts[rank], arguments->out_counts[rank]);
    op->signature.flags |= MU_UNEVEN;
    size_t arrays = 1 + pairwise + 2 * arguments->is_list;
    op->in_starts = op->out_starts = malloc(arrays * (size + 1) * sizeof(size_t));
    if (!op->in_starts)
        return mu_ledger_fail_here(op->ledger, mu_out_of_memory());
    MU_TRY(add_up(arguments->in_counts, op->in_starts, op));
    if (pairwise) {
        op->out_starts = op->in_starts + size + 1;
        return add_up(arguments->out_counts, op->out_starts, op);
    }
    op->signature.count = op->in_starts[size];
    op->signature.digest = mu_hash_bytes(0, arguments->in_counts, size * sizeof(size_t));
    return MUSTER_OK;
}

static muster_status read_count(const mu_arguments *arguments, bool per_rank, mu_op *op) {
    size_t bytes = 0;
    MU_REFUSE_IF(__builtin_mul_overflow(arguments->count,
                                        mu_op_element_size(op) * (per_rank ? op->ledger->size : 1),
                                        &bytes) ||
                     bytes > MOST_BYTES,
                 "count %zu is too large", arguments->count);
    op->signature.count = arguments->count;
    return MUSTER_OK;
}

static bool is_in_place(const mu_op *op) {
    const mu_kind_info *kind = &mu_kinds[op->signature.kind];
    size_t starts_bytes = (op->ledger->size + 1) * sizeof(size_t);
    if (kind->in.shape == kind->out.shape)
        return op->in == op->out && (op->in_starts == op->out_starts ||
                                     !memcmp(op->in_starts, op->out_starts, starts_bytes));
    const char *whole = kind->in.shape == MU_BLOCK_PER_RANK ? op->in : op->out;
    const char *block = kind->in.shape == MU_BLOCK_PER_RANK ? op->out : op->in;
    if (block == whole + mu_op_in_block(op, op->ledger->rank).start * mu_op_element_size(op))
        return true;
    /* The host moves equal blocks in step, so there the lone block may also be the first. */
    return block == whole && !op->in_starts && !mu_op_on_device(op);
}

static muster_status read_buffers(const mu_arguments *arguments, mu_op *op) {
    size_t in_bytes = mu_op_in_bytes(op);
    size_t out_bytes = mu_op_out_bytes(op);
    op->in = in_bytes ? arguments->in : NULL;
    op->out = out_bytes ? arguments->out : NULL;
    op->bytes = MU_MAX(in_bytes, out_bytes);
    uintptr_t in = (uintptr_t)op->in;
    uintptr_t out = (uintptr_t)op->out;
    MU_REFUSE_IF(in_bytes && !in, "the input buffer is NULL");
    MU_REFUSE_IF(out_bytes && !out, "the output buffer is NULL");
    MU_REFUSE_IF((in | out) & (mu_dtypes[op->signature.dtype].alignment - 1),
                 "a buffer is not aligned for %s", mu_dtypes[op->signature.dtype].name);
    MU_REFUSE_IF(in < out + out_bytes && out < in + in_bytes && !is_in_place(op),
                 "the input and output overlap, and not in the way of an in-place call");
    return MUSTER_OK;
}

static muster_status read_all(muster_group *group, const mu_arguments *arguments,
                              const muster_call *call, mu_kind kind, mu_op *op) {
    op->signature.kind = (uint8_t)kind;
    MU_TRY(read_call(group, call, op));
    MU_TRY(read_ranks(arguments, op));
    if (MU_UNLIKELY(call->flags & MUSTER_PRIVATE_TAG))
        MU_TRY(make_tag_private(op));
    MU_TRY(read_type(arguments, op));
    if (MU_UNLIKELY(call->factor || (call->flags & MUSTER_FACTOR_ON_DEVICE)))
        MU_TRY(read_factor(call, op));
    bool has_block_per_rank = mu_kinds[kind].in.shape == MU_BLOCK_PER_RANK ||
                              mu_kinds[kind].out.shape == MU_BLOCK_PER_RANK;
    MU_TRY(has_block_per_rank && arguments->uneven ? read_counts(arguments, op)
                                                   : read_count(arguments, has_block_per_rank, op));
    MU_TRY(kind == MU_ALL_TO_ALL && arguments->is_list ? mu_read_block_lists(arguments, op)
                                                       : read_buffers(arguments, op));
    return MU_UNLIKELY(group->traits.checks_nan) ? mu_refuse_nan(group, op) : MUSTER_OK;
}

/* The calls whose latency matters most each get a copy of the checks, without those that their kind
 * has no use for. */
static __attribute__((flatten)) muster_status read_by_kind(muster_group *group,
                                                           const mu_arguments *arguments,
                                                           const muster_call *call, mu_op *op) {
    if (arguments->kind == MU_SEND)
        return read_all(group, arguments, call, MU_SEND, op);
    if (arguments->kind == MU_RECV)
        return read_all(group, arguments, call, MU_RECV, op);
    if (arguments->kind == MU_ALL_REDUCE)
        return read_all(group, arguments, call, MU_ALL_REDUCE, op);
    if (arguments->kind == MU_BROADCAST)
        return read_all(group, arguments, call, MU_BROADCAST, op);
    return read_all(group, arguments, call, arguments->kind, op);
}

muster_status mu_describe(muster_group *group, const mu_arguments *arguments,
                          const muster_call *call, mu_op *op) {
    /* libc zeroes with vector stores, where the compiler's own string instruction takes 20 ns. */
    explicit_bzero(op, sizeof *op);
    op->ledger = &group->ledger;
    muster_status status = read_by_kind(group, arguments, call, op);
    if (MU_LIKELY(status == MUSTER_OK))
        return MUSTER_OK;
    free(op->in_starts);
    if (status >= MUSTER_ERR_MISMATCH)
        return status;
    mu_error_set("%s%s on group %s, rank %d: %s", mu_kinds[arguments->kind].name,
                 arguments->is_list  ? "_list"
                 : arguments->uneven ? "_v"
                                     : "",
                 group->ledger.label, mu_ledger_own_job_rank(&group->ledger), muster_last_error());
    mu_log(MUSTER_LOG_DEBUG, "refused: %s", muster_last_error());
    return status;
}
