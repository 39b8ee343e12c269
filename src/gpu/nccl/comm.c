#include "gpu/nccl/comm.h"

#include "base/clock.h"
#include "gpu/transport.h"

#include <sched.h>

/* A warm submission is pending for tens of microseconds; anything longer waits for a peer. */
#define YIELDING_NS (300 * MU_US)
#define LONGEST_NAP_NS MU_MS

static void pause_polling(int64_t started, int64_t now) {
    if (now - started < YIELDING_NS)
        sched_yield();
    else
        mu_sleep_until(now + MU_MIN((now - started) / 8, LONGEST_NAP_NS));
}

static muster_status check_outcome(const mu_nccl *nccl, const char *call, int result) {
    muster_status status = mu_nccl_check(nccl, call, result);
    return status == MUSTER_OK || result == MU_NCCL_CUDA_FAILED ? status : MU_SYMPTOM;
}

/* Waits until the last call on `handle` has taken effect. `give_up` may be NULL. */
static muster_status poll_until_ready(const mu_nccl *nccl, mu_nccl_comm *handle, const char *call,
                                      const _Atomic bool *give_up, int64_t deadline) {
    int state = MU_NCCL_SUCCESS;
    for (int64_t started = 0;;) {
        MU_TRY(MU_NCCL(nccl, ncclCommGetAsyncError, handle, &state));
        if (state != MU_NCCL_IN_PROGRESS)
            return check_outcome(nccl, call, state);
        int64_t now = mu_now();
        if ((give_up && *give_up) || now >= deadline)
            return mu_error(MUSTER_ERR_TIMEOUT, "%s did not finish", call);
        started = started ? started : now;
        pause_polling(started, now);
    }
}

/* Some versions join a finished job's thread only at the next call on its communicator, and until
 * then it may still write to state that a call on another one needs. */
static muster_status join_job(const mu_nccl *nccl, mu_nccl_comm *handle) {
    int size = 0;
    if (!nccl->quirks.thread_local_jobs)
        return MUSTER_OK;
    return MU_NCCL(nccl, ncclCommCount, handle, &size);
}

static muster_status await_job(mu_comm *comm, mu_nccl_comm *handle, const char *call,
                               int64_t deadline) {
    MU_TRY(poll_until_ready(comm->nccl, handle, call, comm->give_up, deadline));
    return join_job(comm->nccl, handle);
}

static mu_nccl_config make_config(const mu_comm *comm, bool blocking) {
    mu_nccl_config config = mu_nccl_make_config(blocking, comm->min_ctas, comm->max_ctas);
    if (comm->forgoes_multicast)
        mu_nccl_forgo_multicast(comm->nccl, &config);
    return config;
}

/* The call returns success while it is pending, and it is the parent that tells when it is over. */
static muster_status split(mu_comm *comm, int color, int key, bool blocking, int64_t deadline,
                           mu_nccl_comm **child) {
    mu_nccl_config config = make_config(comm, blocking);
    MU_TRY(MU_NCCL(comm->nccl, ncclCommSplit, comm->root, color, key, &comm->offspring, &config));
    MU_TRY(await_job(comm, comm->root, "ncclCommSplit", deadline));
    *child = comm->offspring;
    comm->offspring = NULL;
    return MUSTER_OK;
}

muster_status mu_comm_split(mu_comm *comm, int color, int key, int64_t deadline,
                            mu_nccl_comm **child) {
    return split(comm, color, key, false, deadline, child);
}

muster_status mu_comm_adopt(mu_comm *comm, mu_nccl_comm *root) {
    mu_nccl_comm *working = root;
    comm->root = root;
    MU_TRY(await_job(comm, root, "making an NCCL communicator", MU_NEVER));
    /* Equal keys keep the order of ranks. */
    if (comm->blocking)
        MU_TRY(split(comm, 0, 0, true, MU_NEVER, &working));
    comm->working = working;
    return MUSTER_OK;
}

muster_status mu_comm_init(mu_comm *comm, int size, int rank, mu_nccl_id *ids, int id_count) {
    const mu_nccl *nccl = comm->nccl;
    mu_nccl_config config = make_config(comm, false);
    if (id_count > 1)
        MU_TRY(MU_NCCL(nccl, ncclCommInitRankScalable, &comm->root, size, rank, id_count, ids,
                       &config));
    else
        MU_TRY(MU_NCCL(nccl, ncclCommInitRankConfig, &comm->root, size, *ids, rank, &config));
    return mu_comm_adopt(comm, comm->root);
}

/* Up to 2.23, a lone ncclSend or ncclRecv returns success before its kernel is on the stream. The
 * group and the poll are therefore unconditional: no return value is trusted to make them needless.
 * The operation's deadline ends the poll by failing the group. */
muster_status mu_comm_submit(mu_comm *comm, mu_issuer *issue, const void *arg) {
    const mu_nccl *nccl = comm->nccl;
    mu_nccl_comm *working = comm->working;
    if (!working)
        return mu_error(MUSTER_ERR_DEVICE, "the NCCL communicator was aborted");
    MU_TRY(mu_nccl_check(nccl, "ncclGroupStart", nccl->ncclGroupStart()));
    muster_status issued = issue(arg, working);
    int ended = nccl->ncclGroupEnd();
    /* A call also returns an error that NCCL's threads have met before it. */
    if (issued != MUSTER_OK)
        return ended == MU_NCCL_REMOTE_ERROR || ended == MU_NCCL_SYSTEM_ERROR ? MU_SYMPTOM : issued;
    MU_TRY(check_outcome(nccl, "ncclGroupEnd", ended));
    return await_job(comm, working, "an NCCL launch", MU_NEVER);
}

