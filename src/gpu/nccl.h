/* The part of NCCL's interface that muster uses, and what differs between its versions. */
#ifndef MU_GPU_NCCL_H
#define MU_GPU_NCCL_H

#include "base/settings.h"
#include "gpu/cuda.h"

typedef struct mu_nccl_comm mu_nccl_comm;

typedef struct mu_nccl_id {
    char bytes[128];
} mu_nccl_id;

/* ncclConfig_t. NCCL reads as much as `size` says, and fills in the rest with defaults. */
typedef struct mu_nccl_config {
    size_t size;
    unsigned magic;
    unsigned version;
    int blocking;
    int cga_cluster_size;
    int min_ctas;
    int max_ctas;
    const char *net_name;
    int split_share;
    int traffic_class; /* padding in 2.18, so it is copied: it must say "unset" */
    /* The rest is that of 2.32.3, and is passed only to set `nvls_host_mode`. */
    const char *comm_name;
    int unused[14];
    int nvls_host_mode;
    int padding;
} mu_nccl_config;

/* ncclCollConfig_t of 2.31. */
typedef struct mu_nccl_call_config {
    size_t size;
    unsigned magic;
    unsigned version;
    void *extensions;
    int min_ctas;
    int max_ctas;
    int nvls_ctas;
    int cga_cluster_size;
    const char *algorithms;
    int insists_on_algorithms;
    int cta_policy;
    uint64_t profiler_tag;
} mu_nccl_call_config;

#define MU_NCCL_VERSION(major, minor, patch) ((major)*10000 + (minor)*100 + (patch))
#define MU_NCCL_CONFIG_MAGIC 0xcafebeefu
#define MU_NCCL_NO_COLOR (-1)
#define MU_NCCL_NO_MULTICAST INT32_MAX

enum {
    MU_NCCL_SUCCESS = 0,
    MU_NCCL_CUDA_FAILED = 1,
    MU_NCCL_SYSTEM_ERROR = 2,
    MU_NCCL_REMOTE_ERROR = 6,
    MU_NCCL_IN_PROGRESS = 7
};
enum { MU_NCCL_SUSPEND_MEMORY = 1 };
enum { MU_NCCL_SUSPENDABLE_BYTES = 0, MU_NCCL_TOTAL_BYTES = 3 };
enum { MU_NCCL_SCALAR_ON_DEVICE, MU_NCCL_SCALAR_ON_HOST };
enum { MU_NCCL_SUM, MU_NCCL_PROD, MU_NCCL_MAX, MU_NCCL_MIN, MU_NCCL_AVG };
enum {
    MU_NCCL_I8,
    MU_NCCL_U8,
    MU_NCCL_I32,
    MU_NCCL_U32,
    MU_NCCL_I64,
    MU_NCCL_U64,
    MU_NCCL_F16,
    MU_NCCL_F32,
    MU_NCCL_F64,
    MU_NCCL_BF16,
    MU_NCCL_F8E4M3,
    MU_NCCL_F8E5M2
};

/* Each returns an ncclResult_t. */
#define MU_NCCL_CALLS(X)                                                                         \
    X(ncclGetVersion, (int *version))                                                            \
    X(ncclGetUniqueId, (mu_nccl_id * id))                                                        \
    X(ncclCommInitRankConfig,                                                                    \
      (mu_nccl_comm * *comm, int size, mu_nccl_id id, int rank, mu_nccl_config *config))         \
    X(ncclCommSplit,                                                                             \
      (mu_nccl_comm * comm, int color, int key, mu_nccl_comm **child, mu_nccl_config *config))   \
    X(ncclCommGetAsyncError, (mu_nccl_comm * comm, int *state))                                  \
    X(ncclCommCount, (mu_nccl_comm * comm, int *size))                                           \
    X(ncclCommFinalize, (mu_nccl_comm * comm))                                                   \
    X(ncclCommDestroy, (mu_nccl_comm * comm))                                                    \
    X(ncclCommAbort, (mu_nccl_comm * comm))                                                      \
    X(ncclRedOpCreatePreMulSum,                                                                  \
      (int *op, const void *factor, int type, int residence, mu_nccl_comm *comm))                \
    X(ncclRedOpDestroy, (int op, mu_nccl_comm *comm))                                            \
    X(ncclGroupStart, (void))                                                                    \
    X(ncclGroupEnd, (void))                                                                      \
    X(ncclSend,                                                                                  \
      (const void *in, size_t count, int type, int peer, mu_nccl_comm *comm, mu_stream *stream)) \
    X(ncclRecv,                                                                                  \
      (void *out, size_t count, int type, int peer, mu_nccl_comm *comm, mu_stream *stream))      \
    X(ncclBroadcast, (const void *in, void *out, size_t count, int type, int root,               \
                      mu_nccl_comm *comm, mu_stream *stream))                                    \
    X(ncclAllReduce, (const void *in, void *out, size_t count, int type, int op,                 \
                      mu_nccl_comm *comm, mu_stream *stream))                                    \
    X(ncclReduce, (const void *in, void *out, size_t count, int type, int op, int root,          \
                   mu_nccl_comm *comm, mu_stream *stream))                                       \
    X(ncclReduceScatter, (const void *in, void *out, size_t count, int type, int op,             \
                          mu_nccl_comm *comm, mu_stream *stream))                                \
    X(ncclAllGather,                                                                             \
      (const void *in, void *out, size_t count, int type, mu_nccl_comm *comm, mu_stream *stream))

