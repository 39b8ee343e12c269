/* Stand-ins for libcuda.so.1 and libnccl.so.2, for machines without a GPU. Any program gets them
 * by putting the build's stand-ins/ folder in LD_LIBRARY_PATH.
 *
 *   STAND_IN_DEVICES        how many GPUs there are (16)
 *   STAND_IN_NCCL_VERSION   whose contract NCCL keeps (22809)
 *   STAND_IN_DELAY_US       NCCL's threads start work after a random time up to this (200)
 *   TEST_SEED               seeds those delays
 *   STAND_IN_QUEUES         1: all streams share one hardware queue, where work that waits for
 *                           other work holds up whatever came later (0: each has its own)
 *   STAND_IN_SERIAL         1: the worst that CUDA allows. All work runs in the order of its calls,
 *                           and a call that waits for the device holds up all other threads' calls
 *   STAND_IN_SMALL_BYTES    allocations up to this size may not be exported (1 MiB)
 *   STAND_IN_NODE           a file in which a node's processes count what they use together
 *                           (unset: each counts alone)
 *   STAND_IN_SHM_MIB        the size of the node's /dev/shm (no limit)
 *   STAND_IN_SLOW_FROM, _TO a transfer from the one device to the other takes 100 ms longer
 *
 * The GPUs are H100s on an NVSwitch. Ranks with another NCCL_HOSTID are across a network.
 *
 * Misuse that would corrupt memory in the real libraries ends the process with a message. */
#ifndef TESTS_GPU_STAND_IN_CONTROLS_H
#define TESTS_GPU_STAND_IN_CONTROLS_H

#include "gpu/nccl.h"

#include <stdatomic.h>

enum { STAND_IN_MOST_DEVICES = 16, STAND_IN_SMS = 132, STAND_IN_MULTICAST_SLOTS = 128 };
#define STAND_IN_DEVICE_BYTES ((int64_t)80 << 30)

/* What NCCL would use of a node; nccl/resources.c has the prices. */
typedef struct stand_in_node {
    _Atomic int64_t device_bytes[STAND_IN_MOST_DEVICES];
    _Atomic int64_t shm_bytes;
    _Atomic int64_t multicast_slots;
    _Atomic int multicast_refusals; /* communicators that found no slot */
} stand_in_node;

/* The CUDA library exports one of these under the name stand_in. */
typedef struct stand_in_controls {
    _Atomic(bool (*)(const char *call)) fails; /* if set, it is asked before every call */
    _Atomic bool abort_sticks; /* ncclCommAbort stops the kernels, then waits for this to clear */
    _Atomic bool remote_error; /* running kernels report an asynchronous error */

    _Atomic int live_objects; /* streams, events, memory, contexts, communicators, registrations */
    _Atomic int kernels;
    _Atomic int mappings; /* of other processes' memory, now and ever */
    _Atomic int mappings_made;
    _Atomic int event_stalls; /* times that nothing could run while a stream waited for an event */
    _Atomic int jobs;         /* threads that NCCL has started */
    _Atomic int own_jobs;     /* those of them that the process's first thread asked for */
    _Atomic int id_count;     /* of the last communicator made from ids */
    _Atomic int splits;
    _Atomic int suspended; /* communicators that ncclCommSuspend has left so */
    _Atomic int registrations;
    _Atomic int min_ctas;
    _Atomic int max_ctas;
    _Atomic int stream_priority;
    _Atomic int communicators;
    _Atomic int blocks;      /* of the kernels that have begun and not ended; each wants an SM */
    _Atomic int most_blocks; /* the highest that this has been */
    stand_in_node *node;     /* set by cuInit */
} stand_in_controls;

typedef struct mu_cuda_exec mu_cuda_exec;

/* CUmemAllocationProp. */
typedef struct chunk_properties {
    int type;
    int handle_types;
    int location_type;
    int location;
    uint64_t rest[2];
} chunk_properties;

enum { CHUNK_IS_PINNED = 1, MAY_READ_AND_WRITE = 3 };

/* What tests, benchmarks and examples call besides MU_CUDA_CALLS and MU_NCCL_CALLS. */
#define MORE_CUDA_CALLS(X)                                                                        \
    X(cuGetErrorString, (int result, const char **text))                                          \
    X(cuCtxSetCurrent, (mu_context * context))                                                    \
    X(cuCtxSynchronize, (void))                                                                   \
    X(cuMemGetInfo_v2, (size_t * available, size_t * total))                                      \
    X(cuMemCreate,                                                                                \
      (uint64_t * handle, size_t bytes, const chunk_properties *properties, uint64_t flags))      \
    X(cuMemcpyHtoD_v2, (void *to, const void *from, size_t bytes))                                \
    X(cuMemcpyDtoH_v2, (void *to, const void *from, size_t bytes))                                \
    X(cuStreamCreate, (mu_stream * *stream, unsigned flags))                                      \
    X(cuEventSynchronize, (mu_event * event))                                                     \
    X(cuStreamBeginCapture_v2, (mu_stream * stream, int mode))                                    \
    X(cuStreamEndCapture, (mu_stream * stream, mu_cuda_graph * *graph))                           \
    X(cuGraphInstantiateWithFlags, (mu_cuda_exec * *exec, mu_cuda_graph * graph, uint64_t flags)) \
    X(cuGraphLaunch, (mu_cuda_exec * exec, mu_stream * stream))                                   \
    X(cuGraphExecDestroy, (mu_cuda_exec * exec))                                                  \
    X(cuGraphDestroy, (mu_cuda_graph * graph))

#endif
