/* From an operation to its exchanges. */
#include "gpu/ipc/state.h"

typedef struct launch {
    mu_task *task;
    mu_team *team;
    mu_stream *stream;
    bool captured;
    bool buffers;      /* a small send that has a slot */
    bool has_previous; /* these two: an entry or follower */
    bool has_next;
} launch;

static muster_status run(const launch *l, mu_plan *plan) {
    plan->has_previous = l->has_previous;
    plan->has_next = l->has_next;
    return mu_ipc_exchange(l->team, plan, l->stream, l->captured);
}

static muster_status run_transfer(const launch *l, const mu_op *op) {
    uint64_t number = 0;
    if (l->buffers)
        return mu_ipc_buffer_send(l->task, l->stream);
    MU_TRY(mu_ipc_find_buffered(l->task, &number));
    if (number)
        return mu_ipc_take_buffered(l->task, number, l->stream);
    mu_plan plan = {.in = op->in, .out = op->out, .in_bytes = mu_op_in_bytes(op)};
    plan.given[MU_RECEIVER].bytes = plan.in_bytes;
    plan.taken[MU_SENDER].bytes = mu_op_out_bytes(op);
    return run(l, &plan);
}

static bool has_side(const mu_op *op, mu_side side, int rank) {
    return side.shape != MU_NO_BLOCK && (!side.root_only || rank == op->signature.root);
}

/* The bytes of one of this rank's sides that concern `peer`. */
static mu_span span_for(const mu_op *op, mu_side side, mu_block (*block_of)(const mu_op *, int),
                        int peer) {
    bool for_each = side.shape == MU_BLOCK_PER_RANK;
    mu_block block = block_of(op, for_each ? peer : op->ledger->rank);
    size_t element = mu_op_element_size(op);
    return (mu_span){for_each ? block.start * element : 0, block.count * element};
}

/* Every input goes to every output, which the table of kinds describes. */
static muster_status run_collective(const launch *l, const mu_op *op) {
    const mu_kind_info *kind = &mu_kinds[op->signature.kind];
    int rank = op->ledger->rank;
    mu_plan plan = {.in = op->in,
                    .out = op->out,
                    .in_bytes = op->device.places ? 0 : mu_op_in_bytes(op),
                    .reduction = kind->reduces ? &op->signature : NULL,
                    .block_for_each = kind->in.shape == MU_BLOCK_PER_RANK,
                    .overwrites_input = op->in == op->out && kind->in.shape == kind->out.shape &&
                                        !mu_kind_is_rooted(op->signature.kind),
                    .meets = op->signature.kind == MU_BARRIER};
    for (int peer = 0; peer < l->team->count; peer++) {
        if (has_side(op, kind->in, rank) && has_side(op, kind->out, peer))
            plan.given[peer] = span_for(op, kind->in, mu_device_in_block, peer);
        if (has_side(op, kind->out, rank) && has_side(op, kind->in, peer))
            plan.taken[peer] = span_for(op, kind->out, mu_device_out_block, peer);
    }
    return run(l, &plan);
}

static mu_span slice_of(size_t bytes, int ranks, int rank) {
    size_t slice = mu_round_up((bytes - 1) / ranks + 1, MU_IPC_ALIGNMENT);
    size_t start = MU_MIN(rank * slice, bytes);
    return (mu_span){start, MU_MIN(slice, bytes - start)};
}

/* Each rank reduces one slice into its output, where the others then fetch it. */
static muster_status run_sliced_all_reduce(const launch *l, const mu_op *op) {
    size_t bytes = mu_op_in_bytes(op);
    int ranks = l->team->count;
    mu_span own = slice_of(bytes, ranks, l->team->self);
    mu_plan reducing = {.in = op->in,
                        .out = op->out,
                        .in_bytes = bytes,
                        .reduction = &op->signature,
                        .block_for_each = true};
    mu_plan gathering = {.in = op->out, .out = op->out, .in_bytes = bytes};
    for (int peer = 0; peer < ranks; peer++) {
        reducing.given[peer] = gathering.taken[peer] = slice_of(bytes, ranks, peer);
        reducing.taken[peer] = gathering.given[peer] = own;
    }
    MU_TRY(run(l, &reducing));
    return run(l, &gathering);
}

static muster_status run_entry(const launch *l, const mu_op *entry) {
    mu_kind kind = entry->signature.kind;
    if (mu_kind_is_transfer(kind))
        return run_transfer(l, entry);
    if (kind == MU_ALL_REDUCE && mu_op_in_bytes(entry) > mu_ipc_direct_bytes)
        return run_sliced_all_reduce(l, entry);
    return run_collective(l, entry);
}

static muster_status run_entries(launch l) {
    mu_op *op = l.task->op;
    for (const mu_op *entry = mu_first_entry(op); entry; entry = mu_next_in_launch(op, entry)) {
        l.has_next = mu_next_in_launch(op, entry) != NULL;
        MU_TRY(run_entry(&l, entry));
        l.has_previous = true;
    }
    return mu_ipc_end_exchanges(l.team, l.stream);
}

/* A lane's operations share its words and its staging, so whatever their streams they run one after
 * another. The end is marked after an error too, as the teardown waits for it. */
static muster_status run_after_last(const launch *l) {
    const mu_task *task = l->task;
    const mu_cuda *cuda = l->team->ipc->cuda;
    mu_event **last = &l->team->last[l->captured];
    if (!*last)
        MU_TRY(MU_CUDA(cuda, cuEventCreate, last, MU_CUDA_EVENT_DISABLE_TIMING));
    else if (!l->captured || l->team->capture_id == task->use.graph->capture_id)
        MU_TRY(MU_CUDA(cuda, cuStreamWaitEvent, l->stream, *last, 0));
    if (l->captured)
        l->team->capture_id = task->use.graph->capture_id;
    muster_status status = run_entries(*l);
    int recorded = cuda->cuEventRecord(*last, l->stream);
    MU_TRY(status);
    return mu_cuda_check(cuda, "cuEventRecord", recorded);
}

muster_status mu_ipc_launch(mu_task *task, mu_stream *stream) {
    launch l = {.task = task,
                .team = mu_team_of(task->lane),
                .stream = stream,
                .captured = task->use.graph != NULL,
                .buffers = mu_ipc_may_buffer(task)};
    const mu_cuda *cuda = l.team->ipc->cuda;
    uint64_t rounds_before = l.team->rounds;
    for (mu_task *next = task; next && !l.buffers; next = mu_task_follower(next))
        MU_TRY(mu_ipc_await_check(next, MU_NEVER));
    int mode = mu_cuda_relax(cuda);
    muster_status status = run_after_last(&l);
    mu_cuda_restore_mode(cuda, mode);
    bool has_given = l.team->rounds > rounds_before && task->lane->kind != MU_LANE_RECV;
    for (mu_task *next = task; next && has_given; next = mu_task_follower(next)) {
        next->use.ipc.taken_counter = MU_DRAINED;
        next->use.ipc.taken_value = l.team->rounds;
    }
    return status;
}
