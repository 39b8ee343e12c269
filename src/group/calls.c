/* The transfers and collectives of the API. Each only names its arguments. */
#include "group/mixed.h"
#include "group/post.h"

#define POST(...) mu_post(group, &(mu_arguments){.dtype = dtype, __VA_ARGS__}, call)

static int tag_of(const muster_call *call) {
    bool has_tag = call && (call->size == 0 || call->size > offsetof(muster_call, tag));
    return has_tag ? call->tag : 0;
}

muster_status muster_send(muster_group *group, const void *data, size_t count, muster_dtype dtype,
                          int peer, const muster_call *call) {
    return POST(.kind = MU_SEND, .in = data, .count = count, .rank = peer, .tag = tag_of(call));
}

muster_status muster_recv(muster_group *group, void *data, size_t count, muster_dtype dtype,
                          int peer, const muster_call *call) {
    return POST(.kind = MU_RECV, .out = data, .count = count, .rank = peer, .tag = tag_of(call));
}

muster_status muster_barrier(muster_group *group, const muster_call *call) {
    return mu_post(group, &(mu_arguments){.kind = MU_BARRIER}, call);
}

muster_status muster_broadcast(muster_group *group, void *data, size_t count, muster_dtype dtype,
                               int root, const muster_call *call) {
    return POST(.kind = MU_BROADCAST, .in = data, .out = data, .count = count, .rank = root);
}

muster_status muster_all_reduce(muster_group *group, const void *in, void *out, size_t count,
                                muster_dtype dtype, muster_op op, const muster_call *call) {
    return POST(.kind = MU_ALL_REDUCE, .in = in, .out = out, .count = count, .op = op);
}

muster_status muster_reduce(muster_group *group, const void *in, void *out, size_t count,
                            muster_dtype dtype, muster_op op, int root, const muster_call *call) {
    return POST(.kind = MU_REDUCE, .in = in, .out = out, .count = count, .op = op, .rank = root);
}

muster_status muster_reduce_scatter(muster_group *group, const void *in, void *out, size_t count,
                                    muster_dtype dtype, muster_op op, const muster_call *call) {
    return POST(.kind = MU_REDUCE_SCATTER, .in = in, .out = out, .count = count, .op = op);
}

muster_status muster_scan(muster_group *group, const void *in, void *out, size_t count,
                          muster_dtype dtype, muster_op op, const muster_call *call) {
    return POST(.kind = MU_SCAN, .in = in, .out = out, .count = count, .op = op);
}

muster_status muster_exclusive_scan(muster_group *group, const void *in, void *out, size_t count,
                                    muster_dtype dtype, muster_op op, const muster_call *call) {
    return POST(.kind = MU_EXCLUSIVE_SCAN, .in = in, .out = out, .count = count, .op = op);
}

muster_status muster_all_gather(muster_group *group, const void *in, void *out, size_t count,
                                muster_dtype dtype, const muster_call *call) {
    return POST(.kind = MU_ALL_GATHER, .in = in, .out = out, .count = count);
}

muster_status muster_gather(muster_group *group, const void *in, void *out, size_t count,
                            muster_dtype dtype, int root, const muster_call *call) {
    return POST(.kind = MU_GATHER, .in = in, .out = out, .count = count, .rank = root);
}

muster_status muster_scatter(muster_group *group, const void *in, void *out, size_t count,
                             muster_dtype dtype, int root, const muster_call *call) {
    return POST(.kind = MU_SCATTER, .in = in, .out = out, .count = count, .rank = root);
}

muster_status muster_all_to_all(muster_group *group, const void *in, void *out, size_t count,
                                muster_dtype dtype, const muster_call *call) {
    return POST(.kind = MU_ALL_TO_ALL, .in = in, .out = out, .count = count);
}

#define POST_UNEVEN(...) POST(.uneven = true, .in = in, .out = out, __VA_ARGS__)

muster_status muster_reduce_scatter_v(muster_group *group, const void *in, void *out,
                                      const size_t *counts, muster_dtype dtype, muster_op op,
                                      const muster_call *call) {
    return POST_UNEVEN(.kind = MU_REDUCE_SCATTER, .in_counts = counts, .op = op);
}

muster_status muster_all_gather_v(muster_group *group, const void *in, void *out,
                                  const size_t *counts, muster_dtype dtype,
                                  const muster_call *call) {
    return POST_UNEVEN(.kind = MU_ALL_GATHER, .in_counts = counts);
}

muster_status muster_gather_v(muster_group *group, const void *in, void *out, const size_t *counts,
                              muster_dtype dtype, int root, const muster_call *call) {
    return POST_UNEVEN(.kind = MU_GATHER, .in_counts = counts, .rank = root);
}

