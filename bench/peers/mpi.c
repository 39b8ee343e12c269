/* MPI behind the measuring core's table. */
#include "peer.h"

#include <limits.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static MPI_Datatype types[MUSTER_BOOL + 1];
static MPI_Op ops[MUSTER_BXOR + 1];

/* MPI's handles need not be constant expressions. */
static void fill_tables(void) {
    for (int dtype = 0; dtype <= MUSTER_BOOL; dtype++)
        types[dtype] = MPI_DATATYPE_NULL;
    types[MUSTER_I8] = MPI_INT8_T;
    types[MUSTER_U8] = MPI_UINT8_T;
    types[MUSTER_I16] = MPI_INT16_T;
    types[MUSTER_I32] = MPI_INT32_T;
    types[MUSTER_U32] = MPI_UINT32_T;
    types[MUSTER_I64] = MPI_INT64_T;
    types[MUSTER_U64] = MPI_UINT64_T;
    types[MUSTER_F32] = MPI_FLOAT;
    types[MUSTER_F64] = MPI_DOUBLE;
    ops[MUSTER_SUM] = MPI_SUM;
    ops[MUSTER_PROD] = MPI_PROD;
    ops[MUSTER_MIN] = MPI_MIN;
    ops[MUSTER_MAX] = MPI_MAX;
    ops[MUSTER_AVG] = MPI_OP_NULL;
    ops[MUSTER_BAND] = MPI_BAND;
    ops[MUSTER_BOR] = MPI_BOR;
    ops[MUSTER_BXOR] = MPI_BXOR;
}

static bench_status check(bench_job *job, int result) {
    if (result == MPI_SUCCESS)
        return BENCH_OK;
    char text[MPI_MAX_ERROR_STRING];
    MPI_Error_string(result, text, &(int){0});
    return bench_error(job, BENCH_FAILED, "%s", text);
}

static bench_status open_world(bench_job *job) {
    BENCH_TRY(check(job, MPI_Init(NULL, NULL)));
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &job->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &job->size);
    fill_tables();
#ifdef OPEN_MPI
    snprintf(job->version, sizeof job->version, "%d.%d.%d", OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
             OMPI_RELEASE_VERSION);
#elif defined(I_MPI_VERSION)
    snprintf(job->version, sizeof job->version, "%s", I_MPI_VERSION);
#else
    snprintf(job->version, sizeof job->version, "%s", MPICH_VERSION);
#endif
    if (bench_is_gpu(job->device))
        return bench_error(job, BENCH_FAILED, "MPI is timed on the CPU only");
    return BENCH_OK;
}

static int post(const bench_call *c, int count, MPI_Datatype type, MPI_Op op) {
    MPI_Comm world = MPI_COMM_WORLD;
    switch (c->kind) {
    case BENCH_SEND:
        return MPI_Send(c->in, count, type, c->peer, 0, world);
    case BENCH_RECV:
        return MPI_Recv(c->out, count, type, c->peer, 0, world, MPI_STATUS_IGNORE);
    case BENCH_BROADCAST:
        return MPI_Bcast(c->out, count, type, c->peer, world);
    case BENCH_ALL_REDUCE:
        return MPI_Allreduce(c->in == c->out ? MPI_IN_PLACE : c->in, c->out, count, type, op,
                             world);
    case BENCH_REDUCE:
        return MPI_Reduce(c->in, c->out, count, type, op, c->peer, world);
    case BENCH_REDUCE_SCATTER:
        return MPI_Reduce_scatter_block(c->in, c->out, count, type, op, world);
    case BENCH_ALL_GATHER:
        return MPI_Allgather(c->in, count, type, c->out, count, type, world);
    case BENCH_GATHER:
        return MPI_Gather(c->in, count, type, c->out, count, type, c->peer, world);
    case BENCH_SCATTER:
        return MPI_Scatter(c->in, count, type, c->out, count, type, c->peer, world);
    case BENCH_ALL_TO_ALL:
        return MPI_Alltoall(c->in, count, type, c->out, count, type, world);
    default:
        return MPI_Barrier(world);
    }
}

static bench_status make_call(bench_job *job, const bench_call *call) {
    MPI_Datatype type = types[call->dtype];
    MPI_Op op = ops[call->op];
    if (type == MPI_DATATYPE_NULL || op == MPI_OP_NULL)
        return bench_error(job, BENCH_UNSUPPORTED, "MPI lacks this dtype or op");
    if (call->counts || call->count > INT_MAX)
        return bench_error(job, BENCH_UNSUPPORTED, "this program passes MPI one 32-bit count");
    return check(job, post(call, (int)call->count, type, op));
}

static bench_status allocate(bench_job *job, size_t bytes, void **data) {
    return check(job, MPI_Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, (void *)data));
}

static void release(void *data) {
    MPI_Free_mem(data);
}

static void close_world(bench_job *job, bool failed) {
    (void)job;
    if (failed)
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    MPI_Finalize();
}

int main(int argc, char **argv) {
    static const bench_library mpi = {
        .name = "mpi",
        .styles = {"plain"},
        .open = open_world,
        .call = make_call,
        .close = close_world,
        .allocate = allocate,
        .release = release,
    };
    return peer_main(&mpi, argc, argv);
}
