/* Making, splitting and ending communicators. */
#include "stand_in/nccl/comm.h"

#include "base/clock.h"
#include "base/hash.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { STREAMS_PER_COMM = 2 };

/* An id names a memory file that its maker holds open until its own communicator is whole. */
typedef struct location {
    pid_t pid;
    int fd;
    uint64_t nonce;
} location;

static location locate(const mu_nccl_id *id) {
    location where;
    memcpy(&where, id->bytes, sizeof where);
    return where;
}

static void make_id(mu_nccl_id *id) {
    location where = {getpid(), memfd_create("stand-in", MFD_CLOEXEC),
                      mu_read_clock(CLOCK_MONOTONIC)};
    if (where.fd < 0 || ftruncate(where.fd, sizeof(segment)) != 0 ||
        write(where.fd, &where.nonce, sizeof where.nonce) != sizeof where.nonce)
        stand_in_die("no shared memory can be made");
    *id = (mu_nccl_id){0};
    memcpy(id->bytes, &where, sizeof where);
}

static void release_id(mu_nccl_id *id) {
    if (locate(id).pid == getpid())
        close(locate(id).fd);
    *id = (mu_nccl_id){0};
}

int ncclGetUniqueId(mu_nccl_id *id) {
    if (stand_in_fails(__func__))
        return SYSTEM_ERROR;
    make_id(id);
    return MU_NCCL_SUCCESS;
}

static segment *map_segment(const mu_nccl_id *id) {
    location where = locate(id);
    char path[64];
    uint64_t nonce = 0;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", where.pid, where.fd);
    /* The maker may have given up, and the number may by now be another file's. */
    char target[32] = "";
    if (readlink(path, target, sizeof target - 1) < 0 || !strstr(target, "memfd:stand-in"))
        return NULL;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    void *shared = MAP_FAILED;
    if (pread(fd, &nonce, sizeof nonce, 0) == sizeof nonce && nonce == where.nonce)
        shared = mmap(NULL, sizeof(segment), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    return shared == MAP_FAILED ? NULL : shared;
}

static uint64_t own_host(void) {
    uint64_t host = 0;
    for (const char *at = getenv("NCCL_HOSTID"); at && *at; at++)
        host = mu_hash_word(host, *at);
    return host;
}

/* `owner` is the communicator whose abort ends the wait. */
static int attach(mu_nccl_comm *comm, const mu_nccl_comm *owner) {
    stand_in_use_queue();
    comm->shared = map_segment(&comm->id);
    if (!comm->shared)
        return REMOTE_ERROR;
    bool may_share = version_from(30) && stand_in_setting("NCCL_MULTI_RANK_GPU_ENABLE", 0);
    member *members = comm->shared->members;
    members[comm->rank].host = own_host();
    members[comm->rank].device = comm->device;
    members[comm->rank].meetings = 1;
    for (int rank = 0; rank < comm->size; rank++) {
        while (members[rank].meetings == 0 && !owner->stop)
            nap();
        if (owner->stop)
            return INTERNAL_ERROR;
        for (int lower = 0; lower < rank && !may_share; lower++) {
            if (members[lower].host == members[rank].host &&
                members[lower].device == members[rank].device)
                return INVALID_USAGE;
        }
    }
    release_id(&comm->id);
    return take_for_comm(comm);
}

static int attach_alone(mu_nccl_comm *comm) {
    return attach(comm, comm);
}

static _Atomic bool unloaded;

static void unload(void) {
    unloaded = true;
}

static mu_nccl_comm *make_comm(int size, int rank, bool blocking, comm_limits limits) {
    static atomic_flag started = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&started))
        atexit(unload);
    mu_nccl_comm *comm = stand_in_alloc(sizeof *comm);
    comm->size = size;
    comm->rank = rank;
    comm->blocking = blocking;
    comm->limits = limits;
    comm->device = stand_in_device();
    stand_in.communicators++;
    comm->context = stand_in_context();
    stand_in_count_streams(STREAMS_PER_COMM);
    comm->order = stand_in_make_event();
    return comm;
}

static bool is_whole(const mu_nccl_config *config) {
    return config && config->size == sizeof *config &&
           config->version >= MU_NCCL_VERSION(2, 32, 3) && version_from(32);
}

