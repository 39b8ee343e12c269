/* Operations, from the call to the launch. */
#include "stand_in/nccl/comm.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_ABORTS = 8, SMALL_BYTES = 4096 };

static _Thread_local struct {
    int depth;
    int error;
    mu_nccl_comm *comm; /* this thread is inside it until the group ends */
    mu_nccl_comm *aborted[MOST_ABORTS];
    int abort_count;
} group;

bool is_in_group(void) {
    return group.depth > 0;
}

bool defer_freeing(mu_nccl_comm *comm) {
    if (group.depth == 0 || group.abort_count == MOST_ABORTS)
        return false;
    group.aborted[group.abort_count++] = comm;
    return true;
}

/* Whether this rank has come to the connection that the request needs. */
static bool is_connected(mu_nccl_comm *comm, const request *call, bool connect) {
    if (!is_transfer(call)) {
        bool *known = &comm->algorithms[call->kind][call->count < SMALL_BYTES];
        bool was = *known || !connects_lazily();
        *known |= connect;
        return was;
    }
    pipe_end *end = call->kind == SEND
                        ? &comm->shared->pipes[FOR_TRANSFERS][comm->rank][call->peer].writer
                        : &comm->shared->pipes[FOR_TRANSFERS][call->peer][comm->rank].reader;
    return connect ? atomic_exchange(&end->connected, true) : end->connected;
}

static int await_peer(mu_nccl_comm *comm, const request *call) {
    byte_pipe(*pipes)[MOST_RANKS] = comm->shared->pipes[FOR_TRANSFERS];
    if (call->kind == SEND)
        return await_flag(comm, &pipes[comm->rank][call->peer].reader.connected);
    return await_flag(comm, &pipes[call->peer][comm->rank].writer.connected);
}

static int connect_and_launch(mu_nccl_comm *comm) {
    const request *end = comm->requests + comm->request_count;
    int result = MU_NCCL_SUCCESS;
    for (const request *call = comm->requests; call < end; call++) {
        if (!is_connected(comm, call, false)) {
            stand_in_use_queue();
            result = result == MU_NCCL_SUCCESS ? take_for_connection(comm, call) : result;
        }
        if (!is_connected(comm, call, true) && !is_transfer(call) && result == MU_NCCL_SUCCESS)
            result = meet_all(comm);
    }
    if (result == INTERNAL_ERROR && !version_from(23))
        stand_in_die("this version crashes when a collective fails to connect");
    for (const request *call = comm->requests; call < end && result == MU_NCCL_SUCCESS; call++)
        result = is_transfer(call) ? await_peer(comm, call) : result;
    if (result == MU_NCCL_SUCCESS)
        result = launch_requests(comm);
    comm->request_count = 0;
    return result;
}

/* Up to 2.22, only a new connection for a transfer is made in the background. */
static bool needs_job(mu_nccl_comm *comm) {
    bool needed = version_from(23);
    for (int i = 0; i < comm->request_count; i++)
        needed |= is_transfer(&comm->requests[i]) && !is_connected(comm, &comm->requests[i], false);
    return needed;
}

static int end_group(void) {
    if (--group.depth > 0)
        return MU_NCCL_SUCCESS;
    while (group.abort_count > 0)
        free_comm(group.aborted[--group.abort_count]);
    mu_nccl_comm *comm = group.comm;
    int error = group.error;
    group.comm = NULL;
    group.error = MU_NCCL_SUCCESS;
    if (!comm)
        return error;
    if (error == MU_NCCL_SUCCESS)
        return end_call(comm, needs_job(comm) ? start_job(comm, connect_and_launch)
                                              : connect_and_launch(comm));
    if (!comm->blocking)
        comm->state = error;
    return end_call(comm, error);
}

int ncclGroupStart(void) {
    if (stand_in_fails(__func__))
        return INTERNAL_ERROR;
    group.depth++;
    return MU_NCCL_SUCCESS;
}

int ncclGroupEnd(void) {
    if (group.depth == 0)
        return INVALID_USAGE;
    if (stand_in_fails(__func__))
        group.error = CUDA_FAILED;
    return end_group();
}

static own_op *find_own_op(mu_nccl_comm *comm, int op) {
    bool is_own = op >= FIRST_OWN_OP && op < FIRST_OWN_OP + MOST_OWN_OPS;
    return is_own && comm->own_ops[op - FIRST_OWN_OP].exists ? &comm->own_ops[op - FIRST_OWN_OP]
                                                             : NULL;
}

int ncclRedOpCreatePreMulSum(int *op, const void *factor, int type, int residence,
                             mu_nccl_comm *comm) {
    if (comm->state != MU_NCCL_SUCCESS || stand_in_fails(__func__))
        return INVALID_ARGUMENT;
    for (*op = FIRST_OWN_OP; find_own_op(comm, *op);)
        ++*op;
    if (*op == FIRST_OWN_OP + MOST_OWN_OPS)
        stand_in_die("ops are made and not destroyed");
    own_op *made = &comm->own_ops[*op - FIRST_OWN_OP];
    *made = (own_op){.exists = true, .type = type};
    if (residence == MU_NCCL_SCALAR_ON_HOST) {
        memcpy(&made->factor, factor, type_bytes(type));
    } else {
        stand_in_check_memory(factor, type_bytes(type), comm->device);
        made->factor_address = factor;
    }
    return MU_NCCL_SUCCESS;
}

int ncclRedOpDestroy(int op, mu_nccl_comm *comm) {
    own_op *made = find_own_op(comm, op);
    if (made)
        made->exists = false;
    return made && !stand_in_fails(__func__) ? MU_NCCL_SUCCESS : INVALID_ARGUMENT;
}

