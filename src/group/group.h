/* A group: its ledger, and the layers that work on it. */
#ifndef MU_GROUP_GROUP_H
#define MU_GROUP_GROUP_H

#include "base/buffer.h"
#include "base/error.h"
#include "base/fork.h"
#include "gpu/gpu.h"
#include "group/failure.h"
#include "group/family.h"
#include "group/joiners.h"
#include "health/children.h"
#include "host/host.h"
#include "store/rendezvous.h"

/* What a group was opened with, and hands down to its children. */
typedef struct mu_traits {
    char name[MU_NAME_CAPACITY];
    int64_t timeout_ns;
    bool checks_nan;
    bool has_gpu;
    mu_peers peers;
    mu_gpu_config gpu;
    mu_settings settings;
} mu_traits;

struct muster_group {
    mu_ledger ledger;
    mu_host *host;
    mu_gpu *gpu; /* NULL for a CPU group */
    mu_health *health;
    unsigned fork_generation;
    _Atomic int calls;          /* that are under way, and one more until close has finished */
    _Atomic bool closed;        /* to new operations; set under the ledger's lock */
    _Atomic bool is_recovering; /* it has been shrunk, or aborted with a tree */
    mu_list in_process;         /* these two belong to process.c */
    uint64_t serial;
    mu_failure failure;
    mu_family family;
    mu_joiner_watch joiner_watch;
    mu_rendezvous *rendezvous;
    mu_thread former;
    mu_op *opening;    /* pending until the group has formed */
    int *parent_ranks; /* NULL if it has no parent */
    /* For a subgroup: how the forming thread learns of the ranks. It frees `arg`. */
    void (*meet)(muster_group *group, void *arg);
    void *meet_arg;
    mu_buffer subgroups; /* how often each set of ranks has made one; under the ledger's lock */
    mu_traits traits;
};

/* The ranks of a child, in order. It starts as zero, and may be freed in any state. */
typedef struct mu_roster {
    int rank;
    int size;
    mu_peer_info *peers;
    int *parent_ranks;    /* -1 for a joiner */
    muster_group *parent; /* NULL on a joiner */
    mu_lineage lineage;
    mu_local_endpoint endpoint;
} mu_roster;

static inline muster_status mu_group_check(const muster_group *group) {
    if (MU_UNLIKELY(!group))
        return mu_error(MUSTER_ERR_INVALID, "the group is NULL");
    if (MU_UNLIKELY(group->fork_generation != mu_fork_generation()))
        return mu_error(MUSTER_ERR_INVALID,
                        "group %s was made before a fork, and belongs to the parent process",
                        group->ledger.label);
    return MUSTER_OK;
}

/* Frees what calls may use besides the ledger's memory, once the last has left a closed group. */
MU_COLD void mu_group_retire(muster_group *group);

static inline muster_group *mu_group_enter(muster_group *group) {
    atomic_fetch_add_explicit(&group->calls, 1, memory_order_relaxed);
    return group;
}

static inline void mu_group_leave(muster_group *const *group) {
    if (MU_UNLIKELY(atomic_fetch_sub(&(*group)->calls, 1) == 1))
        mu_group_retire(*group);
}

/* Keeps a checked group until the function returns, though another thread may close it. */
#define MU_GROUP_KEEP(group)                                                    \
    muster_group *const kept __attribute__((cleanup(mu_group_leave), unused)) = \
        mu_group_enter(group)

/* How every call on a group begins. */
#define MU_GROUP_GUARD(group)      \
    MU_TRY(mu_group_check(group)); \
    MU_GROUP_KEEP(group)

/* Only with the ledger's lock does a yes last. */
static inline bool mu_group_takes_operations(const muster_group *group) {
    return !mu_ledger_failure(&group->ledger) && !group->closed;
}

/* The error for an operation that it does not take. */
static inline muster_status mu_group_refuse(const muster_group *group, const mu_op *op) {
    if (mu_ledger_failure(&group->ledger))
        return mu_ledger_report(&group->ledger, op);
    return mu_error(MUSTER_ERR_INVALID, "another thread has closed group %s", group->ledger.label);
}

/* Every error that broke the group passes through here on its way to the program. */
static inline muster_status mu_group_return(muster_group *group, muster_status status) {
    if (MU_UNLIKELY(status >= MUSTER_ERR_MISMATCH)) {
        mu_ledger_await_buffers(&group->ledger);
        mu_failure_note_told(&group->failure);
        mu_health_await_dump(group->health);
    }
    return status;
}

/* A group that has yet to form. It takes a reference to the rendezvous. */
muster_status mu_group_create(const mu_traits *traits, mu_rendezvous *rendezvous, int rank,
                              int size, muster_group **group);
/* Ends a group whose forming was never started. */
void mu_group_discard(muster_group *group);

/* A child whose ranks have met, and that has yet to be started. It takes the roster's endpoint. */
muster_status mu_group_create_child(const mu_traits *traits, mu_rendezvous *rendezvous,
                                    mu_roster *roster, muster_group **child);
/* Forms the group in the background. If that cannot start, discards it and sets it to NULL. */
muster_status mu_group_start(muster_group **group);
/* Those two in one. */
muster_status mu_group_start_child(const mu_traits *traits, mu_rendezvous *rendezvous,
                                   mu_roster *roster, muster_group **child);

/* Gives a child that has its `parent_ranks` its naming and its place in the tree. On an error,
 * discards it and sets it to NULL. */
muster_status mu_group_inherit(muster_group **child, muster_group *parent, mu_lineage lineage);
muster_status mu_group_inherit_naming(muster_group *child, const muster_group *parent,
                                      mu_lineage lineage);
/* The verdict of an abort on this rank. */
void mu_write_abort(mu_verdict *verdict, const muster_group *group, const char *reason);

/* The parent's, with a name that goes on from the parent's. */
mu_text mu_traits_inherit(mu_traits *traits, const muster_group *parent);

/* For qsort and bsearch. */
int mu_compare_ranks(const void *a, const void *b);

/* Room for `size` ranks. */
muster_status mu_roster_reserve(mu_roster *roster, int size);
/* Completes it from the first `count` of its `parent_ranks`, and its endpoint. */
void mu_roster_fill(mu_roster *roster, muster_group *parent, int count);
void mu_roster_free(mu_roster *roster);

#endif
