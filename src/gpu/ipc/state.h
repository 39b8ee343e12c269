/* What the files of the shared-GPU transport share, and what its ranks do.
 *
 * The team on a lane is all ranks, or a sender and a receiver. Each member has an area in shared
 * memory. An operation is one or two exchanges. In an exchange every member offers its input, as it
 * is or through staging, and then takes what it needs from the others' offers, in one round or
 * several. No rank writes to another's device memory. */
#ifndef MU_GPU_IPC_STATE_H
#define MU_GPU_IPC_STATE_H

#include "gpu/ipc/ipc.h"
#include "gpu/ipc/kernel/arguments.h"
#include "host/shm/handout.h"
#include "host/shm/segment.h"

enum { MU_IPC_MOST_RANKS = MU_KERNEL_MOST_SOURCES, MU_IPC_MOST_EXPORTS = 8192 };
/* Of a ring for small sends. They may fill only a part of the room that a lane has for tasks. */
enum { MU_IPC_SLOTS = 64 };
/* Pieces start on multiples of this, which suits any element and the kernel's wide loads. */
enum { MU_IPC_ALIGNMENT = 256 };

/* A bit for each member. */
typedef uint32_t mu_members;

#define MU_EACH_MEMBER(member, members)                                                \
    for (int64_t member##_left = (members), (member) = 0;                              \
         member##_left && ((member) = __builtin_ctzll((uint64_t)member##_left), true); \
         member##_left &= member##_left - 1)

typedef struct mu_span {
    size_t start;
    size_t bytes;
} mu_span;

/* ---- In shared memory ---- */

/* A member has filled a round when its offer holds that round's data, and drained it when it has
 * read the others'. */
typedef enum mu_milestone { MU_FILLED, MU_DRAINED, MU_MILESTONES } mu_milestone;

/* A member counts each milestone in rounds, and each slot of a pair's ring in small sends. */
#define MU_SLOT_COUNTER(slot) (MU_MILESTONES + (slot))
enum { MU_COUNTERS = MU_SLOT_COUNTER(MU_IPC_SLOTS) };

/* What streams write and wait for. */
typedef struct mu_words {
    _Alignas(MU_CACHE_LINE) _Atomic uint32_t reached[MU_COUNTERS]; /* cyclic */
    /* A graph cannot count its replays. It raises flags at its peers, which lower them again. */
    _Atomic uint32_t flags[MU_MILESTONES][MU_IPC_MOST_RANKS];
} mu_words;

/* An address in an export: an allocation, or a chunk of virtual memory (see chunks.c). */
typedef struct mu_ipc_place {
    const char *address; /* in its owner's process */
    size_t offset;       /* from the export's start */
    uint32_t slot;       /* in its owner's exports */
    uint64_t id;
    mu_ipc_handle handle;
} mu_ipc_place;

typedef struct mu_offer {
    mu_ipc_place place;
    bool captured;
    bool staged;
    bool has_next;     /* as in its plan */
    bool is_ready;     /* it needs no signal, as an earlier one of its launch covers it */
    size_t half_bytes; /* rounds alternate between the two halves of staging */
    size_t stride;     /* from one member's part of a half to the next; 0 if all read the same */
    size_t longest;    /* of the spans */
    mu_span given[MU_IPC_MOST_RANKS];
} mu_offer;

typedef struct mu_member_area {
    _Alignas(MU_APART) _Atomic uint64_t promised[MU_COUNTERS]; /* the write is on a stream */
    _Atomic uint64_t offered;                                  /* exchanges so far */
    mu_offer offers[2];
    mu_ipc_place ring; /* these two are a sender's */
    int32_t tags[MU_IPC_SLOTS];
} mu_member_area;

/* What a rank has exported and not yet freed. */
typedef struct mu_exports {
    _Atomic uint64_t ids[MU_IPC_MOST_EXPORTS];  /* never used twice; 0: none */
    _Atomic uint64_t withdrawals;               /* rises after an id is cleared */
    _Atomic uint64_t heeded[MU_IPC_MOST_RANKS]; /* how many of those each peer has acted on */
    _Atomic uint64_t mapped[MU_IPC_MOST_RANKS][MU_IPC_MOST_EXPORTS]; /* chunks' ids, by each peer */
    mu_invitation inbox;                                             /* for the peers' chunks */
    _Atomic uint64_t parcels; /* how many have been left there */
} mu_exports;

/* ---- In this process ---- */

typedef struct mu_staging {
    char *data;
    size_t bytes;
} mu_staging;

/* Graphs replay at times of their own, so they have staging of their own. They and the calls each
 * have a small buffer, and then a large one. */
enum {
    MU_FOR_SMALL_SENDS,
    MU_FOR_CALLS,
    MU_FOR_GRAPHS = MU_FOR_CALLS + 2,
    MU_STAGING_USES = MU_FOR_GRAPHS + 2
};

/* This rank's end of a lane. It belongs to whoever is inside the lane. */
typedef struct mu_team {
    mu_ipc *ipc;
    int count;
    int self;
    int ranks[MU_IPC_MOST_RANKS];
    size_t first_area;
    uint64_t exchanges;
    uint64_t rounds;
    mu_members readers;        /* that this launch has given memory as it is */
    bool owes_report;          /* that it has drained the last round */
    _Atomic uint64_t buffered; /* small sends so far; any thread may read it */
    mu_staging staging[MU_STAGING_USES];
    mu_event *last[2]; /* the end of the last operation: [captured] */
    uint64_t capture_id;
    _Atomic uint64_t matches; /* of transfers; any thread with the lock adds to it */
} mu_team;

typedef struct mu_exporter mu_exporter;
typedef struct mu_importer mu_importer;

struct mu_ipc {
    mu_gpu *gpu;
    const mu_cuda *cuda;
    uint64_t processes[MU_IPC_MOST_RANKS]; /* equal for ranks that are threads of one */

    void *shared;
    size_t shared_bytes;
    mu_words *words;
    mu_words *device_words; /* the same, as streams address them */
    bool registered;
    mu_member_area *areas;
    mu_exports *exports;

    _Atomic uint32_t *marks; /* pinned */
    _Atomic int marked_tasks;
    _Atomic int mark_users; /* each counts itself in before it looks at `stopping` */

    mu_exporter *exporter;
    mu_importer *importer;
    void (*on_shared)(void); /* called after each new export or mapping */
    mu_module *module;       /* these two belong to whoever is inside the collective lane */
    mu_function *kernel;

    mu_job cleanup; /* these three belong to cleanup.c */
    mu_list in_sweeper;
    _Atomic bool ending;

    struct {
        uint64_t withdrawals;
        int64_t due_ns;
    } asked; /* what the peers were last asked to heed; under the lock */

    int team_count;
    mu_team teams[]; /* for collectives, then a send's and a receive's for each peer */
};

static inline mu_team *mu_team_of(const mu_lane *lane) {
    size_t index = 1 + 2 * (size_t)lane->peer + (lane->kind == MU_LANE_RECV);
    return &lane->gpu->ipc->teams[lane->kind == MU_LANE_COLLECTIVE ? 0 : index];
}

static inline mu_member_area *mu_team_area(const mu_team *team, int64_t member) {
    return &team->ipc->areas[team->first_area + member];
}

static inline mu_members mu_team_others(const mu_team *team) {
    return (mu_members)((UINT64_C(1) << team->count) - 1) & ~(1U << team->self);
}

/* One exchange, as this rank sees it. */
typedef struct mu_plan {
    const char *in;
    char *out;
    size_t in_bytes;                  /* 0 if they are not in one piece, and so must be staged */
    mu_span given[MU_IPC_MOST_RANKS]; /* what each member reads of `in` */
    mu_span taken[MU_IPC_MOST_RANKS]; /* where in `out` each member's data goes */
    const mu_signature *reduction;    /* NULL: copies */
    bool block_for_each;              /* or else all read the same bytes */
    bool overwrites_input;            /* while the others may still be reading it */
    bool meets;                       /* a barrier: all wait for all, without data */
    bool has_previous;                /* these two: an exchange in the same launch */
    bool has_next;
} mu_plan;

/* ---- exchange.c ---- */

muster_status mu_ipc_exchange(mu_team *team, const mu_plan *plan, mu_stream *stream, bool captured);
/* After a launch's exchanges. The stream's later work may then change their inputs. */
muster_status mu_ipc_end_exchanges(mu_team *team, mu_stream *stream);
/* The error for a call that only one of two members captures. */
muster_status mu_team_refuse_capture(const mu_team *team, int capturing, int other);
/* Before a peer's memory is read. A failed peer's buffers are its program's again, so while any
 * rank has failed this waits for the verdict, and gives an error. */
muster_status mu_team_await_health(const mu_team *team);

/* ---- small_sends.c ---- */

/* These three from any thread. Only a send on the lane makes the last two false again. */
bool mu_ipc_is_small_send(const mu_task *task);
bool mu_team_has_free_slot(const mu_team *team);
bool mu_ipc_may_buffer(const mu_task *task);
muster_status mu_ipc_buffer_send(mu_task *task, mu_stream *stream);
/* For a matched transfer: gives the number of its buffered send, or 0 if it is an exchange. */
muster_status mu_ipc_find_buffered(const mu_task *task, uint64_t *number);
muster_status mu_ipc_take_buffered(const mu_task *task, uint64_t number, mu_stream *stream);

/* ---- launch.c: as in mu_transport ---- */

muster_status mu_ipc_launch(mu_task *task, mu_stream *stream);

/* ---- matching.c: transfers run in the order in which they find their other halves ---- */

/* These seven as in mu_transport. */
void mu_ipc_choose_followers(mu_task *task);
void mu_ipc_await_peers(mu_task *task, int64_t deadline);
bool mu_ipc_launches_at_once(const mu_task *task);
bool mu_ipc_may_launch(const mu_task *task);
bool mu_ipc_is_taken(const mu_task *task);
bool mu_ipc_may_end(const mu_task *task);
bool mu_ipc_await_match(mu_lane *lane, int64_t deadline);
/* Without the lock: waits for the peers' calls, as mu_gpu_await_host does. */
muster_status mu_ipc_await_check(mu_task *task, int64_t deadline);
/* The host backend's hook. */
void mu_ipc_on_match(void *gpu, mu_op *transfer);

/* ---- signals.c ---- */

/* After a change to this rank's area. */
void mu_team_notify(const mu_team *team);
/* Has the stream raise one of this rank's counters. */
muster_status mu_signal(mu_team *team, mu_stream *stream, int counter, uint64_t value);
/* Has the stream wait until the members' counters have reached the value. */
muster_status mu_signal_await(mu_team *team, mu_stream *stream, mu_members members, int counter,
                              uint64_t value);
bool mu_signal_is_reached(const mu_team *team, int64_t member, int counter, uint64_t value);
/* The same for a graph. */
muster_status mu_flags_raise(mu_team *team, mu_stream *stream, mu_members members,
                             mu_milestone milestone);
muster_status mu_flags_await(mu_team *team, mu_stream *stream, mu_members members,
                             mu_milestone milestone);
/* After a failure: ends every wait of this rank's streams, without a call to CUDA. Streams that go
 * on undo that, so it is to be repeated. Returns whether anything had been undone. */
bool mu_signals_force(mu_ipc *ipc);

/* ---- chunks.c: in the context ---- */

/* One physical allocation, mapped into a reserved range of addresses. */
typedef struct mu_chunk {
    const char *reservation; /* in its owner's process */
    size_t reserved_bytes;
    size_t offset;
    size_t bytes;
    uint64_t handle; /* the driver's, in that process too */
    uint64_t id;     /* these two are its export's */
    uint64_t slot;
} mu_chunk;

/* A range in this process that stands for a peer's reservation. */
typedef struct mu_mirror mu_mirror;

/* Leaves the chunks in the rank's inbox, and returns how many went. */
size_t mu_chunks_send(const mu_ipc *ipc, int rank, const mu_chunk *chunks, size_t count);
/* Calls `take` with each chunk in this rank's inbox, and a descriptor that it closes afterwards. */
void mu_chunks_receive(const mu_ipc *ipc, int inbox,
                       void (*take)(void *arg, int owner, const mu_chunk *chunk, int fd),
                       void *arg);
/* Maps it for reading, into one of its owner's mirrors or a new one. */
muster_status mu_chunk_map(const mu_cuda *cuda, mu_list *mirrors, const mu_chunk *chunk, int fd,
                           mu_mirror **mirror, void **base);
void mu_chunk_unmap(const mu_cuda *cuda, mu_mirror *mirror, void *base, size_t bytes);

/* ---- exports.c: from any thread, in the context ---- */

/* Freed with free(). */
mu_exporter *mu_exporter_create(mu_ipc *ipc);
/* False if those ranks, a bit for each, cannot read the memory as it is, or not yet. With none
 * named, it takes no virtual memory. */
bool mu_export(mu_exporter *exporter, const void *data, size_t bytes, uint32_t readers,
               mu_ipc_place *place);
/* Allocates it first if need be. It may use slots that are kept from the caller's buffers. */
muster_status mu_export_staging(mu_exporter *exporter, mu_staging *staging, size_t bytes,
                                mu_ipc_place *place);
/* Returns whether any export is left. */
bool mu_exports_withdraw_freed(mu_exporter *exporter);
/* Withdraws the allocation at `base`, or with NULL all. It can be exported again. */
void mu_exports_withdraw(mu_exporter *exporter, const void *base);

/* ---- imports.c: likewise ---- */

/* Before any peer may send chunks. */
muster_status mu_importer_create(mu_ipc *ipc, mu_importer **made);
void mu_importer_destroy(mu_importer *importer);
muster_status mu_import(mu_importer *importer, int rank, const mu_ipc_place *place,
                        const char **address);
typedef enum mu_mappings { MU_NO_MAPPINGS, MU_SOME_MAPPINGS, MU_SOME_WITHDRAWN } mu_mappings;
/* Does not wait, and needs no context. */
mu_mappings mu_imports_check(mu_importer *importer);
/* May wait for the GPU's queued work if there is anything to unmap. Then sets `heeded`. */
void mu_imports_unmap_withdrawn(mu_importer *importer);
/* Once nothing on the GPU reads them: unmaps all, and takes no more. */
void mu_imports_clear(mu_importer *importer);

/* ---- cleanup.c ---- */

/* These two without the lock. After the second, nothing in the background uses the buffers. */
muster_status mu_cleanup_start(mu_ipc *ipc);
void mu_cleanup_stop(mu_ipc *ipc);
/* After a new export or mapping. */
void mu_sweeper_wake(void);
/* mu_transport's on_message: a peer waits for this rank to unmap. */
void mu_cleanup_on_request(void *gpu, int peer, const void *data, size_t length);
/* After a failure: ends the waits of this rank's streams. */
void mu_ipc_release(mu_gpu *gpu);

/* ---- reclaim.c ---- */

/* These two as in mu_transport. */
muster_status mu_ipc_reclaim(mu_gpu *gpu, int64_t deadline);
muster_status mu_ipc_suspend(mu_lane *lane);
/* In the context: frees all staging, and the kernel. */
void mu_ipc_free_memory(mu_ipc *ipc);

/* ---- marks.c ---- */

muster_status mu_marks_allocate(mu_ipc *ipc);
/* Once the group is stopping, or before it has the transport. */
void mu_marks_free(mu_ipc *ipc);
/* mu_transport's before_record and before_wait. */
muster_status mu_ipc_mark(mu_task *task, mu_mark mark, mu_stream *stream);
muster_status mu_ipc_await_mark(const mu_task *task, mu_mark mark, mu_stream *stream);

/* ---- reduce.c ---- */

muster_status mu_ipc_reduce(mu_ipc *ipc, const mu_kernel_arguments *arguments, mu_stream *stream);

#endif
