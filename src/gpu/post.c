/* The caller's side: checking a call, submitting it here or handing it to its lane, and ordering
 * the caller's streams after it. */
#include "gpu/check.h"
#include "gpu/graph.h"
#include "gpu/lane.h"
#include "gpu/registrations.h"
#include "gpu/task.h"
#include "gpu/worker.h"

#include <stdio.h>

/* How long MUSTER_IN_STREAM waits for the peers on a shared GPU. */
#define IN_STREAM_WAIT_NS (50 * MU_MS)

/* A unit is the part of a call that is one task. */
static mu_op *first_unit(const mu_gpu *gpu, mu_op *op) {
    return op->signature.kind == MU_BATCH && gpu->layout->splits_batches ? op->first_child : op;
}

#define EACH_UNIT(unit, gpu, op) \
    for (mu_op * (unit) = first_unit((gpu), (op)); (unit); (unit) = mu_next_entry((op), unit))

static int direction(const mu_op *transfer) {
    return transfer->signature.kind == MU_SEND ? 1 : -1;
}

/* ---- Preparing ---- */

static muster_status ask(const mu_transport *transport, mu_gpu *gpu, const mu_op *entry) {
    if ((entry->signature.flags & MU_HAS_FACTOR) &&
        (!transport->applies_factors || gpu->ledger->size == 1))
        return mu_refuse_factor();
    return transport->check ? transport->check(gpu, &entry->signature) : MUSTER_OK;
}

/* Forming may yet choose a transport that can do it. Other errors can come and go during that
 * wait, so the refusal is kept aside. */
MU_COLD static muster_status ask_again(mu_gpu *gpu, const mu_op *entry, const mu_transport *asked,
                                       muster_status refusal) {
    char cause[MU_ERROR_CAPACITY];
    snprintf(cause, sizeof cause, "%s", muster_last_error());
    const mu_transport *chosen = mu_gpu_await_transport(gpu);
    return chosen == asked ? mu_error(refusal, "%s", cause) : ask(chosen, gpu, entry);
}

static muster_status check_block(const mu_cuda *cuda, const mu_op *entry, const char *base,
                                 mu_block block, bool must_exist) {
    if (block.count == 0)
        return MUSTER_OK;
    return mu_cuda_check_memory(cuda, base + block.start * mu_op_element_size(entry), must_exist);
}

static muster_status check_memory(const mu_cuda *cuda, const mu_op *entry, bool must_exist) {
    if (entry->in)
        MU_TRY(mu_cuda_check_memory(cuda, entry->in, must_exist));
    if (entry->out && entry->out != entry->in)
        MU_TRY(mu_cuda_check_memory(cuda, entry->out, must_exist));
    if (entry->device.factor_is_on_device)
        MU_TRY(mu_cuda_check_memory(cuda, entry->device.factor.address, must_exist));
    for (int rank = 0; entry->device.places && rank < entry->ledger->size; rank++) {
        MU_TRY(check_block(cuda, entry, entry->in, mu_device_in_block(entry, rank), must_exist));
        MU_TRY(check_block(cuda, entry, entry->out, mu_device_out_block(entry, rank), must_exist));
    }
    return MUSTER_OK;
}

static muster_status check_entry(mu_gpu *gpu, mu_op *entry, bool captured) {
    /* Until forming has chosen, the transport that it may yet replace would accept a factor. */
    const mu_transport *transport =
        entry->signature.flags & MU_HAS_FACTOR ? mu_gpu_await_transport(gpu) : gpu->transport;
    muster_status refusal = ask(transport, gpu, entry);
    if (refusal != MUSTER_OK)
        MU_TRY(ask_again(gpu, entry, transport, refusal));
    if (gpu->layout->check)
        MU_TRY(gpu->layout->check(entry));
    /* Memory that a graph allocates does not exist until the graph runs. */
    MU_TRY(check_memory(&gpu->cuda, entry, !captured));
    if (MU_UNLIKELY(gpu->registered > 0))
        mu_registrations_sign(gpu, entry);
    return MUSTER_OK;
}

/* Whether a transfer to oneself in `op` lacks its other half. `posted` says if it is counted yet.
 */
