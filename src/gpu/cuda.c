#include "gpu/cuda.h"

#include "base/settings.h"
#include "gpu/library.h"

#include <stdatomic.h>
#include <stdlib.h>

#define SYMBOL(name, parameters) {#name, offsetof(mu_cuda, name), false},
static const mu_symbol symbols[] = {MU_CUDA_CALLS(SYMBOL)};

static const mu_library driver = {
    .title = "the CUDA driver",
    .cure = "GPU groups need NVIDIA's driver for CUDA 11.7 or later",
    .symbols = symbols,
    .symbol_count = MU_LENGTH(symbols),
};

void mu_cuda_set_error(const mu_cuda *cuda, const char *call, int result) {
    const char *name = NULL;
    if (cuda->cuGetErrorName(result, &name) != MU_CUDA_SUCCESS)
        name = "an unknown error";
    mu_error_set("%s failed with %s (%d)", call, name, result);
}

static muster_status count_devices(mu_cuda *cuda) {
    MU_TRY(MU_CUDA(cuda, cuInit, 0));
    MU_TRY(MU_CUDA(cuda, cuDeviceGetCount, &cuda->device_count));
    if (cuda->device_count < 1)
        return mu_error(MUSTER_ERR_DEVICE, "the CUDA driver lists none");
    return MUSTER_OK;
}

muster_status mu_cuda_load(mu_cuda *cuda) {
    MU_TRY(mu_library_open(&driver, (const char *const[]){"libcuda.so.1", NULL}, cuda));
    if (count_devices(cuda) == MUSTER_OK)
        return MUSTER_OK;
    char storage[256];
    mu_text visible = MU_TEXT(storage);
    const char *setting = getenv("CUDA_VISIBLE_DEVICES");
    if (setting) {
        mu_text_add(&visible, "; CUDA_VISIBLE_DEVICES is ");
        mu_text_add_quoted(&visible, setting);
    }
    return mu_error(MUSTER_ERR_DEVICE, "no GPU can be used: %s%s", muster_last_error(), storage);
}

muster_status mu_cuda_choose(mu_cuda *cuda, int ordinal, int local_rank) {
    if (ordinal >= cuda->device_count)
        return mu_error(MUSTER_ERR_DEVICE, "there is no device cuda:%d; the driver lists %d",
                        ordinal, cuda->device_count);
    cuda->ordinal = ordinal >= 0 ? ordinal : MU_MAX(local_rank, 0) % cuda->device_count;
    MU_TRY(MU_CUDA(cuda, cuDeviceGet, &cuda->device, cuda->ordinal));
    MU_TRY(MU_CUDA(cuda, cuDeviceGetUuid_v2, cuda->uuid, cuda->device));
    MU_TRY(MU_CUDA(cuda, cuDeviceGetAttribute, &cuda->sm_count, MU_CUDA_SM_COUNT, cuda->device));
    return MU_CUDA(cuda, cuDeviceGetAttribute, &cuda->compute_major,
                   MU_CUDA_COMPUTE_CAPABILITY_MAJOR, cuda->device);
}

muster_status mu_cuda_describe(const mu_cuda *cuda, mu_text *text) {
    int version = 0;
    MU_TRY(MU_CUDA(cuda, cuDriverGetVersion, &version));
    mu_text_add(text, "CUDA %d.%d", version / 1000, version % 1000 / 10);
    for (int ordinal = 0; ordinal < cuda->device_count; ordinal++) {
        char name[128];
        int device = 0;
        MU_TRY(MU_CUDA(cuda, cuDeviceGet, &device, ordinal));
        MU_TRY(MU_CUDA(cuda, cuDeviceGetName, name, sizeof name, device));
        mu_text_add(text, ", cuda:%d %s", ordinal, name);
    }
    return MUSTER_OK;
}

muster_status mu_cuda_enter(const mu_cuda *cuda, bool *pushed) {
    mu_context *current = NULL;
    *pushed = false;
    MU_TRY(MU_CUDA(cuda, cuCtxGetCurrent, &current));
    if (current == cuda->context)
        return MUSTER_OK;
    MU_TRY(MU_CUDA(cuda, cuCtxPushCurrent_v2, cuda->context));
    *pushed = true;
    return MUSTER_OK;
}