static bool accept_config(const mu_nccl_config *config) {
    stand_in.min_ctas = config->min_ctas;
    stand_in.max_ctas = config->max_ctas;
    if (config->split_share == 1)
        stand_in_die("communicators cannot share their resources here");
    return config->magic == MU_NCCL_CONFIG_MAGIC &&
           (config->size == offsetof(mu_nccl_config, comm_name) || is_whole(config)) &&
           (config->max_ctas == INT_MIN || config->max_ctas > 0) &&
           (config->min_ctas == INT_MIN ||
            (config->min_ctas > 0 && config->min_ctas <= config->max_ctas));
}

/* The environment overrides the config. */
static comm_limits read_limits(const mu_nccl_config *config) {
    int min = config && config->min_ctas != INT_MIN ? config->min_ctas : 1;
    int max = config && config->max_ctas != INT_MIN ? config->max_ctas : MOST_CHANNELS;
    max = MU_MIN(stand_in_setting("NCCL_MAX_CTAS", max), MOST_CHANNELS);
    return (comm_limits){MU_MIN(stand_in_setting("NCCL_MIN_CTAS", min), max), max,
                         is_whole(config) && config->nvls_host_mode == MU_NCCL_NO_MULTICAST};
}

int ncclCommInitRankConfig(mu_nccl_comm **comm, int size, mu_nccl_id id, int rank,
                           mu_nccl_config *config) {
    if (stand_in_device() < 0 || stand_in_fails(__func__))
        return CUDA_FAILED;
    if (size > MOST_RANKS || rank >= size || (config && !accept_config(config)))
        return INVALID_ARGUMENT;
    *comm = make_comm(size, rank, !config || config->blocking, read_limits(config));
    (*comm)->id = id;
    stand_in.id_count = 1;
    return start_job(*comm, attach_alone);
}

int ncclCommInitRank(mu_nccl_comm **comm, int size, mu_nccl_id id, int rank) {
    return ncclCommInitRankConfig(comm, size, id, rank, NULL);
}

int ncclCommInitRankScalable(mu_nccl_comm **comm, int size, int rank, int id_count, mu_nccl_id *ids,
                             mu_nccl_config *config) {
    if (!version_from(23))
        stand_in_die("this version has no ncclCommInitRankScalable");
    for (int i = 1; i < id_count; i++) {
        if (locate(&ids[i]).pid == 0 || locate(&ids[i]).pid == locate(&ids[i - 1]).pid)
            return INVALID_ARGUMENT;
    }
    int result = ncclCommInitRankConfig(comm, size, ids[0], rank, config);
    stand_in.id_count = id_count;
    return result;
}

static bool comes_before(const split_offer *a, int a_rank, const split_offer *b, int b_rank) {
    return a->key != b->key ? a->key < b->key : a_rank < b_rank;
}

static mu_nccl_comm *make_child(mu_nccl_comm *comm, int round) {
    mu_nccl_comm *child = make_comm(0, 0, comm->child_blocks, comm->child_limits);
    child->device = comm->device;
    const split_offer *first = &comm->offer;
    int first_rank = comm->rank;
    for (int rank = 0; rank < comm->size; rank++) {
        const split_offer *offer = &comm->shared->members[rank].offers[round];
        if (offer->color != comm->offer.color)
            continue;
        child->size++;
        child->rank += comes_before(offer, rank, &comm->offer, comm->rank);
        if (comes_before(offer, rank, first, first_rank)) {
            first = offer;
            first_rank = rank;
        }
    }
    child->id = first->id;
    if (first_rank == comm->rank)
        comm->offer.id = (mu_nccl_id){0};
    return child;
}

static int split(mu_nccl_comm *comm) {
    int round = comm->splits++ % 2;
    make_id(&comm->offer.id);
    comm->shared->members[comm->rank].offers[round] = comm->offer;
    int result = meet_all(comm);
    if (result == MU_NCCL_SUCCESS && comm->offer.color != MU_NCCL_NO_COLOR) {
        mu_nccl_comm *child = make_child(comm, round);
        result = attach(child, comm);
        *comm->child = child;
    }
    release_id(&comm->offer.id);
    return result;
}

