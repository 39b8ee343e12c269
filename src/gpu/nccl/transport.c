/* A lane's communicator, from connecting to freeing. */
#include "gpu/nccl/state.h"

#include "base/log.h"
#include "gpu/lane.h"

#include <stdlib.h>

static bool shakes_hands(const mu_lane *lane) {
    return lane->kind != MU_LANE_COLLECTIVE && lane->gpu->layout->shake_hands;
}

static muster_status add_lane(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    bool has_routes = mu_lane_has_peers(lane) && !shakes_hands(lane);
    size_t route_bytes = has_routes ? MU_ROUTE_COUNT * sizeof(uint64_t) : 0;
    mu_lane_connection *connection = lane->connection = calloc(1, sizeof *connection + route_bytes);
    if (!connection)
        return mu_out_of_memory();
    connection->other_end = MU_NO_PAIR;
    connection->has_routes = has_routes;
    connection->comm.nccl = mu_nccl_of(gpu);
    connection->comm.give_up = &gpu->stopping;
    connection->comm.min_ctas = gpu->config.min_ctas;
    connection->comm.max_ctas = gpu->config.max_ctas;
    return MUSTER_OK;
}

static muster_status connect_lane(mu_lane *lane) {
    mu_gpu *gpu = lane->gpu;
    MU_TRY(MU_CUDA(&gpu->cuda, cuMemAlloc_v2, (void **)&lane->scratch, 2 * sizeof(float)));
    lane->connection->comm.blocking = mu_nccl_of(gpu)->blocking;
    MU_TRY(gpu->layout->connect(lane));
    MU_TRY(mu_lane_grow_stacks(lane));
    return shakes_hands(lane) ? gpu->layout->shake_hands(lane) : MUSTER_OK;
}

/* Up to NCCL 2.26, a call leaves pointers to its thread's state in the communicator. */
static bool keeps_thread(const mu_lane *lane) {
    return mu_lane_has_peers(lane) && lane->gpu->nccl->is_loaded &&
           mu_nccl_of(lane->gpu)->quirks.thread_local_jobs;
}

static muster_status poll_lane(mu_lane *lane) {
    return mu_comm_check(&lane->connection->comm);
}

static muster_status register_buffer(mu_lane *lane, void *data, size_t bytes, void **handle) {
    const mu_comm *comm = &lane->connection->comm;
    if (!comm->nccl->quirks.registers)
        return MUSTER_OK;
    return MU_NCCL(comm->nccl, ncclCommRegister, comm->working, data, bytes, handle);
}

static muster_status deregister_buffer(mu_lane *lane, void *handle) {
    const mu_comm *comm = &lane->connection->comm;
    return MU_NCCL(comm->nccl, ncclCommDeregister, comm->working, handle);
}

static void close_lane(mu_lane *lane, int64_t deadline) {
    const mu_ledger *ledger = lane->gpu->ledger;
    if (mu_comm_finish(&lane->connection->comm, deadline) != MUSTER_OK)
        mu_log(MUSTER_LOG_INFO, "rank %d aborts a communicator of group %s: %s",
               mu_ledger_own_job_rank(ledger), ledger->label, muster_last_error());
}

static void await_quiet(void *arg) {
    mu_lane *lane = arg;
    if (lane->end == MU_LANE_RUNNING)
        mu_lane_await_quiet(lane);
}

static void abort_lane(mu_lane *lane) {
    mu_lane_connection *connection = lane->connection;
    mu_thread_join(&connection->rescuer);
    /* The parent may have split off a communicator that this lane never came to use. */
    mu_nccl_comm *unused = lane->kind == MU_LANE_COLLECTIVE ? mu_split_take(lane->gpu) : NULL;
    if (unused)
        connection->comm.offspring = unused;
    mu_comm_abort(&connection->comm, await_quiet, lane);
    mu_ledger_lock(lane->gpu->ledger);
    mu_channels_give_back(lane);
    mu_ledger_unlock(lane->gpu->ledger);
}

const mu_transport mu_nccl_transport = {.name = "nccl",
                                        .waits_on_gpu = true,
                                        .applies_factors = true,
                                        .add_lane = add_lane,
                                        .connect = connect_lane,
                                        .finish_forming = mu_nccl_heed_settings,
                                        .keeps_thread = keeps_thread,
                                        .check = mu_nccl_check_call,
                                        .prepare = mu_nccl_find_route,
                                        .launches_at_once = mu_nccl_launches_at_once,
                                        .may_launch = mu_split_may_launch,
                                        .launch = mu_nccl_launch,
                                        .poll = poll_lane,
                                        .register_buffer = register_buffer,
                                        .deregister_buffer = deregister_buffer,
                                        .queue_split = mu_split_queue,
                                        .run_split = mu_split_run,
                                        .cancel_split = mu_split_cancel,
                                        .survey = mu_nccl_survey,
                                        .suspend = mu_nccl_suspend,
                                        .resume = mu_nccl_resume,
                                        .interrupt = mu_rescue_start,
                                        .close = close_lane,
                                        .abort = abort_lane};