void mu_cuda_leave(const mu_cuda *cuda, bool pushed) {
    mu_context *ours = NULL;
    if (pushed)
        cuda->cuCtxPopCurrent_v2(&ours);
}

int mu_cuda_relax(const mu_cuda *cuda) {
    int mode = MU_CUDA_CAPTURE_MODE_RELAXED;
    cuda->cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

void mu_cuda_restore_mode(const mu_cuda *cuda, int mode) {
    cuda->cuThreadExchangeStreamCaptureMode(&mode);
}

muster_status mu_cuda_get_capture(const mu_cuda *cuda, mu_stream *stream, mu_capture *capture) {
    int status = MU_CUDA_CAPTURE_NONE;
    if (MU_CUDA(cuda, cuStreamGetCaptureInfo_v2, stream, &status, &capture->id, &capture->graph,
                NULL, NULL) != MUSTER_OK)
        return mu_error(MUSTER_ERR_INVALID, "the stream cannot be used: %s", muster_last_error());
    if (status == MU_CUDA_CAPTURE_NONE)
        *capture = (mu_capture){0};
    else if (status != MU_CUDA_CAPTURE_ACTIVE)
        return mu_error(MUSTER_ERR_INVALID, "an earlier error has spoilt the stream's capture");
    return MUSTER_OK;
}

muster_status mu_cuda_make_stream(const mu_cuda *cuda, bool high_priority, mu_stream **stream) {
    /* Lower is higher, and the driver clamps the number to the device's range. */
    return MU_CUDA(cuda, cuStreamCreateWithPriority, stream, MU_CUDA_STREAM_NON_BLOCKING,
                   high_priority ? -100 : 0);
}

muster_status mu_cuda_reserve_streams(const mu_cuda *cuda, int count) {
    static _Atomic uint64_t reserved;
    uint64_t device = UINT64_C(1) << cuda->ordinal % 64;
    if (atomic_fetch_or(&reserved, device) & device)
        return MUSTER_OK;
    mu_stream *streams[MU_MOST_GPU_STREAMS];
    int made = 0;
    muster_status status = MUSTER_OK;
    while (made < count && status == MUSTER_OK) {
        status = mu_cuda_make_stream(cuda, false, &streams[made]);
        made += status == MUSTER_OK;
    }
    while (made > 0)
        cuda->cuStreamDestroy_v2(streams[--made]);
    return status;
}

muster_status mu_cuda_copy(const mu_cuda *cuda, void *to, const void *from, size_t bytes,
                           mu_stream *stream) {
    if (bytes == 0 || to == from)
        return MUSTER_OK;
    return MU_CUDA(cuda, cuMemcpyAsync, to, from, bytes, stream);
}

muster_status mu_cuda_check_memory(const mu_cuda *cuda, const void *data, bool must_exist) {
    int type = 0;
    int is_managed = 0;
    int ordinal = 0;
    int attributes[] = {MU_CUDA_POINTER_MEMORY_TYPE, MU_CUDA_POINTER_IS_MANAGED,
                        MU_CUDA_POINTER_DEVICE_ORDINAL};
    void *values[] = {&type, &is_managed, &ordinal};
    MU_TRY(MU_CUDA(cuda, cuPointerGetAttributes, MU_LENGTH(values), attributes, values, data));
    if (type == 0 && must_exist)
        return mu_error(MUSTER_ERR_INVALID,
                        "the buffer at %p is not CUDA's memory; for host memory, set "
                        "MUSTER_HOST_BUFFERS in the call's flags",
                        data);
    if (type == MU_CUDA_MEMORY_ON_DEVICE && !is_managed && ordinal != cuda->ordinal)
        return mu_error(MUSTER_ERR_INVALID,
                        "the buffer at %p is on cuda:%d, but the group is on cuda:%d; make that "
                        "device current before allocating",
                        data, ordinal, cuda->ordinal);
    return MUSTER_OK;
}