/* Newer than 2.18: `quirks` says which may be called. */
#define MU_NCCL_NEWER_CALLS(X)                                                           \
    X(ncclCommRegister, (mu_nccl_comm * comm, void *data, size_t bytes, void **handle))  \
    X(ncclCommDeregister, (mu_nccl_comm * comm, void *handle))                           \
    X(ncclCommInitRankScalable, (mu_nccl_comm * *comm, int size, int rank, int id_count, \
                                 mu_nccl_id *ids, mu_nccl_config *config))               \
    X(ncclReduceScatterConfig,                                                           \
      (const void *in, void *out, size_t count, int type, int op, mu_nccl_comm *comm,    \
       mu_stream *stream, const mu_nccl_call_config *config))                            \
    X(ncclCommRevoke, (mu_nccl_comm * comm, int flags))                                  \
    X(ncclCommSuspend, (mu_nccl_comm * comm, int flags))                                 \
    X(ncclCommResume, (mu_nccl_comm * comm))                                             \
    X(ncclCommMemStats, (mu_nccl_comm * comm, int statistic, uint64_t *value))

/* What differs between versions. */
typedef struct mu_quirks {
    bool thread_per_call;   /* a non-blocking communicator starts a thread for every submission */
    bool thread_local_jobs; /* that thread works on the state of the one that made the call */
    bool fragile_groups;    /* see goes_alone in nccl/launch.c */
    bool fragile_connect;   /* the process crashes if a collective fails while it connects */
    bool registers;
    bool grouped_abort; /* in a group, Abort raises its flag at once and frees only at the end */
    bool scalable_init;
    bool fp8;
    bool revoke;
    bool suspends;
    bool shares;             /* NCCL_MULTI_RANK_GPU_ENABLE lets ranks be on one GPU */
    bool implicit_order;     /* NCCL_LAUNCH_ORDER_IMPLICIT exists */
    bool optional_multicast; /* a communicator can do without */
    bool unscaled_pat;       /* see mu_averaging */
} mu_quirks;

typedef struct mu_nccl {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator */
#define MU_NCCL_FIELD(name, parameters) int(*name) parameters;
    MU_NCCL_CALLS(MU_NCCL_FIELD)
    MU_NCCL_NEWER_CALLS(MU_NCCL_FIELD)
#undef MU_NCCL_FIELD
    const char *(*ncclGetErrorString)(int result);
    const char *(*ncclGetLastError)(mu_nccl_comm *comm);
    int version;
    mu_quirks quirks;
    bool blocking; /* operations run on blocking children of the communicators */
} mu_nccl;

/* Makes the call, and turns a failure into this thread's last error. "In progress" is none. */
#define MU_NCCL(nccl, name, ...) mu_nccl_check((nccl), #name, (nccl)->name(__VA_ARGS__))

MU_COLD void mu_nccl_set_error(const mu_nccl *nccl, const char *call, int result);

static inline muster_status mu_nccl_check(const mu_nccl *nccl, const char *call, int result) {
    if (MU_LIKELY(result == MU_NCCL_SUCCESS || result == MU_NCCL_IN_PROGRESS))
        return MUSTER_OK;
    mu_nccl_set_error(nccl, call, result);
    return MUSTER_ERR_DEVICE;
}

muster_status mu_nccl_load(mu_nccl *nccl, const mu_settings *settings);
/* Has NCCL connect collectives while it makes a communicator, unless the user has chosen. */
muster_status mu_nccl_connect_eagerly(void);
/* Turns on NCCL's mode for ranks that share a GPU, unless the environment speaks of it. */
muster_status mu_nccl_allow_sharing(void);

/* How to ask for a reduce-scatter's average, or its sum with a factor. NCCL's PAT algorithm cannot
 * scale and gives the plain sum, yet from 2.31 on NCCL may pick it. */
typedef enum mu_averaging {
    MU_AVERAGE_PLAINLY,
    MU_AVERAGE_WITHOUT_PAT,
    MU_AVERAGE_BY_REDUCES /* one for each rank, which is slower */
} mu_averaging;

extern const mu_nccl_call_config mu_nccl_without_pat;

/* Once a communicator exists, as NCCL has then added its files' settings to the environment. */
mu_averaging mu_nccl_choose_averaging(const mu_nccl *nccl);

/* A bound of 0 is NCCL's choice. */
mu_nccl_config mu_nccl_make_config(bool blocking, int min_ctas, int max_ctas);
/* Where the version allows it. A switch has few multicast slots, and transfers need none. */
void mu_nccl_forgo_multicast(const mu_nccl *nccl, mu_nccl_config *config);
/* "NCCL 2.28.9". */
void mu_text_add_nccl_version(mu_text *text, int version);
void mu_nccl_describe(const mu_nccl *nccl, mu_text *text);

#endif
