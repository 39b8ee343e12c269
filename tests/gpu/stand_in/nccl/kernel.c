/* A launch as the device runs it: bytes through the pipes, then the arithmetic. */
#include "stand_in/nccl/comm.h"

#include "base/clock.h"

#include <stdlib.h>
#include <string.h>

#define SLOW_LINK_NS (100 * MU_MS)

enum { GARBAGE = 0xbd };

typedef struct move {
    byte_pipe *pipe;
    int peer;
    const char *from; /* NULL for a receive */
    char *to;
    size_t bytes;
    size_t moved;
} move;

typedef struct plan {
    mu_nccl_comm *comm;
    int request_count;
    request *requests;
    char **gathered; /* for each collective, a block from each rank */
    int move_count;
    move *moves;
    bool is_slow;
    int64_t began;
} plan;

static void add_send(plan *p, int use, int peer, const char *from, size_t bytes) {
    byte_pipe *pipe = &p->comm->shared->pipes[use][p->comm->rank][peer];
    p->moves[p->move_count++] = (move){pipe, peer, from, NULL, bytes, 0};
}

static void add_receive(plan *p, int use, int peer, char *to, size_t bytes) {
    byte_pipe *pipe = &p->comm->shared->pipes[use][peer][p->comm->rank];
    p->moves[p->move_count++] = (move){pipe, peer, NULL, to, bytes, 0};
}

static bool flows(const request *call, int from, int to) {
    return (call->kind != BROADCAST || from == call->peer) &&
           (call->kind != REDUCE || to == call->peer);
}

static void add_collective(plan *p, const request *call, char *gathered) {
    size_t bytes = block_bytes(call);
    char *factors = gathered + p->comm->size * bytes;
    size_t factor_bytes = call->op >= FIRST_OWN_OP ? sizeof call->factor : 0;
    for (int peer = 0; peer < p->comm->size; peer++) {
        size_t start = call->kind == REDUCE_SCATTER ? peer * bytes : 0;
        bool sends = flows(call, p->comm->rank, peer);
        bool receives = flows(call, peer, p->comm->rank);
        if (sends)
            add_send(p, FOR_COLLECTIVES, peer, call->in + start, bytes);
        if (receives)
            add_receive(p, FOR_COLLECTIVES, peer, gathered + peer * bytes, bytes);
        if (sends && factor_bytes)
            add_send(p, FOR_COLLECTIVES, peer, (const char *)&call->factor, factor_bytes);
        if (receives && factor_bytes)
            add_receive(p, FOR_COLLECTIVES, peer, factors + peer * factor_bytes, factor_bytes);
    }
}

static void write_result(const mu_nccl_comm *comm, const request *call, const char *gathered) {
    size_t bytes = block_bytes(call);
    if (call->kind == BROADCAST)
        memcpy(call->out, gathered + call->peer * bytes, bytes);
    else if (call->kind == ALL_GATHER)
        memcpy(call->out, gathered, comm->size * bytes);
    else if (call->kind != REDUCE || comm->rank == call->peer)
        reduce_blocks(call, gathered, comm->size, comm->rank);
}

/* Returns whether any bytes moved. An aborted kernel sends garbage in place of what is left. */
static bool push(move *m, bool aborted) {
    pipe_end *end = m->from ? &m->pipe->writer : &m->pipe->reader;
    uint64_t filled = m->pipe->writer.position - m->pipe->reader.position;
    size_t at = end->position % PIPE_BYTES;
    size_t bytes = MU_MIN(m->bytes - m->moved, PIPE_BYTES - at);
    bytes = MU_MIN(bytes, m->from ? PIPE_BYTES - filled : filled);
    if (bytes == 0)
        return false;
    if (!m->from)
        memcpy(m->to + m->moved, m->pipe->bytes + at, bytes);
    else if (aborted)
        memset(m->pipe->bytes + at, GARBAGE, bytes);
    else
        memcpy(m->pipe->bytes + at, m->from + m->moved, bytes);
    m->moved += bytes;
    end->position += bytes;
    return true;
}

static bool waits_its_turn(const plan *p, const move *m) {
    for (const move *earlier = p->moves; earlier < m; earlier++) {
        if (earlier->pipe == m->pipe && !earlier->from == !m->from &&
            earlier->moved < earlier->bytes)
            return true;
    }
    return false;
}

