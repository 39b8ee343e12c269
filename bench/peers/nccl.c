/* Raw NCCL behind the measuring core's table: one blocking communicator, no checks and no events.
 * It loads the library that MUSTER_NCCL_LIBRARY names, as muster does. */
#include "peer.h"

#include "bench/cuda.h"

#include <stdio.h>
#include <stdlib.h>

enum { STYLE_BARE, STYLE_GROUPED, NCCL_IN_PROGRESS = 7, LACKING = -1 };

/* NCCL need not notice a dead peer, so recovery starts after this long at the latest. */
#define FAULT_PATIENCE_SECONDS 2.0

typedef struct unique_id {
    char bytes[128];
} unique_id;

/* Communicators and streams are opaque pointers, and enumerations are ints. */
#define NCCL_CALLS(X)                                                            \
    X(ncclGetVersion, int *)                                                     \
    X(ncclGetUniqueId, unique_id *)                                              \
    X(ncclCommInitRank, void **, int, unique_id, int)                            \
    X(ncclCommGetAsyncError, void *, int *)                                      \
    X(ncclCommAbort, void *)                                                     \
    X(ncclCommDestroy, void *)                                                   \
    X(ncclGroupStart, void)                                                      \
    X(ncclGroupEnd, void)                                                        \
    X(ncclSend, const void *, size_t, int, int, void *, void *)                  \
    X(ncclRecv, void *, size_t, int, int, void *, void *)                        \
    X(ncclBroadcast, const void *, void *, size_t, int, int, void *, void *)     \
    X(ncclAllReduce, const void *, void *, size_t, int, int, void *, void *)     \
    X(ncclReduceScatter, const void *, void *, size_t, int, int, void *, void *) \
    X(ncclAllGather, const void *, void *, size_t, int, void *, void *)

static struct {
    NCCL_CALLS(BENCH_DECLARE_CALL)
    const char *(*ncclGetErrorString)(int);
} nccl;

#define DESCRIBE(name, ...) {#name, &nccl.name},
static const bench_symbol symbols[] = {NCCL_CALLS(DESCRIBE) DESCRIBE(ncclGetErrorString, int){0}};

static const int types[MUSTER_BOOL + 1] = {
    [MUSTER_I8] = 0,      [MUSTER_U8] = 1,         [MUSTER_I16] = LACKING, [MUSTER_I32] = 2,
    [MUSTER_U32] = 3,     [MUSTER_I64] = 4,        [MUSTER_U64] = 5,       [MUSTER_F16] = 6,
    [MUSTER_F32] = 7,     [MUSTER_F64] = 8,        [MUSTER_BF16] = 9,      [MUSTER_F8E4M3] = 10,
    [MUSTER_F8E5M2] = 11, [MUSTER_BOOL] = LACKING,
};
static const int ops[MUSTER_BXOR + 1] = {
    [MUSTER_SUM] = 0, [MUSTER_PROD] = 1,       [MUSTER_MAX] = 2,       [MUSTER_MIN] = 3,
    [MUSTER_AVG] = 4, [MUSTER_BAND] = LACKING, [MUSTER_BOR] = LACKING, [MUSTER_BXOR] = LACKING,
};

/* Shared beforehand, so that the time to recover is NCCL's alone. */
static unique_id survivors_id;

static bench_status check(bench_job *job, int result) {
    if (result == 0)
        return BENCH_OK;
    return bench_error(job, BENCH_FAILED, "NCCL: %s", nccl.ncclGetErrorString(result));
}

static bench_status load(bench_job *job) {
    const char *path = getenv("MUSTER_NCCL_LIBRARY");
    int version = 0;
    BENCH_TRY(bench_load(job, path ? path : "libnccl.so.2", symbols));
    BENCH_TRY(check(job, nccl.ncclGetVersion(&version)));
    snprintf(job->version, sizeof job->version, "%d.%d.%d", version / 10000, version / 100 % 100,
             version % 100);
    return BENCH_OK;
}

static bench_status share_id(bench_job *job, bench_job *meeting, unique_id *id) {
    if (job->rank == 0)
        BENCH_TRY(check(job, nccl.ncclGetUniqueId(id)));
    return peer_share(job, meeting, id, sizeof *id, 0);
}

