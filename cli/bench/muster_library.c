/* muster behind the measuring core's table. */
#include "bench/cuda.h"
#include "bench/library.h"

#include <stdio.h>
#include <stdlib.h>

enum { STYLE_PLAIN, STYLE_HANDLE };

bench_status bench_muster_check(bench_job *job, muster_status status) {
    if (status == MUSTER_OK)
        return BENCH_OK;
    job->code = status;
    return bench_error(job, status == MUSTER_ERR_UNSUPPORTED ? BENCH_UNSUPPORTED : BENCH_FAILED,
                       "%s", muster_last_error());
}

static bench_status adopt(bench_job *job, muster_group *group) {
    job->state = group;
    job->rank = muster_group_rank(group);
    job->size = muster_group_size(group);
    return bench_muster_check(job, muster_group_ready(group, MUSTER_FOREVER));
}

static bench_status open_group(bench_job *job) {
    muster_group *group = NULL;
    muster_options options = {.size = sizeof options, .name = job->name, .device = job->device};
    options.timeout_ms = job->timeout_ms;
    options.gpu_lanes = job->gpu_lanes;
    snprintf(job->version, sizeof job->version, "%s", muster_version());
    BENCH_TRY(bench_muster_check(job, muster_group_open(&options, &group)));
    BENCH_TRY(adopt(job, group));
    int ordinal = muster_group_device(group);
    return ordinal < 0 ? BENCH_OK : bench_cuda_open(job, ordinal);
}

static muster_status post_exchange(muster_group *group, const bench_call *c,
                                   const muster_call *how) {
    int size = muster_group_size(group);
    size_t block = c->count * muster_dtype_size(c->dtype);
    muster_transfer *all = calloc(2 * (size_t)size, sizeof *all);
    for (int peer = 0; all && peer < size; peer++) {
        all[peer] = (muster_transfer){
            MUSTER_RECV, (char *)c->out + peer * block, c->count, c->dtype, peer, 0};
        all[size + peer] = (muster_transfer){
            MUSTER_SEND, (char *)c->in + peer * block, c->count, c->dtype, peer, 0};
    }
    muster_status status = muster_batch(group, all, 2 * (size_t)size, how);
    free(all);
    return status;
}

static muster_status post_even(muster_group *group, const bench_call *c, const muster_call *how) {
    switch (c->kind) {
    case BENCH_SEND:
        return muster_send(group, c->in, c->count, c->dtype, c->peer, how);
    case BENCH_RECV:
        return muster_recv(group, c->out, c->count, c->dtype, c->peer, how);
    case BENCH_BROADCAST:
        return muster_broadcast(group, c->out, c->count, c->dtype, c->peer, how);
    case BENCH_ALL_REDUCE:
        return muster_all_reduce(group, c->in, c->out, c->count, c->dtype, c->op, how);
    case BENCH_REDUCE:
        return muster_reduce(group, c->in, c->out, c->count, c->dtype, c->op, c->peer, how);
    case BENCH_REDUCE_SCATTER:
        return muster_reduce_scatter(group, c->in, c->out, c->count, c->dtype, c->op, how);
    case BENCH_ALL_GATHER:
        return muster_all_gather(group, c->in, c->out, c->count, c->dtype, how);
    case BENCH_GATHER:
        return muster_gather(group, c->in, c->out, c->count, c->dtype, c->peer, how);
    case BENCH_SCATTER:
        return muster_scatter(group, c->in, c->out, c->count, c->dtype, c->peer, how);
    case BENCH_ALL_TO_ALL:
        return muster_all_to_all(group, c->in, c->out, c->count, c->dtype, how);
    case BENCH_EXCHANGE:
        return post_exchange(group, c, how);
    default:
        return muster_barrier(group, how);
    }
}

static muster_status post_uneven(muster_group *group, const bench_call *c, const muster_call *how) {
    switch (c->kind) {
    case BENCH_REDUCE_SCATTER:
        return muster_reduce_scatter_v(group, c->in, c->out, c->counts, c->dtype, c->op, how);
    case BENCH_ALL_GATHER:
        return muster_all_gather_v(group, c->in, c->out, c->counts, c->dtype, how);
    case BENCH_GATHER:
        return muster_gather_v(group, c->in, c->out, c->counts, c->dtype, c->peer, how);
    case BENCH_SCATTER:
        return muster_scatter_v(group, c->in, c->out, c->counts, c->dtype, c->peer, how);
    default:
        return muster_all_to_all_v(group, c->in, c->counts, c->out, c->counts, c->dtype, how);
    }
}

static muster_status post(muster_group *group, const bench_call *call, const muster_call *how) {
    return call->counts ? post_uneven(group, call, how) : post_even(group, call, how);
}

static bench_status make_call(bench_job *job, const bench_call *call) {
    if (call->style == STYLE_PLAIN) {
        const muster_call *how = job->stream ? MUSTER_CALL(.stream = job->stream) : NULL;
        return bench_muster_check(job, post(job->state, call, how));
    }
    muster_work *work = NULL;
    muster_status status =
        post(job->state, call, MUSTER_CALL(.work = &work, .stream = job->stream));
    if (status == MUSTER_OK)
        status = muster_work_wait_stream(work, job->stream);
    muster_work_release(work);
    return bench_muster_check(job, status);
}

static bench_status flush(bench_job *job) {
    return bench_muster_check(job, muster_group_flush(job->state));
}

static bench_status shrink(bench_job *job) {
    muster_group *broken = job->state;
    muster_group *survivors = NULL;
    BENCH_TRY(bench_muster_check(job, muster_group_shrink(broken, job->size - 1, &survivors)));
    muster_group_close(broken);
    return adopt(job, survivors);
}

static void close_group(bench_job *job, bool failed) {
    if (failed && job->state)
        muster_group_abort(job->state, job->error);
    muster_group_close(job->state);
    job->state = NULL;
}

static bench_status allocate(bench_job *job, size_t bytes, void **data) {
    return bench_muster_check(job, muster_alloc(bytes, data));
}

const bench_library bench_muster = {
    .name = "muster",
    .styles = {[STYLE_PLAIN] = "plain", [STYLE_HANDLE] = "handle"},
    .open = open_group,
    .call = make_call,
    .finish = flush,
    .recover = shrink,
    .close = close_group,
    .allocate = allocate,
    .release = muster_free,
};
