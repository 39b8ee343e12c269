/* The part of the CUDA driver's interface that muster uses, declared here so that building needs no
 * CUDA toolkit. Device addresses are pointers, which is how 64-bit Linux passes them. */
#ifndef MU_GPU_CUDA_H
#define MU_GPU_CUDA_H

#include "base/error.h"
#include "base/text.h"

typedef struct mu_context mu_context;
typedef struct mu_stream mu_stream;
typedef struct mu_event mu_event;
typedef struct mu_cuda_graph mu_cuda_graph;
typedef struct mu_user_object mu_user_object;
typedef struct mu_module mu_module;
typedef struct mu_function mu_function;

typedef struct mu_ipc_handle {
    char opaque[64];
} mu_ipc_handle;

/* CUmemAccessDesc. */
typedef struct mu_cuda_access {
    int location_type;
    int location;
    int rights;
} mu_cuda_access;

#define MU_STREAM_PER_THREAD ((mu_stream *)2)
#define MU_UUID_SIZE 16

enum {
    MU_CUDA_SUCCESS = 0,
    MU_CUDA_INVALID_VALUE = 1,
    MU_CUDA_ALREADY_MAPPED = 208,
    MU_CUDA_NOT_READY = 600,

    MU_CUDA_STREAM_NON_BLOCKING = 1,
    MU_CUDA_EVENT_DISABLE_TIMING = 2,
    MU_CUDA_HOST_PORTABLE_AND_MAPPED = 3,
    MU_CUDA_MEMORY_ON_DEVICE = 2,
    MU_CUDA_POINTER_MEMORY_TYPE = 2,
    MU_CUDA_POINTER_BUFFER_ID = 7,
    MU_CUDA_POINTER_IS_MANAGED = 8,
    MU_CUDA_POINTER_DEVICE_ORDINAL = 9,
    MU_CUDA_POINTER_IS_IPC_CAPABLE = 10,
    MU_CUDA_POINTER_RANGE_START = 11,
    MU_CUDA_POINTER_RANGE_SIZE = 12,
    MU_CUDA_POINTER_HANDLE_TYPES = 14,
    MU_CUDA_HANDLE_IS_DESCRIPTOR = 1,
    MU_CUDA_LOCATION_IS_DEVICE = 1,
    MU_CUDA_MAY_READ = 1,
    MU_CUDA_IPC_LAZY_PEER_ACCESS = 1,
    MU_CUDA_WAIT_AT_LEAST = 0,
    MU_CUDA_LIMIT_STACK_SIZE = 0,
    MU_CUDA_SM_COUNT = 16,
    MU_CUDA_COMPUTE_CAPABILITY_MAJOR = 75,
    MU_CUDA_CAPTURE_NONE = 0,
    MU_CUDA_CAPTURE_ACTIVE = 1,
    MU_CUDA_CAPTURE_MODE_RELAXED = 2,
    MU_CUDA_USER_OBJECT_NO_DESTRUCTOR_SYNC = 1,
    MU_CUDA_USER_OBJECT_MOVE = 1
};

