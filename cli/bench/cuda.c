#include "bench/cuda.h"

enum { CUDA_NOT_READY = 600, STREAM_NON_BLOCKING = 1, CAPTURE_THREAD_LOCAL = 1 };

/* Device pointers are 64-bit integers to the driver, which pass as pointers do. */
#define DRIVER_CALLS(X)                                       \
    X(cuInit, unsigned)                                       \
    X(cuGetErrorString, int, const char **)                   \
    X(cuDeviceGetCount, int *)                                \
    X(cuDeviceGet, int *, int)                                \
    X(cuDevicePrimaryCtxRetain, void **, int)                 \
    X(cuCtxSetCurrent, void *)                                \
    X(cuMemAlloc_v2, void **, size_t)                         \
    X(cuMemFree_v2, void *)                                   \
    X(cuMemGetInfo_v2, size_t *, size_t *)                    \
    X(cuMemcpyHtoD_v2, void *, const void *, size_t)          \
    X(cuMemcpyDtoH_v2, void *, const void *, size_t)          \
    X(cuMemcpyAsync, void *, const void *, size_t, void *)    \
    X(cuStreamCreate, void **, unsigned)                      \
    X(cuStreamDestroy_v2, void *)                             \
    X(cuStreamBeginCapture_v2, void *, int)                   \
    X(cuStreamEndCapture, void *, void **)                    \
    X(cuGraphInstantiateWithFlags, void **, void *, uint64_t) \
    X(cuGraphLaunch, void *, void *)                          \
    X(cuGraphDestroy, void *)                                 \
    X(cuGraphExecDestroy, void *)                             \
    X(cuStreamQuery, void *)                                  \
    X(cuStreamSynchronize, void *)

static struct { DRIVER_CALLS(BENCH_DECLARE_CALL) } driver;

#define DESCRIBE(name, ...) {#name, &driver.name},
static const bench_symbol symbols[] = {DRIVER_CALLS(DESCRIBE){0}};

static bench_status check(bench_job *job, const char *name, int result) {
    if (result == 0)
        return BENCH_OK;
    const char *text = NULL;
    driver.cuGetErrorString(result, &text);
    return bench_error(job, BENCH_FAILED, "%s failed: %s (%d)", name, text ? text : "?", result);
}

#define CUDA(job, name, ...) check(job, #name, driver.name(__VA_ARGS__))

static bench_status load(bench_job *job) {
    BENCH_TRY(bench_load(job, "libcuda.so.1", symbols));
    return CUDA(job, cuInit, 0);
}

bench_status bench_cuda_device_count(bench_job *job, int *count) {
    BENCH_TRY(load(job));
    return CUDA(job, cuDeviceGetCount, count);
}

bench_status bench_cuda_open(bench_job *job, int ordinal) {
    int device = 0;
    void *context = NULL;
    BENCH_TRY(load(job));
    BENCH_TRY(CUDA(job, cuDeviceGet, &device, ordinal));
    BENCH_TRY(CUDA(job, cuDevicePrimaryCtxRetain, &context, device));
    BENCH_TRY(CUDA(job, cuCtxSetCurrent, context));
    BENCH_TRY(CUDA(job, cuStreamCreate, &job->stream, STREAM_NON_BLOCKING));
    return bench_cuda_alloc(job, BENCH_MOST_MAXIMA * sizeof(double), &job->scratch);
}

void bench_cuda_close(bench_job *job) {
    bench_cuda_free(job->scratch);
    driver.cuStreamDestroy_v2(job->stream);
    job->scratch = job->stream = NULL;
}

bench_status bench_cuda_alloc(bench_job *job, size_t bytes, void **memory) {
    return CUDA(job, cuMemAlloc_v2, memory, bytes);
}

void bench_cuda_free(void *memory) {
    if (memory)
        driver.cuMemFree_v2(memory);
}

bench_status bench_cuda_used_bytes(bench_job *job, size_t *bytes) {
    size_t unused = 0;
    BENCH_TRY(CUDA(job, cuMemGetInfo_v2, &unused, bytes));
    *bytes -= unused;
    return BENCH_OK;
}

bench_status bench_cuda_upload(bench_job *job, void *device, const void *host, size_t bytes) {
    BENCH_TRY(CUDA(job, cuMemcpyHtoD_v2, device, host, bytes));
    /* The copy returns once the data is staged, and the job's stream does not wait for it. */
    return CUDA(job, cuStreamSynchronize, NULL);
}

bench_status bench_cuda_download(bench_job *job, void *host, const void *device, size_t bytes) {
    return CUDA(job, cuMemcpyDtoH_v2, host, device, bytes);
}

bench_status bench_cuda_copy(bench_job *job, void *to, const void *from, size_t bytes) {
    return CUDA(job, cuMemcpyAsync, to, from, bytes, job->stream);
}

bench_status bench_cuda_wait(bench_job *job) {
    return CUDA(job, cuStreamSynchronize, job->stream);
}

bench_status bench_cuda_is_idle(bench_job *job, bool *idle) {
    int result = driver.cuStreamQuery(job->stream);
    *idle = result == 0;
    return result == CUDA_NOT_READY ? BENCH_OK : check(job, "cuStreamQuery", result);
}

bench_status bench_cuda_begin_capture(bench_job *job) {
    return CUDA(job, cuStreamBeginCapture_v2, job->stream, CAPTURE_THREAD_LOCAL);
}

bench_status bench_cuda_end_capture(bench_job *job, void **graph) {
    void *captured = NULL;
    BENCH_TRY(CUDA(job, cuStreamEndCapture, job->stream, &captured));
    bench_status status = CUDA(job, cuGraphInstantiateWithFlags, graph, captured, 0);
    driver.cuGraphDestroy(captured);
    return status;
}

bench_status bench_cuda_replay(bench_job *job, void *graph) {
    return CUDA(job, cuGraphLaunch, graph, job->stream);
}

void bench_cuda_destroy_graph(void *graph) {
    if (graph)
        driver.cuGraphExecDestroy(graph);
}
