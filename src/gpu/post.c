/* The caller's side: checking a call, and submitting it here or handing it to its lane. */
#include "gpu/backend.h"

#include "gpu/ipc/ipc.h"

#include <stdio.h>

#define FP8_COMPUTE_MAJOR 9
/* How long MUSTER_IN_STREAM waits for the peers on a shared GPU. */
#define IN_STREAM_WAIT_NS (50 * MU_MS)

static int direction(const mu_op *transfer) {
    return transfer->signature.kind == MU_SEND ? 1 : -1;
}

static muster_status check_fp8(mu_gpu *gpu) {
    MU_TRY(mu_gpu_need_nccl(gpu));
    if (gpu->nccl.quirks.fp8 && gpu->cuda.compute_major >= FP8_COMPUTE_MAJOR)
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_UNSUPPORTED,
                    "reducing fp8 takes NCCL 2.24 and a GPU of compute capability 9.0");
}

static muster_status check_nccl_has(mu_gpu *gpu, const mu_signature *signature) {
    MU_TRY(mu_calls_check(signature));
    return mu_calls_need_fp8(signature) && gpu->ledger->size > 1 ? check_fp8(gpu) : MUSTER_OK;
}

/* Ranks that share a GPU have every reduction. Learning whether they do may take a wait, during
 * which other errors can come and go, so NCCL's refusal is kept aside. */
MU_COLD static muster_status refuse_unless_shared(mu_gpu *gpu, muster_status refusal) {
    char cause[MU_ERROR_CAPACITY];
    snprintf(cause, sizeof cause, "%s", muster_last_error());
    return mu_ipc_is_chosen(gpu) ? MUSTER_OK : mu_error(refusal, "%s", cause);
}

static muster_status check_entry(mu_gpu *gpu, mu_op *entry, bool captured) {
    muster_status refusal = gpu->ipc ? MUSTER_OK : check_nccl_has(gpu, &entry->signature);
    if (refusal != MUSTER_OK)
        MU_TRY(refuse_unless_shared(gpu, refusal));
    if (gpu->layout->check)
        MU_TRY(gpu->layout->check(entry));
    /* Memory that a graph allocates does not exist until the graph runs. */
    bool must_exist = !captured;
    bool reads = mu_op_in_bytes(entry) > 0;
    if (reads)
        MU_TRY(mu_cuda_check_memory(&gpu->cuda, entry->in, must_exist));
    if (mu_op_out_bytes(entry) > 0 && !(reads && entry->out == entry->in))
        MU_TRY(mu_cuda_check_memory(&gpu->cuda, entry->out, must_exist));
    if (MU_UNLIKELY(gpu->registered > 0))
        mu_registrations_sign(gpu, entry);
    return MUSTER_OK;
}

/* Whether a transfer to oneself in `op` lacks its other half. `posted` says if it is counted yet.
 */
static bool lacks_own_half(mu_gpu *gpu, mu_op *op, bool posted) {
    int sends = 0;
    int receives = 0;
    MU_EACH_UNIT(unit, gpu, op) {
        if (gpu->layout->lane_kind(unit) == MU_LANE_SELF)
            direction(unit) > 0 ? sends++ : receives++;
    }
    if (sends + receives == 0)
        return false;
    mu_ledger_lock(gpu->ledger);
    mu_lane *lane = gpu->self_lane;
    int unmatched = (lane ? lane->unmatched_sends : 0) + (posted ? 0 : sends - receives);
    mu_ledger_unlock(gpu->ledger);
    return (sends > 0 && unmatched > 0) || (receives > 0 && unmatched < 0);
}

static muster_status prepare_unit(mu_gpu *gpu, mu_op *unit, const mu_capture *capture) {
    mu_lane *lane = NULL;
    mu_task *task = NULL;
    MU_TRY(mu_lane_get(gpu, gpu->layout->lane_kind(unit), unit->peer, &lane));
    MU_TRY(mu_task_take(lane, unit, &task));
    if (lane->routes)
        task->use.route = mu_calls_route(unit);
    return capture->graph ? mu_graph_admit(task, capture) : MUSTER_OK;
}

static muster_status prepare(mu_gpu *gpu, mu_op *op) {
    mu_capture capture;
    MU_TRY(mu_cuda_get_capture(&gpu->cuda, op->stream, &capture));
    op->device.captured = capture.graph != NULL;
    MU_EACH_ENTRY(entry, op)
        MU_TRY(check_entry(gpu, entry, op->device.captured));
    if (!op->has_handle && lacks_own_half(gpu, op, false))
        return mu_error(MUSTER_ERR_INVALID,
                        "a transfer of device memory to oneself needs its other half first: post "
                        "one of them with a work handle, or both in a batch");
    MU_EACH_UNIT(unit, gpu, op) {
        unit->stream = op->stream;
        MU_TRY(prepare_unit(gpu, unit, &capture));
    }
    return MUSTER_OK;
}

muster_status mu_gpu_prepare(mu_gpu *gpu, mu_op *op) {
    bool pushed = false;
    MU_TRY(mu_gpu_need_context(gpu));
    MU_TRY(mu_cuda_enter(&gpu->cuda, &pushed));
    muster_status status = prepare(gpu, op);
    mu_cuda_leave(&gpu->cuda, pushed);
    if (status != MUSTER_OK) {
        mu_gpu_unprepare(gpu, op);
    } else if (op->source) {
        /* It is known already, and without a handle the caller's variable may not last. */
        *op->source = op->peer;
        op->source = NULL;
    }
    return status;
}

