/* Suspending and resuming a group's lanes.
 *
 * A job takes the ranks through the steps together. It calls neither CUDA nor NCCL, but gives each
 * lane's thread a chore, so a failure finds the lanes as it does at any other time. */
#include "gpu/graph.h"
#include "gpu/lane.h"
#include "gpu/registrations.h"

#include <stdlib.h>

/* CUDA tells of a graph's end from a thread of its own, a little after the event. */
#define GRAPH_GRACE_NS (100 * MU_MS)
/* Pausing is quicker to undo than freeing, and is chosen if it leaves at most this share. */
enum { MOST_PERCENT_LEFT = 10 };

/* ---- Chores ---- */

static void add_holdings(mu_holdings *sum, const mu_holdings *part) {
    sum->bytes += part->bytes;
    sum->pausable_bytes += part->pausable_bytes;
    sum->has_graphs |= part->has_graphs;
    sum->cannot_pause |= part->cannot_pause;
}

static bool keeps_a_graph(mu_lane *lane) {
    int64_t deadline = mu_now() + GRAPH_GRACE_NS;
    while (mu_lane_is_held_by_graph(lane) && mu_now() < deadline)
        mu_sleep_until(mu_now() + MU_MS);
    return mu_lane_is_held_by_graph(lane);
}

static muster_status survey_lane(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    const mu_transport *transport = gpu->transport;
    mu_holdings own = {.has_graphs = keeps_a_graph(lane), .cannot_pause = !transport->survey};
    if (transport->survey && mu_lane_has_peers(lane))
        transport->survey(lane, &own);
    /* Buffers are deregistered for a pause, but a graph may depend on their registration. */
    own.cannot_pause |= own.has_graphs && gpu->registered > 0;
    mu_ledger_lock(gpu->ledger);
    add_holdings(&gpu->suspension.holdings, &own);
    mu_ledger_unlock(gpu->ledger);
    return MUSTER_OK;
}

static bool drops_registrations(const mu_lane *lane) {
    return lane->kind == MU_LANE_COLLECTIVE && mu_lane_has_peers(lane) &&
           lane->gpu->suspension.method != MU_KEEP_FOR_GRAPHS;
}

static muster_status suspend_lane(mu_lane *lane) {
    if (drops_registrations(lane))
        MU_TRY(mu_registrations_suspend(lane));
    if (mu_lane_has_peers(lane))
        MU_TRY(mu_lane_transport(lane)->suspend(lane));
    mu_stream *stream = lane->stream;
    lane->stream = NULL;
    return MU_CUDA(&lane->gpu->cuda, cuStreamDestroy_v2, stream);
}

static muster_status resume_lane(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    const mu_transport *transport = gpu->transport;
    MU_TRY(mu_cuda_make_stream(&gpu->cuda, gpu->config.high_priority, &lane->stream));
    if (mu_lane_has_peers(lane) && transport->resume)
        MU_TRY(transport->resume(lane));
    return drops_registrations(lane) ? mu_registrations_resume(lane) : MUSTER_OK;
}

/* ---- Steps ---- */

static muster_status await_unless_stopping(mu_gpu *gpu, bool (*reached)(const void *gpu)) {
    mu_progress_until(gpu->ledger, reached, gpu, MU_NEVER);
    return gpu->stopping ? mu_gpu_refuse_stopped(gpu) : MUSTER_OK;
}

static bool is_quiet(const void *arg) {
    const mu_gpu *gpu = arg;
    return gpu->stopping ||
           (gpu->suspension.op->host.finished && gpu->ledger->progress.device_pending == 0);
}

static bool are_chores_done(const void *arg) {
    const mu_gpu *gpu = arg;
    return gpu->stopping || gpu->suspension.chores_left == 0;
}

/* The lanes work side by side, since each may wait for other peers. */
static muster_status run_on_lanes(mu_gpu *gpu, mu_chore *chore) {
    mu_ledger_lock(gpu->ledger);
    MU_LIST_EACH(node, &gpu->lanes) {
        mu_lane *lane = MU_CONTAINER(node, mu_lane, link);
        lane->chore = chore;
        gpu->suspension.chores_left++;
        mu_lane_wake(lane);
    }
    mu_ledger_unlock(gpu->ledger);
    return await_unless_stopping(gpu, are_chores_done);
}

