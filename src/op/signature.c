#include "op/signature.h"

#include <inttypes.h>

const mu_dtype_info mu_dtypes[MU_DTYPE_COUNT] = {
    [MUSTER_I8] = {"i8", 1, false, 1},
    [MUSTER_U8] = {"u8", 1, false, 1},
    [MUSTER_I16] = {"i16", 2, false, 2},
    [MUSTER_I32] = {"i32", 4, false, 4},
    [MUSTER_U32] = {"u32", 4, false, 4},
    [MUSTER_I64] = {"i64", 8, false, 8},
    [MUSTER_U64] = {"u64", 8, false, 8},
    [MUSTER_F16] = {"f16", 2, true, 2},
    [MUSTER_BF16] = {"bf16", 2, true, 2},
    [MUSTER_F32] = {"f32", 4, true, 4},
    [MUSTER_F64] = {"f64", 8, true, 8},
    [MUSTER_F8E4M3] = {"f8e4m3", 1, true, 1},
    [MUSTER_F8E5M2] = {"f8e5m2", 1, true, 1},
    [MUSTER_BOOL] = {"bool", 1, false, 1},
    [MUSTER_I32_LOC] = {"i32_loc", sizeof(muster_i32_loc), false, _Alignof(muster_i32_loc)},
    [MUSTER_I64_LOC] = {"i64_loc", sizeof(muster_i64_loc), false, _Alignof(muster_i64_loc)},
    [MUSTER_F32_LOC] = {"f32_loc", sizeof(muster_f32_loc), true, _Alignof(muster_f32_loc)},
    [MUSTER_F64_LOC] = {"f64_loc", sizeof(muster_f64_loc), true, _Alignof(muster_f64_loc)},
};

size_t muster_dtype_size(muster_dtype dtype) {
    return (unsigned)dtype < MU_DTYPE_COUNT ? mu_dtypes[dtype].size : 0;
}

const char *muster_dtype_name(muster_dtype dtype) {
    return (unsigned)dtype < MU_DTYPE_COUNT ? mu_dtypes[dtype].name : NULL;
}

const char *muster_op_name(muster_op op) {
    static const char *const names[MU_OP_COUNT] = {"sum", "prod", "min", "max",
                                                   "avg", "band", "bor", "bxor"};
    return (unsigned)op < MU_OP_COUNT ? names[op] : NULL;
}

bool mu_signature_is_valid(const mu_signature *signature) {
    return signature->kind < MU_KIND_COUNT && signature->dtype < MU_DTYPE_COUNT &&
           signature->op < MU_OP_COUNT;
}

static void add_name(mu_text *text, const mu_signature *signature) {
    mu_text_add(text, "%s%s", mu_kinds[signature->kind].name,
                signature->flags & MU_UNEVEN ? "_v" : "");
}

void mu_text_add_call(mu_text *text, const mu_signature *signature, uint64_t sequence, int peer) {
    add_name(text, signature);
    if (sequence > 0)
        mu_text_add(text, " #%" PRIu64, sequence);
    if (!mu_kind_is_transfer(signature->kind))
        return;
    if (peer == MUSTER_ANY_RANK)
        mu_text_add(text, " from any rank");
    else
        mu_text_add(text, " %s rank %d", signature->kind == MU_SEND ? "to" : "from", peer);
    if (signature->tag == MUSTER_ANY_TAG)
        mu_text_add(text, " (any tag)");
    else if (mu_tag_is_private(signature->tag))
        mu_text_add(text, " (private tag %d)", mu_flip_private_tag(signature->tag));
    else if (signature->tag != 0)
        mu_text_add(text, " (tag %d)", signature->tag);
}

static bool kinds_differ(const mu_signature *a, const mu_signature *b) {
    bool are_transfers = mu_kind_is_transfer(a->kind) && mu_kind_is_transfer(b->kind);
    return !are_transfers && (a->kind != b->kind || ((a->flags ^ b->flags) & MU_UNEVEN));
}

static void add_data_difference(mu_text *text, const mu_signature *mine,
                                const mu_signature *other) {
    const char *dtype = mu_dtypes[mine->dtype].name;
    if (mu_kind_grows(mine->kind))
        mu_text_add(text, "%s %" PRIu64, mine->kind == MU_GROW ? "new_size" : "most", mine->count);
    else if (!(mine->flags & MU_UNEVEN))
        mu_text_add(text, "%" PRIu64 " x %s", mine->count, dtype);
    else if (mine->digest == other->digest)
        mu_text_add(text, "%s", dtype);
    else
        mu_text_add(text, "counts that total %" PRIu64 " x %s (checksum %04x)", mine->count, dtype,
                    (unsigned)(mine->digest & 0xffff));
}

static const char *describe_registration(const mu_signature *signature) {
    if (signature->flags & MU_REGISTERED_IN)
        return signature->flags & MU_REGISTERED_OUT ? "registered memory" : "a registered input";
    return signature->flags & MU_REGISTERED_OUT ? "a registered output" : "no registered memory";
}

/* Gives what goes before the next field. */
static const char *next_field(int *fields) {
    return (*fields)++ ? " and " : "passed ";
}

void mu_text_add_difference(mu_text *text, const mu_signature *mine, const mu_signature *other) {
    int fields = 0;
    if (kinds_differ(mine, other)) {
        mu_text_add(text, "called ");
        add_name(text, mine);
        return;
    }
    if (mine->count != other->count || mine->dtype != other->dtype ||
        ((mine->flags & MU_UNEVEN) && mine->digest != other->digest)) {
        mu_text_add(text, "%s", next_field(&fields));
        add_data_difference(text, mine, other);
    }
    if (mine->op != other->op)
        mu_text_add(text, "%sop %s", next_field(&fields), muster_op_name(mine->op));
    if ((mine->flags ^ other->flags) & MU_HAS_FACTOR)
        mu_text_add(text, "%s%s factor", next_field(&fields),
                    mine->flags & MU_HAS_FACTOR ? "a" : "no");
    if (mine->root != other->root)
        mu_text_add(text, "%s%s %d", next_field(&fields),
                    mu_kind_is_transfer(mine->kind) ? "tag" : "root", mine->root);
    if ((mine->flags ^ other->flags) & MU_ON_DEVICE)
        mu_text_add(text, "%s%s buffers", next_field(&fields),
                    mine->flags & MU_ON_DEVICE ? "device" : "host");
    if ((mine->flags ^ other->flags) & MU_REGISTERED)
        mu_text_add(text, "%s%s", next_field(&fields), describe_registration(mine));
    if (fields == 0 && (mine->flags & MU_REGISTERED))
        mu_text_add(text, "passed registered memory at offsets with checksum %04x",
                    (unsigned)(mine->digest & 0xffff));
    else if (fields == 0)
        mu_text_add(text, "%s", mine->digest ? "coalesced it with others" : "called it alone");
}