static bool lacks_own_half(mu_gpu *gpu, mu_op *op, bool posted) {
    int sends = 0;
    int receives = 0;
    EACH_UNIT(unit, gpu, op) {
        if (mu_layout_lane_for(gpu->layout, unit) == MU_LANE_SELF)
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
    /* The layout that puts transfers on the collective lane may yet go with its transport. */
    if (mu_layout_lane_for(gpu->layout, unit) == MU_LANE_COLLECTIVE &&
        mu_kind_is_transfer(unit->signature.kind))
        (void)mu_gpu_await_transport(gpu);
    MU_TRY(mu_lane_get(gpu, mu_layout_lane_for(gpu->layout, unit), unit->peer, &lane));
    MU_TRY(mu_task_take(lane, unit, &task));
    const mu_transport *transport = gpu->transport;
    if (transport->prepare)
        transport->prepare(task);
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
    if (first_unit(gpu, op) != op)
        MU_TRY(mu_lanes_make_for_batch(gpu, op));
    EACH_UNIT(unit, gpu, op) {
        unit->stream = op->stream;
        MU_TRY(prepare_unit(gpu, unit, &capture));
    }
    return MUSTER_OK;
}

muster_status mu_gpu_prepare(mu_gpu *gpu, mu_op *op) {
    bool pushed = false;
    MU_TRY(mu_gpu_refuse_suspended(gpu));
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
    EACH_UNIT(unit, gpu, op) {
        if (unit->device.task)
            mu_task_drop(unit->device.task);
    }
    mu_ledger_unlock(gpu->ledger);
}

/* ---- Queueing ---- */

/* A batch makes one launch on each lane. A second would wait in a hardware queue, ahead of the
 * transfers on other lanes that the peer needs first. On a pair's lane the transfers all go one
 * way, so a very long batch may take several. */
static void join_launch(mu_task *task) {
    mu_list *queue = &task->lane->queue;
    mu_task *last = mu_list_empty(queue) ? NULL : mu_task_at(queue->previous);
    if (last && last->use.order.number == task->use.order.number &&
        (task->lane->kind == MU_LANE_COLLECTIVE ||
         last->use.place_in_launch + 1 < mu_most_in_flight)) {
        last->op->device.follower = task->op;
        task->use.place_in_launch = last->use.place_in_launch + 1;
    }
}

void mu_gpu_enqueue(mu_gpu *gpu, mu_op *op) {
    uint64_t number = mu_order_next();
    MU_EACH_ENTRY(entry, op)
        entry->device.order = number;
    EACH_UNIT(unit, gpu, op) {
        mu_task *task = unit->device.task;
        task->references++;
        if (mu_lane_has_peers(task->lane) && mu_lane_transport(task->lane)->waits_on_gpu) {
            task->use.order.number = number;
            join_launch(task);
            mu_check_sign(task);
        }
        mu_list_append(&task->lane->queue, &task->link);
        if (task->lane == gpu->self_lane)
            task->lane->unmatched_sends += direction(unit);
    }
}

/* ---- Launching ---- */

/* Whether submitting on this thread would wait for no peer. */
static bool may_submit_here(mu_task *task) {
    const mu_lane *lane = task->lane;
    return !lane->gpu->stopping && lane->state == MU_LANE_READY && !lane->busy &&
           lane->queue.next == &task->link && lane->kind != MU_LANE_SELF &&
           mu_lane_transport(lane)->launches_at_once(task) && mu_lane_has_room(lane) &&
           mu_check_allows(task);
}

static bool claim_lane(mu_task *task) {
    mu_gpu *gpu = task->lane->gpu;
    mu_ledger_lock(gpu->ledger);
    if (task->lane->in_flight_count >= mu_most_in_flight) {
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

static muster_status start_task(mu_task *task, const mu_op *call, mu_task **first_marked) {
    /* The transfers of a batch must not wait for each other on one stream. And NCCL's own thread
     * would take the per-thread stream to mean its own. */
    bool direct = (!call->has_handle || call->device.in_stream) && call == task->op &&
                  call->stream != MU_STREAM_PER_THREAD;
    const mu_transport *transport = mu_lane_transport(task->lane);
    if (direct && transport->await_peers)
        transport->await_peers(task, call->has_handle ? mu_now() + IN_STREAM_WAIT_NS : MU_NEVER);
    if (direct && claim_lane(task)) {
        task->use.direct = true;
        mu_task_submit(task, NULL);
        return MUSTER_OK;
    }
    MU_TRY(mu_task_mark_ready(task, first_marked));
    if (claim_lane(task))
        mu_task_submit(task, NULL);
    else
        hand_over(task);
    return MUSTER_OK;
}

/* A task that was queued while the group formed may yet have to be launched by itself. */
static muster_status start_follower(mu_task *task, mu_task **first_marked) {
    mu_gpu *gpu = task->lane->gpu;
    if (gpu->ledger->set_up && mu_lane_transport(task->lane)->waits_on_gpu)
        return MUSTER_OK;
    MU_TRY(mu_task_mark_ready(task, first_marked));
    mu_ledger_lock(gpu->ledger);
    task->use.handed_over = true;
    mu_lane_wake(task->lane);
    mu_ledger_unlock(gpu->ledger);
    return MUSTER_OK;
}

static muster_status await_submission(mu_op *unit, int64_t deadline) {
    mu_op *entry = mu_first_entry(unit);
    mu_op_state state = mu_op_get_state(entry);
    if (MU_LIKELY(state == MU_SUBMITTED || state == MU_DONE))
        return MUSTER_OK;
    return mu_progress_await(entry, MU_SUBMITTED, deadline);
}

static bool may_be_waited_for(const void *arg) {
    const mu_task *task = arg;
    return !mu_order_overtakes(task->use.order.number) || task->use.graph ||
           mu_op_is_over(task->op);
}

/* Returns once the caller may queue work behind the task (see order.h); MUSTER_PENDING at the
 * deadline. */
static muster_status await_place(const mu_task *task, int64_t deadline) {
    MU_TRY(await_submission(task->op, deadline));
    if (MU_LIKELY(may_be_waited_for(task)))
        return MUSTER_OK;
    if (!mu_progress_until(task->op->ledger, may_be_waited_for, task, deadline))
        return MUSTER_PENDING;
    return await_submission(task->op, deadline); /* it may have failed meanwhile */
}

static muster_status launch(mu_gpu *gpu, mu_op *op) {
    mu_task *first_marked = NULL;
    EACH_UNIT(unit, gpu, op) {
        if (unit->device.task->use.place_in_launch == 0)
            MU_TRY(start_task(unit->device.task, op, &first_marked));
        else
            MU_TRY(start_follower(unit->device.task, &first_marked));
    }
    if (op->device.in_stream && op->device.task && op->device.task->use.direct)
        op->device.is_queued = await_place(op->device.task, 0) == MUSTER_OK;
    /* A capture may end as soon as the call returns, so even with a handle it waits. */
    if (op->has_handle &&
        (!op->device.captured || op->device.in_stream || lacks_own_half(gpu, op, true)))
        return MUSTER_OK;
    EACH_UNIT(unit, gpu, op) {
        MU_TRY(await_place(unit->device.task, MU_NEVER));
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

/* ---- Waiting with a handle ---- */

/* A captured event means something only until its capture ends. */
static muster_status follow_unless_capture_ended(const mu_task *task, mu_stream *stream) {
    mu_capture capture = {0};
    if (task->use.graph)
        MU_TRY(mu_cuda_get_capture(&task->lane->gpu->cuda, stream, &capture));
    return task->use.graph && !capture.graph ? MUSTER_OK : mu_task_follow(task, stream);
}

static muster_status enter_and_follow(const mu_task *task, mu_stream *stream) {
    mu_gpu *gpu = task->lane->gpu;
    bool pushed = false;
    muster_status status = mu_cuda_enter(&gpu->cuda, &pushed);
    if (status == MUSTER_OK)
        status = follow_unless_capture_ended(task, stream);
    mu_cuda_leave(&gpu->cuda, pushed);
    return status == MUSTER_OK ? status : mu_gpu_fail_op(gpu, task->op, status);
}

/* `stream` points to the one that is to follow, if any. */
static muster_status wait_for_unit(mu_gpu *gpu, mu_op *unit, int64_t deadline,
                                   mu_stream *const *stream) {
    mu_ledger_lock(gpu->ledger);
    mu_task *task = unit->device.task;
    if (task)
        task->references++;
    mu_ledger_unlock(gpu->ledger);
    if (!task)
        return await_submission(unit, deadline);
    muster_status status = await_place(task, deadline);
    if (status == MUSTER_OK && stream)
        status = enter_and_follow(task, *stream);
    mu_ledger_lock(gpu->ledger);
    mu_task_drop(task);
    mu_ledger_unlock(gpu->ledger);
    return status;
}

/* The usual case of MUSTER_IN_STREAM, which needs no lock. */
static bool is_queued(const mu_op *op) {
    return op->device.is_queued && mu_op_get_state(op) != MU_FAILED;
}

muster_status mu_gpu_wait_stream(mu_gpu *gpu, mu_op *op, void *stream) {
    if (is_queued(op) && stream == op->stream)
        return MUSTER_OK;
    mu_stream *follower = stream;
    EACH_UNIT(unit, gpu, op)
        MU_TRY(wait_for_unit(gpu, unit, MU_NEVER, &follower));
    return MUSTER_OK;
}

muster_status mu_gpu_wait_queued(mu_gpu *gpu, mu_op *op, int64_t deadline) {
    if (is_queued(op))
        return MUSTER_OK;
    EACH_UNIT(unit, gpu, op)
        MU_TRY(wait_for_unit(gpu, unit, deadline, NULL));
    return MUSTER_OK;
}