static mu_suspend_method choose_method(const mu_holdings *all) {
    if (all->has_graphs)
        return all->cannot_pause ? MU_KEEP_FOR_GRAPHS : MU_PAUSE;
    bool leaves_little = 100 * (all->bytes - all->pausable_bytes) < MOST_PERCENT_LEFT * all->bytes;
    return leaves_little && !all->cannot_pause ? MU_PAUSE : MU_FREE;
}

static muster_status all_gather(mu_gpu *gpu, const void *item, size_t item_size, void *items) {
    return mu_health_all_gather(gpu->health, NULL, gpu->ledger->size, MU_GPU_KEY(MU_SHARE_HOLDINGS),
                                item, item_size, items);
}

static muster_status agree_on_method(mu_gpu *gpu) {
    mu_holdings sum = {0};
    mu_holdings *each = calloc(gpu->ledger->size, sizeof *each);
    if (!each)
        return mu_out_of_memory();
    muster_status status = all_gather(gpu, &gpu->suspension.holdings, sizeof *each, each);
    for (int rank = 0; rank < gpu->ledger->size; rank++)
        add_holdings(&sum, &each[rank]);
    gpu->suspension.method = choose_method(&sum);
    free(each);
    return status;
}

/* A lane is surveyed only once it is connected, which takes its other end. So when all ranks have
 * surveyed theirs, no lane is still to come. */
static muster_status suspend(mu_gpu *gpu) {
    mu_gpu_await_replays(gpu, MU_NEVER);
    gpu->suspension.holdings = (mu_holdings){0};
    MU_TRY(run_on_lanes(gpu, survey_lane));
    MU_TRY(agree_on_method(gpu));
    return run_on_lanes(gpu, suspend_lane);
}

static muster_status take_steps(mu_gpu *gpu) {
    MU_TRY(await_unless_stopping(gpu, is_quiet));
    MU_TRY(gpu->suspension.phase == MU_SUSPENDING ? suspend(gpu) : run_on_lanes(gpu, resume_lane));
    return all_gather(gpu, NULL, 0, NULL);
}

static void run(void *arg) {
    mu_gpu *gpu = arg;
    mu_op *op = gpu->suspension.op;
    muster_status status = take_steps(gpu);
    if (status != MUSTER_OK)
        mu_gpu_fail_op(gpu, op, status);
    mu_ledger_lock(gpu->ledger);
    if (status == MUSTER_OK)
        gpu->suspension.phase = op->signature.kind == MU_SUSPEND ? MU_SUSPENDED : MU_ACTIVE;
    mu_order_clear_late(&gpu->forming);
    mu_ledger_finish_part(op);
    mu_ledger_drop_op(op);
    mu_ledger_unlock(gpu->ledger);
    mu_ledger_wake(gpu->ledger);
}

/* ---- For the group ---- */

void mu_gpu_begin_transition(mu_gpu *gpu, mu_op *op) {
    bool suspends = op->signature.kind == MU_SUSPEND;
    if (gpu->suspension.phase == (suspends ? MU_SUSPENDED : MU_ACTIVE))
        return;
    gpu->suspension.phase = suspends ? MU_SUSPENDING : MU_RESUMING;
    gpu->suspension.op = op;
    mu_ledger_hold_op(op);
    op->parts++;
    /* As in forming, NCCL's set-up must not be queued behind other groups' later work. */
    if (!suspends && gpu->transport->waits_on_gpu && gpu->ledger->size > 1) {
        gpu->forming.number = mu_order_next();
        mu_order_set_late(&gpu->forming);
    }
    if (!gpu->suspension.job.run)
        gpu->suspension.job = mu_ledger_job(gpu->ledger, MU_THREAD_WORKER, run, gpu);
    (void)mu_job_schedule(&gpu->suspension.job);
}

muster_status mu_gpu_reclaim(mu_gpu *gpu, int64_t deadline) {
    const mu_transport *transport = gpu->transport;
    muster_status status = transport->reclaim ? transport->reclaim(gpu, deadline) : MUSTER_OK;
    if (status == MUSTER_OK || status == MUSTER_PENDING)
        return status;
    return gpu->stopping ? mu_gpu_refuse_stopped(gpu) : mu_gpu_fail_op(gpu, NULL, status);
}
