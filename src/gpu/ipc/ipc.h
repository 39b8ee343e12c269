/* The transport of a group whose ranks all share one GPU. It takes NCCL's place in the lanes.
 *
 * Ranks copy straight out of each other's memory, ordered by words that their streams write and
 * wait for. A waiting stream blocks its hardware queue, and with it other streams; and a thread
 * that waits for the device can hold up every other thread's CUDA calls. Hence the one rule: a wait
 * is put on a stream only after the write that ends it has been put on the peer's. So an operation
 * reaches its stream only once the peers have called too, and then needs no more help. A small send
 * that is copied to a free slot waits for nothing that its receiver has yet to do. */
#ifndef MU_GPU_IPC_IPC_H
#define MU_GPU_IPC_IPC_H

#include "gpu/backend.h"

typedef struct mu_ipc mu_ipc;

extern const mu_transport mu_ipc_transport;
/* A buffer of more than this is offered as it is; a smaller one is quicker to copy than to map. */
extern size_t mu_ipc_direct_bytes;
/* A send of up to this is buffered. */
extern size_t mu_ipc_buffered_bytes;
/* Of a lane's larger staging buffer. Tests lower all three. */
extern size_t mu_ipc_staging_bytes;

/* False if the settings or the size rule it out, whatever the other ranks say. */
bool mu_ipc_is_possible(const mu_gpu *gpu);
/* On every rank's forming thread, in the context. Gives NULL unless all can use this transport. */
muster_status mu_ipc_create(mu_gpu *gpu, mu_ipc **made);
/* With the lock, as it becomes the group's. The collective lane's teardown then undoes it. */
void mu_ipc_attach(mu_ipc *ipc);
/* Instead, if the group has stopped meanwhile. */
void mu_ipc_discard(mu_ipc *ipc);
void mu_ipc_destroy(mu_ipc *ipc);

#endif
