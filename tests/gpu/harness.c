#include "harness.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

driver_calls driver;
stand_in_controls *controls;

static void (*rank_body)(int rank);
static bool on_one_gpu;

bool gpu_is_real(void) {
    return test_knob("TEST_REAL_GPU", 0);
}

static void *open_library(const char *file) {
    void *library = dlopen(file, RTLD_NOW);
    if (!library)
        FAIL("%s", dlerror());
    return library;
}

static void find(void *library, const char *name, void *place) {
    void *address = dlsym(library, name);
    if (!address)
        FAIL("the driver has no %s", name);
    memcpy(place, &address, sizeof address);
}

/* NCCL takes ranks with different host ids to be on different GPUs, and connects them by sockets.
 */
static void share_gpu(int rank) {
    char host[32];
    snprintf(host, sizeof host, "test-rank-%d", rank);
    setenv("MUSTER_GPU_TRANSPORT", "nccl", 1);
    setenv("NCCL_HOSTID", host, 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    setenv("NCCL_RAS_ENABLE", "0", 1);
}

/* GPU machines seldom keep core files. */
static void print_crash(int number) {
    void *frames[32];
    backtrace_symbols_fd(frames, backtrace(frames, MU_LENGTH(frames)), STDERR_FILENO);
    raise(number);
}

void gpu_start(int rank) {
    if (gpu_is_real())
        sigaction(SIGSEGV, &(struct sigaction){.sa_handler = print_crash, .sa_flags = SA_RESETHAND},
                  NULL);
    /* muster asks for the libraries by name, and so gets the ones that are loaded here. */
    void *library = open_library(gpu_is_real() ? "libcuda.so.1" : STAND_INS "/libcuda.so.1");
    if (!gpu_is_real()) {
        open_library(STAND_INS "/libnccl.so.2");
        unsetenv("MUSTER_NCCL_LIBRARY");
        find(library, "stand_in", (void *)&controls);
    }
#define FIND(name, parameters) find(library, #name, (void *)&driver.name);
    MU_CUDA_CALLS(FIND)
    MORE_CUDA_CALLS(FIND)
    int count = 0;
    int device = 0;
    mu_context *context = NULL;
    CU(cuInit, 0);
    CU(cuDeviceGetCount, &count);
    CU(cuDeviceGet, &device, on_one_gpu ? 0 : rank % count);
    CU(cuDevicePrimaryCtxRetain, &context, device);
    CU(cuCtxSetCurrent, context);
    if (gpu_is_real() && count < job_size() && !on_one_gpu)
        share_gpu(rank);
}

void gpu_start_sharing(int rank) {
    on_one_gpu = true;
    unsetenv("MUSTER_GPU_TRANSPORT");
    gpu_start(rank);
    setenv("MUSTER_NCCL_LIBRARY", "/these/ranks/need/no/nccl", 1);
}

static void be_rank(int rank) {
    on_one_gpu ? gpu_start_sharing(rank) : gpu_start(rank);
    rank_body(rank);
}

void gpu_run(int size, void (*body)(int rank)) {
    setenv("MUSTER_TIMEOUT_MS", "60000", 0);
    rank_body = body;
    job_run(size, be_rank);
}

void gpu_run_in_one_queue(int size, void (*body)(int rank)) {
    setenv(gpu_is_real() ? "CUDA_DEVICE_MAX_CONNECTIONS" : "STAND_IN_QUEUES", "1", 1);
    gpu_run(size, body);
}

void gpu_run_on_machines(int size, void (*body)(int rank)) {
    char text[256];
    if (muster_probe("ucx", text, sizeof text) != MUSTER_OK)
        test_skip("UCX is not installed");
    setenv("TEST_RANKS_PER_HOST", "1", 1);
    gpu_run(size, body);
}

void gpu_run_sharing(int size, void (*body)(int rank)) {
    on_one_gpu = true;
    gpu_run(size, body);
}

void gpu_run_sharing_serially(int size, void (*body)(int rank)) {
    setenv(gpu_is_real() ? "CUDA_DEVICE_MAX_CONNECTIONS" : "STAND_IN_SERIAL", "1", 1);
    gpu_run_sharing(size, body);
}

void gpu_set_flavour(const char *version, const char *mode) {
    setenv("STAND_IN_NCCL_VERSION", version, 1);
    setenv("MUSTER_NCCL_MODE", mode, 1);
    if (test_knob("TEST_VERBOSE", 0))
        fprintf(stderr, "NCCL %s, mode %s\n", version, mode);
}

void gpu_run_on_stand_ins(int size, void (*body)(int rank)) {
    if (gpu_is_real())
        test_skip("it needs the stand-ins");
    gpu_run(size, body);
}

void gpu_run_each_flavour(int size, void (*body)(int rank)) {
    static const char *const flavours[][2] = {{"21805", "auto"},     {"22203", "auto"},
                                              {"22203", "blocking"}, {"22501", "auto"},
                                              {"22809", "auto"},     {"22809", "nonblocking"}};
    for (size_t i = 0; i < (gpu_is_real() ? 1 : MU_LENGTH(flavours)); i++) {
        if (!gpu_is_real())
            gpu_set_flavour(flavours[i][0], flavours[i][1]);
        gpu_run(size, body);
    }
}

const char *gpu_device(void) {
    return on_one_gpu ? "cuda:0" : "cuda";
}

muster_group *gpu_open(void) {
    return job_open(MUSTER_OPTIONS(.device = gpu_device()));
}

void *gpu_alloc(size_t bytes) {
    void *buffer = NULL;
    CU(cuMemAlloc_v2, &buffer, MU_MAX(bytes, 1));
    return buffer;
}

void gpu_free(void *buffer) {
    CU(cuMemFree_v2, buffer);
}

void *gpu_alloc_pooled(size_t bytes) {
    void *buffer = NULL;
    CU(cuMemAllocAsync, &buffer, bytes, NULL);
    CU(cuStreamSynchronize, NULL);
    return buffer;
}

void gpu_upload(void *buffer, const void *from, size_t bytes) {
    /* From pageable memory, the call returns while the last piece is still on its way. */
    CU(cuMemcpyHtoD_v2, buffer, from, bytes);
    CU(cuStreamSynchronize, NULL);
}

void gpu_download(void *to, const void *buffer, size_t bytes) {
    CU(cuMemcpyDtoH_v2, to, buffer, bytes);
}

void *gpu_copy_of(const void *from, size_t bytes) {
    void *buffer = gpu_alloc(bytes);
    gpu_upload(buffer, from, bytes);
    return buffer;
}

void gpu_fill(void *buffer, size_t bytes, uint64_t seed) {
    void *data = test_alloc(bytes);
    test_fill(data, bytes, seed);
    gpu_upload(buffer, data, bytes);
    free(data);
}

void *gpu_filled(size_t bytes, uint64_t seed) {
    void *buffer = gpu_alloc(bytes);
    gpu_fill(buffer, bytes, seed);
    return buffer;
}

bool gpu_holds(const void *buffer, size_t bytes, uint64_t seed) {
    void *data = test_alloc(bytes);
    gpu_download(data, buffer, bytes);
    bool holds = test_holds(data, bytes, seed);
    free(data);
    return holds;
}

int32_t *gpu_number(int32_t value) {
    return gpu_copy_of(&value, sizeof value);
}

int32_t gpu_read_number(const int32_t *number) {
    int32_t value = 0;
    gpu_download(&value, number, sizeof value);
    return value;
}

/* The current device may be another, and stays so. */
static int32_t *number_on(int ordinal, int32_t value) {
    int device = 0;
    mu_context *context = NULL;
    CU(cuDeviceGet, &device, ordinal);
    CU(cuDevicePrimaryCtxRetain, &context, device);
    CU(cuCtxPushCurrent_v2, context);
    int32_t *number = gpu_number(value);
    CU(cuCtxPopCurrent_v2, &context);
    CU(cuDevicePrimaryCtxRelease_v2, device);
    return number;
}

void gpu_check_sum(muster_group *group) {
    int32_t *sum = number_on(muster_group_device(group), 1);
    muster_work *work = NULL;
    CHECK_OK(
        muster_all_reduce(group, sum, sum, 1, MUSTER_I32, MUSTER_SUM, MUSTER_CALL(.work = &work)));
    CHECK_OK(gpu_finish(work));
    CHECK_EQ(gpu_read_number(sum), muster_group_size(group));
}

size_t gpu_used_bytes(void) {
    size_t available = 0;
    size_t total = 0;
    CU(cuMemGetInfo_v2, &available, &total);
    return total - available;
}

mu_stream *gpu_stream(void) {
    mu_stream *stream = NULL;
    CU(cuStreamCreate, &stream, MU_CUDA_STREAM_NON_BLOCKING);
    return stream;
}

_Atomic uint32_t *gpu_gate(mu_stream *stream) {
    _Atomic uint32_t *word = NULL;
    CU(cuMemHostAlloc, (void **)&word, sizeof *word, MU_CUDA_HOST_PORTABLE_AND_MAPPED);
    *word = 0;
    CU(cuStreamWaitValue32_v2, stream, (void *)word, 1, 0);
    return word;
}

mu_cuda_exec *gpu_end_capture(mu_stream *stream) {
    mu_cuda_graph *graph = NULL;
    mu_cuda_exec *exec = NULL;
    CU(cuStreamEndCapture, stream, &graph);
    CU(cuGraphInstantiateWithFlags, &exec, graph, 0);
    CU(cuGraphDestroy, graph);
    return exec;
}

muster_status gpu_finish(muster_work *work) {
    muster_status status = muster_work_wait(work, MUSTER_FOREVER);
    muster_work_release(work);
    return status;
}