int ncclCommSplit(mu_nccl_comm *comm, int color, int key, mu_nccl_comm **child,
                  mu_nccl_config *config) {
    int result = begin_call(comm, __func__);
    if (result != MU_NCCL_SUCCESS || !accept_config(config))
        return end_call(comm, result != MU_NCCL_SUCCESS ? result : INVALID_ARGUMENT);
    if (comm->suspended)
        stand_in_die("a suspended communicator was split");
    *child = NULL;
    comm->offer = (split_offer){.color = color, .key = key};
    comm->child = child;
    comm->child_blocks = config->blocking;
    comm->child_limits = read_limits(config);
    stand_in.splits += !config->blocking;
    result = start_job(comm, split);
    return end_call(comm, result == MU_NCCL_IN_PROGRESS ? MU_NCCL_SUCCESS : result);
}

int ncclCommRegister(mu_nccl_comm *comm, void *data, size_t bytes, void **handle) {
    int result = begin_call(comm, __func__);
    if (result == MU_NCCL_SUCCESS && bytes > 0) {
        stand_in_check_memory(data, bytes, comm->device);
        *handle = data;
        comm->registrations++;
        stand_in.registrations++;
    }
    return end_call(comm, result);
}

int ncclCommDeregister(mu_nccl_comm *comm, void *handle) {
    int result = begin_call(comm, __func__);
    if (result == MU_NCCL_SUCCESS && handle) {
        comm->registrations--;
        stand_in.registrations--;
    }
    return end_call(comm, result);
}

static int await_plans(mu_nccl_comm *comm) {
    while (comm->plans > 0)
        nap();
    return MU_NCCL_SUCCESS;
}

int ncclCommFinalize(mu_nccl_comm *comm) {
    int result = begin_call(comm, __func__);
    if (result != MU_NCCL_SUCCESS || comm->finalized || comm->revoked)
        return end_call(comm, result != MU_NCCL_SUCCESS ? result : INVALID_ARGUMENT);
    comm->finalized = true;
    return end_call(comm, start_job(comm, await_plans));
}

void free_comm(mu_nccl_comm *comm) {
    while (comm->stop && stand_in.abort_sticks)
        nap();
    join_job(comm);
    await_plans(comm);
    stand_in_drain();
    if (unloaded)
        stand_in_die("a communicator was freed after exit had unloaded the CUDA runtime");
    if (comm->inside > 0)
        stand_in_die("a communicator was freed under a thread that is inside it");
    if (comm->shared) {
        comm->shared->members[comm->rank].gone = true;
        munmap(comm->shared, sizeof *comm->shared);
    }
    release_id(&comm->id);
    give_back_resources(comm);
    stand_in.communicators--;
    stand_in.suspended -= comm->suspended;
    stand_in.registrations -= comm->registrations;
    stand_in_count_streams(-STREAMS_PER_COMM);
    cuEventDestroy_v2(comm->order);
    free(comm->requests);
    free(comm);
}

int ncclCommDestroy(mu_nccl_comm *comm) {
    if (comm->state != MU_NCCL_SUCCESS)
        stand_in_die("a pending or failed communicator was destroyed and not aborted");
    free_comm(comm);
    return stand_in_fails(__func__) ? INTERNAL_ERROR : MU_NCCL_SUCCESS;
}

int ncclCommAbort(mu_nccl_comm *comm) {
    comm->stop = true;
    if (!version_from(22) || !defer_freeing(comm))
        free_comm(comm);
    return stand_in_fails(__func__) ? INTERNAL_ERROR : MU_NCCL_SUCCESS;
}

int ncclCommRevoke(mu_nccl_comm *comm, int flags) {
    if (!version_from(28) || flags != 0)
        stand_in_die("this version has no such ncclCommRevoke");
    if (comm->state == MU_NCCL_IN_PROGRESS)
        stand_in_die("a communicator was revoked during a job");
    if (comm->inside > 0 && !is_in_group())
        stand_in_die("a revoke stopped NCCL's threads under a thread that is inside");
    comm->revoked = comm->stop = true;
    return stand_in_fails(__func__) ? INTERNAL_ERROR : MU_NCCL_SUCCESS;
}
