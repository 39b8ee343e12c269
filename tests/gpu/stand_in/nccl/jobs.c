/* The non-blocking contract: work happens late and on another thread, and a call that comes
 * meanwhile is refused and spoils the communicator. */
#include "stand_in/nccl/comm.h"

#include "base/clock.h"
#include "base/hash.h"

#include <unistd.h>

int nccl_version(void) {
    return stand_in_setting("STAND_IN_NCCL_VERSION", MU_NCCL_VERSION(2, 28, 9));
}

int ncclGetVersion(int *version) {
    *version = nccl_version();
    return stand_in_fails(__func__) ? INTERNAL_ERROR : MU_NCCL_SUCCESS;
}

bool version_from(int minor) {
    return nccl_version() >= MU_NCCL_VERSION(2, minor, 0);
}

bool connects_lazily(void) {
    return version_from(22) && stand_in_setting("NCCL_RUNTIME_CONNECT", 1);
}

const char *ncclGetErrorString(int result) {
    static const char *const texts[] = {"no error",       "CUDA failed",      "system error",
                                        "internal error", "invalid argument", "invalid usage",
                                        "remote error",   "in progress"};
    return (size_t)result < MU_LENGTH(texts) ? texts[result] : "unknown result";
}

const char *ncclGetLastError(mu_nccl_comm *comm) {
    (void)comm;
    return "";
}

void nap(void) {
    usleep(200);
}

int await_flag(const mu_nccl_comm *comm, const _Atomic bool *flag) {
    while (!*flag && !comm->stop)
        nap();
    return comm->stop ? INTERNAL_ERROR : MU_NCCL_SUCCESS;
}

int meet_all(mu_nccl_comm *comm) {
    int meeting = ++comm->shared->members[comm->rank].meetings;
    for (int rank = 0; rank < comm->size; rank++) {
        while (comm->shared->members[rank].meetings < meeting && !comm->stop)
            nap();
    }
    return comm->stop ? INTERNAL_ERROR : MU_NCCL_SUCCESS;
}

static void enter(mu_nccl_comm *comm) {
    if (++comm->inside > 1)
        stand_in_die("two threads are inside one communicator");
}

void join_job(mu_nccl_comm *comm) {
    if (comm->has_job)
        pthread_join(comm->job_thread, NULL);
    comm->has_job = false;
}

int begin_call(mu_nccl_comm *comm, const char *call) {
    enter(comm);
    int state = MU_NCCL_IN_PROGRESS;
    if (atomic_compare_exchange_strong(&comm->state, &state, INVALID_ARGUMENT))
        return INVALID_ARGUMENT;
    if (state == MU_NCCL_SUCCESS)
        join_job(comm);
    return stand_in_fails(call) ? CUDA_FAILED : state;
}

int end_call(mu_nccl_comm *comm, int result) {
    comm->inside--;
    return result;
}

static void delay(int job) {
    uint64_t random = mu_hash_word(mu_hash_word(stand_in_setting("TEST_SEED", 0), job),
                                   stand_in_setting("RANK", 0));
    int longest = stand_in_setting("STAND_IN_DELAY_US", 200);
    if (longest > 0)
        usleep(random % longest);
}

static void *run_job(void *arg) {
    mu_nccl_comm *comm = arg;
    stand_in_adopt_context(comm->context);
    delay(++stand_in.jobs);
    int result = comm->job(comm);
    int pending = MU_NCCL_IN_PROGRESS;
    atomic_compare_exchange_strong(&comm->state, &pending, result);
    return NULL;
}

int start_job(mu_nccl_comm *comm, int (*job)(mu_nccl_comm *)) {
    if (comm->blocking)
        return job(comm);
    stand_in.own_jobs += gettid() == getpid();
    comm->job = job;
    comm->state = MU_NCCL_IN_PROGRESS;
    if (pthread_create(&comm->job_thread, NULL, run_job, comm) != 0)
        stand_in_die("a job's thread cannot start");
    comm->has_job = true;
    return MU_NCCL_IN_PROGRESS;
}

int ncclCommGetAsyncError(mu_nccl_comm *comm, int *state) {
    enter(comm);
    *state = comm->state;
    return end_call(comm, stand_in_fails(__func__) ? INTERNAL_ERROR : MU_NCCL_SUCCESS);
}

int ncclCommCount(mu_nccl_comm *comm, int *size) {
    *size = comm->size;
    return end_call(comm, begin_call(comm, __func__));
}