/* Each returns a CUresult. */
#define MU_CUDA_CALLS(X)                                                                         \
    MU_CUDA_IPC_CALLS(X)                                                                         \
    X(cuInit, (unsigned flags))                                                                  \
    X(cuDriverGetVersion, (int *version))                                                        \
    X(cuGetErrorName, (int result, const char **name))                                           \
    X(cuDeviceGetCount, (int *count))                                                            \
    X(cuDeviceGet, (int *device, int ordinal))                                                   \
    X(cuDeviceGetName, (char *name, int capacity, int device))                                   \
    X(cuDeviceGetUuid_v2, (void *uuid, int device))                                              \
    X(cuDeviceGetAttribute, (int *value, int attribute, int device))                             \
    X(cuDevicePrimaryCtxRetain, (mu_context * *context, int device))                             \
    X(cuDevicePrimaryCtxRelease_v2, (int device))                                                \
    X(cuCtxGetCurrent, (mu_context * *context))                                                  \
    X(cuCtxPushCurrent_v2, (mu_context * context))                                               \
    X(cuCtxPopCurrent_v2, (mu_context * *context))                                               \
    X(cuCtxGetLimit, (size_t * value, int limit))                                                \
    X(cuCtxSetLimit, (int limit, size_t value))                                                  \
    X(cuThreadExchangeStreamCaptureMode, (int *mode))                                            \
    X(cuStreamCreateWithPriority, (mu_stream * *stream, unsigned flags, int priority))           \
    X(cuStreamDestroy_v2, (mu_stream * stream))                                                  \
    X(cuStreamQuery, (mu_stream * stream))                                                       \
    X(cuStreamSynchronize, (mu_stream * stream))                                                 \
    X(cuStreamWaitEvent, (mu_stream * stream, mu_event * event, unsigned flags))                 \
    X(cuStreamWriteValue32_v2, (mu_stream * stream, void *word, uint32_t value, unsigned flags)) \
    X(cuStreamGetCaptureInfo_v2, (mu_stream * stream, int *status, uint64_t *id,                 \
                                  mu_cuda_graph **graph, void *nodes, size_t *node_count))       \
    X(cuEventCreate, (mu_event * *event, unsigned flags))                                        \
    X(cuEventDestroy_v2, (mu_event * event))                                                     \
    X(cuEventRecord, (mu_event * event, mu_stream * stream))                                     \
    X(cuEventQuery, (mu_event * event))                                                          \
    X(cuMemAlloc_v2, (void **data, size_t bytes))                                                \
    X(cuMemFree_v2, (void *data))                                                                \
    X(cuMemAllocAsync, (void **data, size_t bytes, mu_stream *stream))                           \
    X(cuMemFreeAsync, (void *data, mu_stream *stream))                                           \
    X(cuMemHostAlloc, (void **data, size_t bytes, unsigned flags))                               \
    X(cuMemFreeHost, (void *data))                                                               \
    X(cuMemcpyAsync, (void *to, const void *from, size_t bytes, mu_stream *stream))              \
    X(cuUserObjectCreate, (mu_user_object * *object, void *arg, void (*destroy)(void *),         \
                           unsigned references, unsigned flags))                                 \
    X(cuUserObjectRelease, (mu_user_object * object, unsigned references))                       \
    X(cuGraphRetainUserObject,                                                                   \
      (mu_cuda_graph * graph, mu_user_object * object, unsigned references, unsigned flags))

/* For ranks that share a GPU. */
#define MU_CUDA_IPC_CALLS(X)                                                                      \
    X(cuStreamWaitValue32_v2, (mu_stream * stream, void *word, uint32_t value, unsigned flags))   \
    X(cuMemHostRegister_v2, (void *data, size_t bytes, unsigned flags))                           \
    X(cuMemHostUnregister, (void *data))                                                          \
    X(cuMemHostGetDevicePointer_v2, (void **on_device, void *data, unsigned flags))               \
    X(cuPointerGetAttributes,                                                                     \
      (unsigned count, int *attributes, void **values, const void *pointer))                      \
    X(cuIpcGetMemHandle, (mu_ipc_handle * handle, const void *base))                              \
    X(cuIpcOpenMemHandle_v2, (void **base, mu_ipc_handle handle, unsigned flags))                 \
    X(cuIpcCloseMemHandle, (void *base))                                                          \
    X(cuMemGetAddressRange_v2, (void **base, size_t *bytes, const void *pointer))                 \
    X(cuMemRetainAllocationHandle, (uint64_t * handle, const void *pointer))                      \
    X(cuMemExportToShareableHandle, (int *fd, uint64_t handle, int type, uint64_t flags))         \
    X(cuMemImportFromShareableHandle, (uint64_t * handle, intptr_t fd, int type))                 \
    X(cuMemRelease, (uint64_t handle))                                                            \
    X(cuMemAddressReserve,                                                                        \
      (void **base, size_t bytes, size_t alignment, void *hint, uint64_t flags))                  \
    X(cuMemAddressFree, (void *base, size_t bytes))                                               \
    X(cuMemMap, (void *base, size_t bytes, size_t offset, uint64_t handle, uint64_t flags))       \
    X(cuMemUnmap, (void *base, size_t bytes))                                                     \
    X(cuMemSetAccess, (void *base, size_t bytes, const mu_cuda_access *access, size_t count))     \
    X(cuModuleLoadData, (mu_module * *module, const void *image))                                 \
    X(cuModuleUnload, (mu_module * module))                                                       \
    X(cuModuleGetFunction, (mu_function * *function, mu_module * module, const char *name))       \
    X(cuLaunchKernel, (mu_function * function, unsigned grid_x, unsigned grid_y, unsigned grid_z, \
                       unsigned block_x, unsigned block_y, unsigned block_z,                      \
                       unsigned shared_bytes, mu_stream *stream, void **parameters, void **extra))