muster_status mu_comm_check(mu_comm *comm) {
    int state = MU_NCCL_SUCCESS;
    if (!comm->working)
        return MUSTER_OK;
    MU_TRY(MU_NCCL(comm->nccl, ncclCommGetAsyncError, comm->working, &state));
    return check_outcome(comm->nccl, "a running NCCL operation", state);
}

/* Returns how many there are. */
static int list_handles(const mu_comm *comm, mu_nccl_comm *handles[2]) {
    handles[0] = comm->root;
    handles[1] = comm->working;
    return !handles[0] ? 0 : handles[1] == handles[0] ? 1 : 2;
}

/* NCCL refuses the question if its memory manager is turned off, and then cannot suspend either. */
bool mu_comm_measure(const mu_comm *comm, uint64_t *bytes, uint64_t *pausable_bytes) {
    const mu_nccl *nccl = comm->nccl;
    mu_nccl_comm *handles[2];
    if (!nccl->quirks.suspends)
        return false;
    for (int i = list_handles(comm, handles) - 1; i >= 0; i--) {
        uint64_t total = 0;
        uint64_t part = 0;
        if (nccl->ncclCommMemStats(handles[i], MU_NCCL_TOTAL_BYTES, &total) != MU_NCCL_SUCCESS ||
            nccl->ncclCommMemStats(handles[i], MU_NCCL_SUSPENDABLE_BYTES, &part) != MU_NCCL_SUCCESS)
            return false;
        *bytes += MU_MAX(total, part);
        *pausable_bytes += part;
    }
    return true;
}

static muster_status set_paused(mu_comm *comm, bool pauses) {
    const mu_nccl *nccl = comm->nccl;
    const char *call = pauses ? "ncclCommSuspend" : "ncclCommResume";
    mu_nccl_comm *handles[2];
    for (int i = list_handles(comm, handles) - 1; i >= 0; i--) {
        int result = pauses ? nccl->ncclCommSuspend(handles[i], MU_NCCL_SUSPEND_MEMORY)
                            : nccl->ncclCommResume(handles[i]);
        MU_TRY(check_outcome(nccl, call, result));
        MU_TRY(await_job(comm, handles[i], call, MU_NEVER));
    }
    return MUSTER_OK;
}

muster_status mu_comm_pause(mu_comm *comm) {
    return set_paused(comm, true);
}

muster_status mu_comm_unpause(mu_comm *comm) {
    return set_paused(comm, false);
}

void mu_comm_interrupt(mu_comm *comm, void (*await_exit)(void *), void *arg) {
    const mu_nccl *nccl = comm->nccl;
    mu_nccl_comm *working = comm->working;
    bool revokes = comm->blocking && nccl->quirks.revoke;
    if (!working || !nccl->quirks.grouped_abort || nccl->ncclGroupStart() != MU_NCCL_SUCCESS)
        return;
    /* In a group, either call only raises flags. Even a revoke would go on to stop NCCL's threads
     * and run its callbacks, under the thread that is inside. */
    revokes ? nccl->ncclCommRevoke(working, 0) : nccl->ncclCommAbort(working);
    await_exit(arg);
    nccl->ncclGroupEnd();
    if (revokes)
        return;
    comm->working = NULL;
    if (comm->root == working)
        comm->root = NULL;
}

static muster_status finalize(const mu_nccl *nccl, mu_nccl_comm *handle, int64_t deadline) {
    MU_TRY(MU_NCCL(nccl, ncclCommFinalize, handle));
    MU_TRY(poll_until_ready(nccl, handle, "ncclCommFinalize", NULL, deadline));
    return join_job(nccl, handle);
}

/* Finalizing tells NCCL's threads to end and destroying waits for them, so both are told first. */
muster_status mu_comm_finish(mu_comm *comm, int64_t deadline) {
    mu_nccl_comm *handles[2];
    int count = list_handles(comm, handles);
    for (int i = count - 1; i >= 0; i--)
        MU_TRY(finalize(comm->nccl, handles[i], deadline));
    /* Whether a failed Destroy has freed its handle is unknown, so it is never used again. */
    for (int i = count - 1; i >= 0; i--)
        comm->nccl->ncclCommDestroy(handles[i]);
    comm->working = comm->root = NULL;
    return MUSTER_OK;
}

void mu_comm_abort(mu_comm *comm, void (*before_freeing)(void *), void *arg) {
    const mu_nccl *nccl = comm->nccl;
    if (!comm->root && !comm->offspring)
        return;
    /* In a group the calls only raise flags. Its end frees the two side by side, which takes half a
     * second. */
    bool two = comm->working && comm->working != comm->root;
    bool grouped =
        comm->working && nccl->quirks.grouped_abort && nccl->ncclGroupStart() == MU_NCCL_SUCCESS;
    if (two)
        nccl->ncclCommAbort(comm->working);
    if (comm->root)
        nccl->ncclCommAbort(comm->root);
    if (grouped && before_freeing)
        before_freeing(arg);
    if (grouped)
        nccl->ncclGroupEnd();
    /* Only now has the thread that writes this ended. */
    if (comm->offspring)
        nccl->ncclCommAbort(comm->offspring);
    comm->working = comm->root = comm->offspring = NULL;
}
