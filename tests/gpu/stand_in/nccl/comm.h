/* The NCCL stand-in's insides. A communicator is shared memory with a byte pipe for each direction
 * of each pair. Like NCCL's, its kernels check nothing, spin until their data comes, and end
 * without complaint when they are aborted. */
#ifndef TESTS_GPU_STAND_IN_NCCL_COMM_H
#define TESTS_GPU_STAND_IN_NCCL_COMM_H

#include "muster.h"
#include "stand_in/exports.h"

#include <pthread.h>

#pragma GCC visibility push(default)
MU_NCCL_CALLS(STAND_IN_PROTOTYPE)
MU_NCCL_NEWER_CALLS(STAND_IN_PROTOTYPE)
int ncclCommInitRank(mu_nccl_comm **comm, int size, mu_nccl_id id, int rank);
const char *ncclGetErrorString(int result);
const char *ncclGetLastError(mu_nccl_comm *comm);
#pragma GCC visibility pop

enum {
    CUDA_FAILED = 1,
    SYSTEM_ERROR,
    INTERNAL_ERROR,
    INVALID_ARGUMENT,
    INVALID_USAGE,
    REMOTE_ERROR
};
enum { MOST_RANKS = 16, MOST_CHANNELS = 64, PIPE_BYTES = 128 * 1024 };
enum { FOR_TRANSFERS, FOR_COLLECTIVES };
enum { FIRST_OWN_OP = MU_NCCL_AVG + 1, MOST_OWN_OPS = 8 };

typedef struct pipe_end {
    _Atomic uint64_t position;
    _Atomic bool connected;
} pipe_end;

typedef struct byte_pipe {
    pipe_end writer;
    pipe_end reader;
    char bytes[PIPE_BYTES];
} byte_pipe;

typedef struct split_offer {
    int color;
    int key;
    mu_nccl_id id;
} split_offer;

typedef struct member {
    _Atomic int meetings; /* how many of those of all ranks it has come to */
    _Atomic bool gone;
    uint64_t host;
    int device;
    split_offer offers[2];
} member;

typedef struct segment {
    uint64_t nonce;
    member members[MOST_RANKS];
    byte_pipe pipes[2][MOST_RANKS][MOST_RANKS];
} segment;

typedef struct request {
    enum { SEND, RECV, BROADCAST, ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, KINDS } kind;
    const char *in;
    char *out;
    size_t count;
    int type;
    int op;
    int peer;                   /* or root */
    uint64_t factor;            /* with an op of the program's own: the bits of an element */
    const void *factor_address; /* or where on the device the kernel finds them */
} request;

/* From ncclRedOpCreatePreMulSum. */
typedef struct own_op {
    bool exists;
    int type;
    uint64_t factor;
    const void *factor_address;
} own_op;

typedef struct comm_limits {
    int min_ctas;
    int max_ctas;
    bool forgoes_multicast;
} comm_limits;

/* What a communicator takes on this rank. */
typedef struct resources {
    int local_ranks;
    bool is_first_local; /* it counts the multicast slots, which the node's ranks share */
    int channels;
    int p2p_channels;
    int multicast_channels; /* 0 if it has no slot */
    bool has_ring;
    bool has_multicast_buffers;
    bool has_network_buffers[2]; /* for sends, and for receives */
    int64_t device_bytes;
    int64_t suspendable_bytes; /* a part of them, bar while it is suspended */
    int64_t shm_bytes;
    int64_t multicast_slots;
} resources;

static inline bool is_transfer(const request *call) {
    return call->kind == SEND || call->kind == RECV;
}

struct mu_nccl_comm {
    int rank;
    int size;
    int device;
    comm_limits limits;
    resources used;
    own_op own_ops[MOST_OWN_OPS];
    bool blocking;
    bool finalized;
    _Atomic bool suspended;
    _Atomic bool revoked;
    _Atomic bool stop;
    _Atomic int state;
    _Atomic int inside; /* threads that are in a call on it */
    _Atomic int plans;  /* on streams or in graphs */
    int registrations;
    segment *shared;
    mu_event *order;
    const void *running; /* the plan; graphs' kernels take turns by this */
    bool algorithms[KINDS][2];

    bool has_job;
    pthread_t job_thread;
    int (*job)(mu_nccl_comm *comm);
    mu_context *context;
    /* The job's arguments. */
    mu_nccl_id id;
    split_offer offer;
    int splits;
    bool child_blocks;
    comm_limits child_limits;
    mu_nccl_comm **child;
    request *requests;
    int request_count;
    mu_stream *stream;
};

int nccl_version(void);
bool version_from(int minor);
/* Whether collectives connect on first use, and not when the communicator is made. */
bool connects_lazily(void);
void nap(void);
/* These wait until `stop`, and then return an error. */
int meet_all(mu_nccl_comm *comm);
int await_flag(const mu_nccl_comm *comm, const _Atomic bool *flag);

/* Every call on a communicator begins and ends so. Beginning refuses one that is pending. */
int begin_call(mu_nccl_comm *comm, const char *call);
int end_call(mu_nccl_comm *comm, int result);
/* Runs the job, on a thread of its own and after a delay if the communicator does not block. */
int start_job(mu_nccl_comm *comm, int (*job)(mu_nccl_comm *));
void join_job(mu_nccl_comm *comm);

/* Inside a group, keeps the communicator for free_comm at the group's end. */
bool defer_freeing(mu_nccl_comm *comm);
bool is_in_group(void);
void free_comm(mu_nccl_comm *comm);
/* Makes one kernel of the communicator's requests. */
int launch_requests(mu_nccl_comm *comm);

/* These two take what NCCL would, and fail as it would if the node has run out. */
int take_for_comm(mu_nccl_comm *comm);
int take_for_connection(mu_nccl_comm *comm, const request *call);
void give_back_resources(mu_nccl_comm *comm);
void suspend_resources(mu_nccl_comm *comm);
int resume_resources(mu_nccl_comm *comm);
/* How many blocks a kernel of the communicator's requests has. */
int count_blocks(const mu_nccl_comm *comm);

size_t type_bytes(int type);
static inline size_t block_bytes(const request *call) {
    return call->count * type_bytes(call->type);
}
/* `gathered` holds a block from each rank, and then each rank's factor. */
void reduce_blocks(const request *call, const char *gathered, int ranks, int rank);

#endif
