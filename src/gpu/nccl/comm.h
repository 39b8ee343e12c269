/* One communicator from birth to death. Only this file polls NCCL, and only mu_comm_submit opens a
 * group around operations. One thread at a time may be inside, mu_comm_interrupt apart. */
#ifndef MU_GPU_NCCL_COMM_H
#define MU_GPU_NCCL_COMM_H

#include "gpu/nccl.h"

#include <stdatomic.h>

typedef struct mu_comm {
    const mu_nccl *nccl;
    const _Atomic bool *give_up; /* ends every wait but that of mu_comm_finish */
    int min_ctas;
    int max_ctas;
    bool blocking; /* operations run on a blocking child of `root` */
    bool forgoes_multicast;
    /* Never blocking, so that making it, and splitting from it, can be given up. */
    mu_nccl_comm *root;
    /* Operations run on this: `root`, or its blocking child. NULL until it is whole. */
    _Atomic(mu_nccl_comm *) working;
    /* NCCL writes a split's result from a thread of its own, even after we have given up. */
    mu_nccl_comm *offspring;
} mu_comm;

muster_status mu_comm_init(mu_comm *comm, int size, int rank, mu_nccl_id *ids, int id_count);
/* Takes over what mu_comm_split gave, whatever it returns. */
muster_status mu_comm_adopt(mu_comm *comm, mu_nccl_comm *root);
/* `child` becomes NULL for MU_NCCL_NO_COLOR. */
muster_status mu_comm_split(mu_comm *comm, int color, int key, int64_t deadline,
                            mu_nccl_comm **child);

typedef muster_status mu_issuer(const void *arg, mu_nccl_comm *comm);

/* The one way to NCCL's operations, which `issue` makes. MUSTER_OK means that their kernels are on
 * the stream. Nothing that NCCL's own calls return means that. */
muster_status mu_comm_submit(mu_comm *comm, mu_issuer *issue, const void *arg);
/* Reports an error that NCCL's threads have met. Never blocks. */
muster_status mu_comm_check(mu_comm *comm);

/* Adds its device memory, and how much of that a pause gives back. False if it cannot pause. */
bool mu_comm_measure(const mu_comm *comm, uint64_t *bytes, uint64_t *pausable_bytes);
/* NCCL's own suspend and resume. All ranks call, and the first waits for the whole device. */
muster_status mu_comm_pause(mu_comm *comm);
muster_status mu_comm_unpause(mu_comm *comm);

/* Makes a thread that is stuck inside return, where the version allows it. Calls `await_exit`
 * before it frees anything. May block for good. */
void mu_comm_interrupt(mu_comm *comm, void (*await_exit)(void *), void *arg);
/* Lets the kernels end, then frees. After an error, what is left needs mu_comm_abort. */
muster_status mu_comm_finish(mu_comm *comm, int64_t deadline);
/* Stops the kernels, then frees. May block for good. Where NCCL can do the two apart, it calls
 * `before_freeing` in between, unless that is NULL. */
void mu_comm_abort(mu_comm *comm, void (*before_freeing)(void *), void *arg);

/* A job that a failure leaves pending would outlive the state of a thread that muster does not own,
 * so only a lane's own thread may start one. */
static inline bool mu_comm_needs_own_thread(const mu_comm *comm) {
    const mu_quirks *quirks = &comm->nccl->quirks;
    return !comm->blocking && quirks->thread_per_call && quirks->thread_local_jobs;
}

#endif