/* Returns whether all moves are over. */
static bool push_all(plan *p, bool aborted) {
    bool over = false;
    for (bool moved = true; moved && !over;) {
        moved = false;
        over = true;
        for (move *m = p->moves; m < p->moves + p->move_count; m++) {
            if (m->moved == m->bytes)
                continue;
            bool gone = p->comm->shared->members[m->peer].gone;
            bool has_turn = !waits_its_turn(p, m);
            bool pushed = has_turn && push(m, aborted);
            int healthy = MU_NCCL_SUCCESS;
            if (has_turn && !pushed && (gone || stand_in.remote_error))
                atomic_compare_exchange_strong(&p->comm->state, &healthy, REMOTE_ERROR);
            moved |= pushed;
            over &= m->moved == m->bytes;
        }
    }
    return over;
}

static void begin_running(plan *p) {
    p->began = p->is_slow ? mu_read_clock(CLOCK_MONOTONIC) : 0;
    for (request *call = p->requests; call < p->requests + p->request_count; call++) {
        if (call->factor_address)
            memcpy(&call->factor, call->factor_address, type_bytes(call->type));
    }
}

static bool step(void *arg) {
    if (((plan *)arg)->comm->suspended)
        stand_in_die("a kernel touches the unmapped memory of a suspended communicator");
    plan *p = arg;
    mu_nccl_comm *comm = p->comm;
    if (comm->running && comm->running != p)
        return false;
    if (!comm->running)
        begin_running(p);
    comm->running = p;
    bool aborted = comm->stop;
    if (p->is_slow && !aborted && mu_read_clock(CLOCK_MONOTONIC) - p->began < SLOW_LINK_NS)
        return false;
    if (!push_all(p, aborted) && !aborted)
        return false;
    for (int i = 0; i < p->request_count && !aborted; i++) {
        if (p->gathered[i])
            write_result(comm, &p->requests[i], p->gathered[i]);
    }
    for (int i = 0; i < p->move_count; i++)
        p->moves[i].moved = 0;
    comm->running = NULL;
    return true;
}

static void release(void *arg) {
    plan *p = arg;
    for (int i = 0; i < p->request_count; i++)
        free(p->gathered[i]);
    free(p->gathered);
    free(p->requests);
    free(p->moves);
    p->comm->plans--;
    free(p);
}

/* A transfer's kernel needs more than most collectives', and on some GPUs less than one. */
static size_t stack_bytes(const request *first) {
    return first->kind == BROADCAST ? 2000 : is_transfer(first) ? 1976 : 1736;
}

static void refuse_fragile_group(const mu_nccl_comm *comm) {
    int transfers = 0;
    int sends_to_self = 0;
    for (const request *call = comm->requests; call < comm->requests + comm->request_count;
         call++) {
        transfers += is_transfer(call);
        sends_to_self += call->kind == SEND && call->peer == comm->rank;
    }
    if (sends_to_self > 1 || (transfers > 0 && transfers < comm->request_count))
        stand_in_die("in this version, such a group's kernel may touch an illegal address");
}

static bool is_slow_link(const mu_nccl_comm *comm, int peer) {
    return comm->device == stand_in_setting("STAND_IN_SLOW_FROM", -1) &&
           comm->shared->members[peer].device == stand_in_setting("STAND_IN_SLOW_TO", -1);
}

int launch_requests(mu_nccl_comm *comm) {
    int count = comm->request_count;
    if (count == 0)
        return MU_NCCL_SUCCESS;
    if (stand_in_fails("a kernel launch"))
        return CUDA_FAILED;
    if (!version_from(28))
        refuse_fragile_group(comm);
    stand_in_need_stack(stack_bytes(comm->requests));
    int blocks = count_blocks(comm);
    plan *p = stand_in_alloc(sizeof *p);
    *p = (plan){.comm = comm,
                .request_count = count,
                .requests = comm->requests,
                .gathered = stand_in_alloc(count * sizeof(char *)),
                .moves = stand_in_alloc((size_t)count * 4 * comm->size * sizeof(move))};
    comm->requests = NULL;
    for (int i = 0; i < count; i++) {
        const request *call = &p->requests[i];
        if (call->kind == SEND) {
            add_send(p, FOR_TRANSFERS, call->peer, call->in, block_bytes(call));
            p->is_slow |= is_slow_link(comm, call->peer);
        } else if (call->kind == RECV) {
            add_receive(p, FOR_TRANSFERS, call->peer, call->out, block_bytes(call));
        } else {
            p->gathered[i] = stand_in_alloc(comm->size * (block_bytes(call) + sizeof call->factor));
            add_collective(p, call, p->gathered[i]);
        }
    }
    comm->plans++;
    return stand_in_launch_blocks(comm->stream, blocks, comm->order, step, release, p);
}