static bench_status form(bench_job *job, bench_job *meeting) {
    unique_id id;
    BENCH_TRY(peer_meet(job, meeting));
    BENCH_TRY(share_id(job, meeting, &id));
    if (job->will_recover)
        BENCH_TRY(share_id(job, meeting, &survivors_id));
    return check(job, nccl.ncclCommInitRank(&job->state, job->size, id, job->rank));
}

static bench_status open_communicator(bench_job *job) {
    if (!bench_is_gpu(job->device))
        return bench_error(job, BENCH_FAILED, "NCCL needs --device cuda");
    BENCH_TRY(peer_open_gpu(job));
    BENCH_TRY(load(job));
    bench_job meeting;
    bench_status status = form(job, &meeting);
    bench_close(&meeting, false);
    return status;
}

static int all_to_all(const bench_job *job, const bench_call *c, int type) {
    size_t block = c->count * muster_dtype_size(c->dtype);
    nccl.ncclGroupStart();
    for (int peer = 0; peer < job->size; peer++) {
        nccl.ncclSend((char *)c->in + peer * block, c->count, type, peer, job->state, job->stream);
        nccl.ncclRecv((char *)c->out + peer * block, c->count, type, peer, job->state, job->stream);
    }
    return nccl.ncclGroupEnd(); /* it repeats the error of any call inside */
}

static int post(const bench_job *job, const bench_call *c, int type, int op) {
    void *comm = job->state;
    switch (c->kind) {
    case BENCH_SEND:
        return nccl.ncclSend(c->in, c->count, type, c->peer, comm, job->stream);
    case BENCH_RECV:
        return nccl.ncclRecv(c->out, c->count, type, c->peer, comm, job->stream);
    case BENCH_BROADCAST:
        return nccl.ncclBroadcast(c->out, c->out, c->count, type, c->peer, comm, job->stream);
    case BENCH_ALL_REDUCE:
        return nccl.ncclAllReduce(c->in, c->out, c->count, type, op, comm, job->stream);
    case BENCH_REDUCE_SCATTER:
        return nccl.ncclReduceScatter(c->in, c->out, c->count, type, op, comm, job->stream);
    case BENCH_ALL_GATHER:
        return nccl.ncclAllGather(c->in, c->out, c->count, type, comm, job->stream);
    case BENCH_ALL_TO_ALL:
    case BENCH_EXCHANGE:
        return all_to_all(job, c, type);
    default:
        return LACKING;
    }
}

static bench_status make_call(bench_job *job, const bench_call *call) {
    int type = types[call->dtype];
    int op = ops[call->op];
    if (type == LACKING || op == LACKING || call->counts)
        return bench_error(job, BENCH_UNSUPPORTED, "NCCL lacks this dtype, op or form");
    if (call->style == STYLE_GROUPED)
        nccl.ncclGroupStart();
    int result = post(job, call, type, op);
    int ended = call->style == STYLE_GROUPED ? nccl.ncclGroupEnd() : 0;
    if (result == LACKING)
        return bench_error(job, BENCH_UNSUPPORTED, "this program has no such NCCL call");
    return check(job, result ? result : ended);
}

static bench_status finish(bench_job *job) {
    double start = bench_now();
    for (bool idle = false; !idle;) {
        int result = 0;
        BENCH_TRY(bench_cuda_is_idle(job, &idle));
        BENCH_TRY(check(job, nccl.ncclCommGetAsyncError(job->state, &result)));
        BENCH_TRY(check(job, result == NCCL_IN_PROGRESS ? 0 : result));
        if (!idle && job->will_recover && bench_now() - start > FAULT_PATIENCE_SECONDS)
            return bench_error(job, BENCH_FAILED, "NCCL reported nothing; the benchmark gave up");
    }
    return BENCH_OK;
}

static bench_status abort_and_init(bench_job *job) {
    void *broken = job->state;
    job->state = NULL;
    BENCH_TRY(check(job, nccl.ncclCommAbort(broken)));
    return check(job, nccl.ncclCommInitRank(&job->state, --job->size, survivors_id, job->rank));
}

static void close_communicator(bench_job *job, bool failed) {
    if (job->state)
        (failed ? nccl.ncclCommAbort : nccl.ncclCommDestroy)(job->state);
    job->state = NULL;
}

const bench_library bench_nccl = {
    .name = "nccl",
    .styles = {[STYLE_BARE] = "bare", [STYLE_GROUPED] = "grouped"},
    .open = open_communicator,
    .call = make_call,
    .finish = finish,
    .recover = abort_and_init,
    .close = close_communicator,
};
