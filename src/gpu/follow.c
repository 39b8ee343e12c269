/* Ordering the caller's streams after an operation. */
#include "gpu/backend.h"

#include "gpu/ipc/ipc.h"
#include "op/progress.h"

static muster_status await_submission(mu_op *unit, int64_t deadline) {
    mu_op *entry = mu_first_entry(unit);
    mu_op_state state = mu_op_get_state(entry);
    if (MU_LIKELY(state == MU_SUBMITTED || state == MU_DONE))
        return MUSTER_OK;
    return mu_progress_await(entry, MU_SUBMITTED, deadline);
}

static bool may_be_waited_for(const void *arg) {
    const mu_task *task = arg;
    return !mu_order_overtakes(task->use.turn.number) || task->use.graph || mu_op_is_over(task->op);
}

muster_status mu_task_await_place(const mu_task *task, int64_t deadline) {
    MU_TRY(await_submission(task->op, deadline));
    if (MU_LIKELY(may_be_waited_for(task)))
        return MUSTER_OK;
    if (!mu_progress_until(task->op->ledger, may_be_waited_for, task, deadline))
        return MUSTER_PENDING;
    return await_submission(task->op, deadline); /* it may have failed meanwhile */
}

muster_status mu_task_follow(const mu_task *task, mu_stream *stream) {
    if (task->use.direct && stream == task->op->stream)
        return MUSTER_OK;
    MU_TRY(mu_ipc_await_mark(task, MU_MARK_DONE, stream));
    MU_TRY(MU_CUDA(&task->lane->gpu->cuda, cuStreamWaitEvent, stream, task->done, 0));
    return task->lane->kind == MU_LANE_RECV ? mu_hold_stream(task, stream) : MUSTER_OK;
}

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
    muster_status status = mu_task_await_place(task, deadline);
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
    MU_EACH_UNIT(unit, gpu, op)
    MU_TRY(wait_for_unit(gpu, unit, MU_NEVER, &follower));
    return MUSTER_OK;
}

muster_status mu_gpu_wait_queued(mu_gpu *gpu, mu_op *op, int64_t deadline) {
    if (is_queued(op))
        return MUSTER_OK;
    MU_EACH_UNIT(unit, gpu, op)
    MU_TRY(wait_for_unit(gpu, unit, deadline, NULL));
    return MUSTER_OK;
}