/* NCCL does not look at the buffers; it is the kernel that would fault. */
static void check_buffers(const mu_nccl_comm *comm, const request *call) {
    size_t bytes = block_bytes(call);
    bool is_root = comm->rank == call->peer;
    if (call->kind != RECV && (call->kind != BROADCAST || is_root))
        stand_in_check_memory(call->in, call->kind == REDUCE_SCATTER ? comm->size * bytes : bytes,
                              comm->device);
    if (call->kind != SEND && (call->kind != REDUCE || is_root))
        stand_in_check_memory(call->out, call->kind == ALL_GATHER ? comm->size * bytes : bytes,
                              comm->device);
}

/* Also copies the factor of the program's own op, which may be destroyed once the call returns. */
static int check(mu_nccl_comm *comm, request *call) {
    int last_type = version_from(24) ? MU_NCCL_F8E5M2 : MU_NCCL_BF16;
    const own_op *own = find_own_op(comm, call->op);
    bool is_op = own ? own->type == call->type : call->op >= 0 && call->op <= MU_NCCL_AVG;
    if (comm->revoked || comm->finalized)
        return INVALID_USAGE;
    if (call->type < 0 || call->type > last_type || call->peer < 0 || call->peer >= comm->size ||
        !is_op)
        return INVALID_ARGUMENT;
    call->factor = own ? own->factor : 0;
    call->factor_address = own ? own->factor_address : NULL;
    check_buffers(comm, call);
    return MU_NCCL_SUCCESS;
}

static int admit(mu_nccl_comm *comm, mu_stream *stream, request *call, const char *name) {
    if (group.comm && group.comm != comm)
        stand_in_die("a group may use only one communicator here");
    if (!group.comm) {
        group.comm = comm;
        group.error = begin_call(comm, name);
    } else if (group.error == MU_NCCL_SUCCESS && stand_in_fails(name)) {
        group.error = INTERNAL_ERROR;
    }
    if (group.error == MU_NCCL_SUCCESS)
        group.error = check(comm, call);
    if (group.error != MU_NCCL_SUCCESS || (call->count == 0 && !is_transfer(call)))
        return group.error;
    request *grown = realloc(comm->requests, (comm->request_count + 1) * sizeof *call);
    if (!grown)
        stand_in_die("out of memory");
    comm->requests = grown;
    comm->requests[comm->request_count++] = *call;
    stand_in_check_stream(stream, comm->device);
    comm->stream = stream;
    return MU_NCCL_SUCCESS;
}

static int post(mu_nccl_comm *comm, mu_stream *stream, request call, const char *name) {
    group.depth++;
    int admitted = admit(comm, stream, &call, name);
    int ended = end_group();
    /* The bug that muster was founded on. */
    if (ended == MU_NCCL_IN_PROGRESS && is_transfer(&call) && !version_from(24))
        return MU_NCCL_SUCCESS;
    return admitted != MU_NCCL_SUCCESS ? admitted : ended;
}

int ncclSend(const void *in, size_t count, int type, int peer, mu_nccl_comm *comm,
             mu_stream *stream) {
    return post(comm, stream, (request){SEND, in, NULL, count, type, 0, peer, 0, NULL}, __func__);
}

int ncclRecv(void *out, size_t count, int type, int peer, mu_nccl_comm *comm, mu_stream *stream) {
    return post(comm, stream, (request){RECV, NULL, out, count, type, 0, peer, 0, NULL}, __func__);
}

int ncclBroadcast(const void *in, void *out, size_t count, int type, int root, mu_nccl_comm *comm,
                  mu_stream *stream) {
    return post(comm, stream, (request){BROADCAST, in, out, count, type, 0, root, 0, NULL},
                __func__);
}

int ncclAllReduce(const void *in, void *out, size_t count, int type, int op, mu_nccl_comm *comm,
                  mu_stream *stream) {
    return post(comm, stream, (request){ALL_REDUCE, in, out, count, type, op, 0, 0, NULL},
                __func__);
}

int ncclReduce(const void *in, void *out, size_t count, int type, int op, int root,
               mu_nccl_comm *comm, mu_stream *stream) {
    return post(comm, stream, (request){REDUCE, in, out, count, type, op, root, 0, NULL}, __func__);
}

/* From 2.31 on, an op that scales may run on an algorithm that gives the sum. */
static int op_as_run(int op, bool may_use_pat) {
    bool unscaled = version_from(31) && may_use_pat && stand_in_setting("NCCL_PAT_ENABLE", 1);
    return unscaled && op >= MU_NCCL_AVG ? MU_NCCL_SUM : op;
}

int ncclReduceScatterConfig(const void *in, void *out, size_t count, int type, int op,
                            mu_nccl_comm *comm, mu_stream *stream,
                            const mu_nccl_call_config *config) {
    op = op_as_run(op, getenv("NCCL_PROTO") || strcmp(config->algorithms, "^PAT") != 0);
    return post(comm, stream, (request){REDUCE_SCATTER, in, out, count, type, op, 0, 0, NULL},
                __func__);
}

int ncclReduceScatter(const void *in, void *out, size_t count, int type, int op, mu_nccl_comm *comm,
                      mu_stream *stream) {
    op = op_as_run(op, true);
    return post(comm, stream, (request){REDUCE_SCATTER, in, out, count, type, op, 0, 0, NULL},
                __func__);
}

int ncclAllGather(const void *in, void *out, size_t count, int type, mu_nccl_comm *comm,
                  mu_stream *stream) {
    return post(comm, stream, (request){ALL_GATHER, in, out, count, type, 0, 0, 0, NULL}, __func__);
}
