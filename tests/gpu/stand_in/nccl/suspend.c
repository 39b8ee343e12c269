/* Suspending and resuming, by the rules of NCCL's mem_manager.cc. */
#include "stand_in/nccl/comm.h"

static int begin(mu_nccl_comm *comm, const char *call) {
    if (nccl_version() < MU_NCCL_VERSION(2, 29, 7))
        stand_in_die("this version cannot suspend");
    int result = begin_call(comm, call);
    bool has_manager = !stand_in_setting("NCCL_DISABLE_MEM_MANAGER", 0);
    return result == MU_NCCL_SUCCESS && !has_manager ? INVALID_USAGE : result;
}

static int suspend(mu_nccl_comm *comm) {
    if (comm->suspended)
        return INVALID_USAGE;
    stand_in_drain();
    int result = meet_all(comm);
    if (result == MU_NCCL_SUCCESS) {
        suspend_resources(comm);
        comm->suspended = true;
        stand_in.suspended++;
    }
    return result;
}

static int resume(mu_nccl_comm *comm) {
    int result = comm->suspended ? resume_resources(comm) : INVALID_USAGE;
    if (result != MU_NCCL_SUCCESS)
        return result;
    comm->suspended = false;
    stand_in.suspended--;
    return meet_all(comm);
}

static int run_job(mu_nccl_comm *comm, const char *call, int (*job)(mu_nccl_comm *)) {
    int result = begin(comm, call);
    if (result == MU_NCCL_SUCCESS && stand_in_setting("NCCL_COMM_SPLIT_SHARE_RESOURCES", 0))
        result = INVALID_USAGE;
    return end_call(comm, result == MU_NCCL_SUCCESS ? start_job(comm, job) : result);
}

int ncclCommSuspend(mu_nccl_comm *comm, int flags) {
    return flags & MU_NCCL_SUSPEND_MEMORY ? run_job(comm, __func__, suspend) : MU_NCCL_SUCCESS;
}

int ncclCommResume(mu_nccl_comm *comm) {
    return run_job(comm, __func__, resume);
}

int ncclCommMemStats(mu_nccl_comm *comm, int statistic, uint64_t *value) {
    int result = begin(comm, __func__);
    const resources *used = &comm->used;
    if (statistic == MU_NCCL_SUSPENDABLE_BYTES)
        *value = used->suspendable_bytes;
    else if (statistic == MU_NCCL_TOTAL_BYTES)
        *value = used->device_bytes + (comm->suspended ? used->suspendable_bytes : 0);
    else
        stand_in_die("it does not know this statistic");
    return end_call(comm, result);
}