void mu_gpu_unprepare(mu_gpu *gpu, mu_op *op) {
    mu_ledger_lock(gpu->ledger);
    MU_EACH_UNIT(unit, gpu, op) {
        if (unit->device.task)
            mu_task_drop(unit->device.task);
    }
    mu_ledger_unlock(gpu->ledger);
}

/* A batch makes one launch on each lane. A second would wait in a hardware queue, ahead of the
 * transfers on other lanes that the peer needs first. */
static void join_launch(mu_task *task) {
    mu_list *queue = &task->lane->queue;
    mu_task *last = mu_list_empty(queue) ? NULL : MU_CONTAINER(queue->previous, mu_task, link);
    if (last && last->use.turn.number == task->use.turn.number &&
        last->use.place_in_launch + 1 < mu_most_in_flight) {
        last->op->device.follower = task->op;
        task->use.place_in_launch = last->use.place_in_launch + 1;
    }
}

void mu_gpu_enqueue(mu_gpu *gpu, mu_op *op) {
    uint64_t turn = mu_order_next();
    MU_EACH_ENTRY(entry, op)
        entry->device.order = turn;
    MU_EACH_UNIT(unit, gpu, op) {
        mu_task *task = unit->device.task;
        task->references++;
        if (mu_lane_uses_nccl(task->lane)) {
            task->use.turn.number = turn;
            join_launch(task);
        }
        mu_list_append(&task->lane->queue, &task->link);
        if (task->lane == gpu->self_lane)
            task->lane->unmatched_sends += direction(unit);
    }
}

static bool is_connected(const mu_task *task) {
    const uint64_t *routes = task->lane->routes;
    return !routes || routes[task->use.route / 2 % MU_ROUTE_COUNT] == task->use.route;
}

/* Whether submitting on this thread would wait for no peer. */
static bool may_submit_here(const mu_task *task) {
    const mu_lane *lane = task->lane;
    return !lane->gpu->stopping && lane->state == MU_LANE_READY && !lane->busy &&
           lane->queue.next == &task->link && lane->kind != MU_LANE_SELF &&
           (lane->gpu->ipc ? task->use.awaited_peers : is_connected(task)) &&
           mu_lane_has_room(lane) &&
           !(mu_lane_uses_nccl(lane) && mu_nccl_needs_own_thread(&lane->gpu->nccl)) &&
           mu_precheck_passes(task);
}

static bool claim_lane(mu_task *task) {
    mu_gpu *gpu = task->lane->gpu;
    mu_ledger_lock(gpu->ledger);
    if (task->lane->flying_count >= mu_most_in_flight) {
        /* Most of them may be over, with nobody having looked. */
        mu_ledger_unlock(gpu->ledger);
        mu_gpu_poll(gpu);
        mu_ledger_lock(gpu->ledger);
    }
    bool claimed = may_submit_here(task);
    task->lane->busy |= claimed;
    mu_ledger_unlock(gpu->ledger);
    return claimed;
}

static void hand_over(mu_task *task) {
    mu_ledger *ledger = task->lane->gpu->ledger;
    mu_ledger_lock(ledger);
    mu_task_hand_over(task);
    mu_ledger_unlock(ledger);
}

static muster_status start_task(mu_task *task, const mu_op *call) {
    /* The transfers of a batch must not wait for each other on one stream. And NCCL's own thread
     * would take the per-thread stream to mean its own. */
    bool direct = (!call->has_handle || call->device.in_stream) && call == task->op &&
                  call->stream != MU_STREAM_PER_THREAD;
    if (direct && task->lane->gpu->ipc) {
        int64_t deadline = call->has_handle ? mu_now() + IN_STREAM_WAIT_NS : MU_NEVER;
        task->use.awaited_peers = mu_ipc_await_check(task, deadline) == MUSTER_OK;
    }
    if (direct && claim_lane(task)) {
        task->use.direct = true;
        mu_task_submit(task, NULL);
        return MUSTER_OK;
    }
    MU_TRY(mu_task_mark_ready(task));
    if (claim_lane(task))
        mu_task_submit(task, NULL);
    else
        hand_over(task);
    return MUSTER_OK;
}

static muster_status launch(mu_gpu *gpu, mu_op *op) {
    MU_EACH_UNIT(unit, gpu, op) {
        if (unit->device.task->use.place_in_launch == 0)
            MU_TRY(start_task(unit->device.task, op));
        else
            MU_TRY(mu_ipc_ready_follower(unit->device.task));
    }
    if (op->device.in_stream && op->device.task && op->device.task->use.direct)
        op->device.is_queued = mu_task_await_place(op->device.task, 0) == MUSTER_OK;
    /* A capture may end as soon as the call returns, so even with a handle it waits. */
    if (op->has_handle &&
        (!op->device.captured || op->device.in_stream || lacks_own_half(gpu, op, true)))
        return MUSTER_OK;
    MU_EACH_UNIT(unit, gpu, op) {
        MU_TRY(mu_task_await_place(unit->device.task, MU_NEVER));
        if (!op->has_handle)
            MU_TRY(mu_task_follow(unit->device.task, op->stream));
    }
    return MUSTER_OK;
}

muster_status mu_gpu_launch(mu_gpu *gpu, mu_op *op) {
    bool pushed = false;
    muster_status status = mu_cuda_enter(&gpu->cuda, &pushed);
    if (status == MUSTER_OK)
        status = launch(gpu, op);
    mu_cuda_leave(&gpu->cuda, pushed);
    mu_gpu_unprepare(gpu, op);
    if (status != MUSTER_OK)
        status = mu_gpu_fail_op(gpu, op, status);
    return op->has_handle ? MUSTER_OK : status;
}