muster_status muster_scatter_v(muster_group *group, const void *in, void *out, const size_t *counts,
                               muster_dtype dtype, int root, const muster_call *call) {
    return POST_UNEVEN(.kind = MU_SCATTER, .in_counts = counts, .rank = root);
}

muster_status muster_all_to_all_v(muster_group *group, const void *in, const size_t *in_counts,
                                  void *out, const size_t *out_counts, muster_dtype dtype,
                                  const muster_call *call) {
    return POST_UNEVEN(.kind = MU_ALL_TO_ALL, .in_counts = in_counts, .out_counts = out_counts);
}

muster_status muster_all_to_all_list(muster_group *group, const void *const *in,
                                     const size_t *in_counts, void *const *out,
                                     const size_t *out_counts, muster_dtype dtype,
                                     const muster_call *call) {
    return POST(.kind = MU_ALL_TO_ALL, .uneven = true, .is_list = true, .in = (const void *)in,
                .out = (void *)out, .in_counts = in_counts, .out_counts = out_counts);
}

static muster_status read_transfer(const void *entries, size_t index, mu_arguments *arguments) {
    const muster_transfer *transfer = (const muster_transfer *)entries + index;
    if (transfer->direction != MUSTER_SEND && transfer->direction != MUSTER_RECV)
        return mu_error(MUSTER_ERR_INVALID, "direction %d is neither MUSTER_SEND nor MUSTER_RECV",
                        (int)transfer->direction);
    *arguments = (mu_arguments){.kind = transfer->direction == MUSTER_SEND ? MU_SEND : MU_RECV,
                                .dtype = transfer->dtype,
                                .rank = transfer->peer,
                                .tag = transfer->tag,
                                .in = transfer->data,
                                .out = transfer->data,
                                .count = transfer->count};
    return MUSTER_OK;
}

muster_status muster_batch(muster_group *group, const muster_transfer *transfers, size_t length,
                           const muster_call *call) {
    return mu_post_list(group, &(mu_list_call){MU_BATCH, transfers, length, read_transfer}, call);
}

static muster_status read_collective(const void *entries, size_t index, mu_arguments *arguments) {
    static const mu_kind kinds[] = {
        [MUSTER_BROADCAST] = MU_BROADCAST,   [MUSTER_ALL_REDUCE] = MU_ALL_REDUCE,
        [MUSTER_REDUCE] = MU_REDUCE,         [MUSTER_REDUCE_SCATTER] = MU_REDUCE_SCATTER,
        [MUSTER_ALL_GATHER] = MU_ALL_GATHER, [MUSTER_GATHER] = MU_GATHER,
        [MUSTER_SCATTER] = MU_SCATTER,       [MUSTER_ALL_TO_ALL] = MU_ALL_TO_ALL};
    const muster_collective *entry = (const muster_collective *)entries + index;
    if ((unsigned)entry->kind >= MU_LENGTH(kinds))
        return mu_error(MUSTER_ERR_INVALID, "kind %d is no collective", (int)entry->kind);
    mu_kind kind = kinds[entry->kind];
    if (kind == MU_BROADCAST && entry->count > 0 && entry->in && entry->in != entry->out)
        return mu_error(MUSTER_ERR_INVALID,
                        "a broadcast's data is `out`, and it takes no other `in`");
    *arguments = (mu_arguments){.kind = kind,
                                .dtype = entry->dtype,
                                .op = mu_kinds[kind].reduces ? entry->op : MUSTER_SUM,
                                .rank = mu_kind_is_rooted(kind) ? entry->root : 0,
                                .in = kind == MU_BROADCAST ? entry->out : entry->in,
                                .out = entry->out,
                                .count = entry->count};
    return MUSTER_OK;
}

muster_status muster_coalesce(muster_group *group, const muster_collective *collectives,
                              size_t length, const muster_call *call) {
    return mu_post_list(group, &(mu_list_call){MU_COALESCE, collectives, length, read_collective},
                        call);
}

static muster_status check_registration(const muster_group *group, const void *data) {
    if (!group->gpu)
        return mu_error(MUSTER_ERR_UNSUPPORTED, "only a GPU group registers buffers");
    MU_TRY(mu_mixed_refuse(group, "registered buffer"));
    return data ? MUSTER_OK : mu_error(MUSTER_ERR_INVALID, "the buffer is NULL");
}

muster_status muster_buffer_register(muster_group *group, void *data, size_t bytes) {
    MU_GROUP_GUARD(group);
    MU_TRY(check_registration(group, data));
    return mu_group_return(group, mu_gpu_register(group->gpu, data, bytes));
}

muster_status muster_buffer_deregister(muster_group *group, void *data) {
    MU_GROUP_GUARD(group);
    MU_TRY(check_registration(group, data));
    return mu_group_return(group, mu_gpu_deregister(group->gpu, data));
}