/* The driver, and one of its devices. */
typedef struct mu_cuda {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator */
#define MU_CUDA_FIELD(name, parameters) int(*name) parameters;
    MU_CUDA_CALLS(MU_CUDA_FIELD)
#undef MU_CUDA_FIELD
    int device_count;
    int ordinal;
    int device;
    int compute_major;
    int sm_count;
    uint8_t uuid[MU_UUID_SIZE];
    mu_context *context; /* the device's primary one */
} mu_cuda;

/* Makes the call, and turns a failure into this thread's last error. */
#define MU_CUDA(cuda, name, ...) mu_cuda_check((cuda), #name, (cuda)->name(__VA_ARGS__))

MU_COLD void mu_cuda_set_error(const mu_cuda *cuda, const char *call, int result);

static inline muster_status mu_cuda_check(const mu_cuda *cuda, const char *call, int result) {
    if (MU_LIKELY(result == MU_CUDA_SUCCESS))
        return MUSTER_OK;
    mu_cuda_set_error(cuda, call, result);
    return MUSTER_ERR_DEVICE;
}

/* Loads and initialises the driver. An error if it has no device. */
muster_status mu_cuda_load(mu_cuda *cuda);
/* With `ordinal` -1, picks by `local_rank`. Makes no context. */
muster_status mu_cuda_choose(mu_cuda *cuda, int ordinal, int local_rank);
muster_status mu_cuda_describe(const mu_cuda *cuda, mu_text *text);

/* Makes the device's context current until mu_cuda_leave, which brings back the caller's. */
muster_status mu_cuda_enter(const mu_cuda *cuda, bool *pushed);
void mu_cuda_leave(const mu_cuda *cuda, bool pushed);

/* While any thread captures a graph, CUDA forbids the others to query events or to allocate, unless
 * they relax. Returns the mode to give to mu_cuda_restore_mode. */
int mu_cuda_relax(const mu_cuda *cuda);
void mu_cuda_restore_mode(const mu_cuda *cuda, int mode);

/* The capture that a stream is part of. `graph` is NULL for none. */
typedef struct mu_capture {
    mu_cuda_graph *graph;
    uint64_t id;
} mu_capture;

muster_status mu_cuda_get_capture(const mu_cuda *cuda, mu_stream *stream, mu_capture *capture);
muster_status mu_cuda_make_stream(const mu_cuda *cuda, bool high_priority, mu_stream **stream);
/* MUSTER_ERR_INVALID for another GPU's memory and, if it must exist, for any that CUDA does not
 * know: a kernel that faults on it would end the whole context. */
muster_status mu_cuda_check_memory(const mu_cuda *cuda, const void *data, bool must_exist);
/* Making a stream waits for every running kernel whenever the driver's pool of them has to grow,
 * and those kernels may be waiting for the communicator that needs the stream. So the pool is grown
 * beforehand, once for each device. */
muster_status mu_cuda_reserve_streams(const mu_cuda *cuda, int count);
/* Does nothing if there are no bytes, or they are in place already. */
muster_status mu_cuda_copy(const mu_cuda *cuda, void *to, const void *from, size_t bytes,
                           mu_stream *stream);

#endif
