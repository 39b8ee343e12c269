#include "driver.h"

#include <c10/util/ScopeExit.h>

#include <dlfcn.h>

namespace muster_torch {

template <typename Function> static Function *driver_call(const char *name) {
    return reinterpret_cast<Function *>(
        dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name));
}

#if MUSTER_TORCH_RELEASE >= 211
void *handle_of(c10::Stream stream) {
    return stream.native_handle();
}
#else
// Only c10::cuda::CUDAStream::stream() tells, and its header needs the CUDA toolkit. That class
// holds nothing but a c10::Stream.
void *handle_of(c10::Stream stream) {
    static const auto get = reinterpret_cast<void *(*)(const c10::Stream *)>(dlsym(
        dlopen("libc10_cuda.so", RTLD_NOW | RTLD_NOLOAD), "_ZNK3c104cuda10CUDAStream6streamEv"));
    TORCH_CHECK_NOT_IMPLEMENTED(get && stream.device().is_cuda(), "muster cannot use ",
                                stream.device(), " with this build of PyTorch");
    return get(&stream);
}
#endif

// During a capture CUDA forbids asking about any event, unless the thread says that it knows what
// it is doing.
bool has_happened(const c10::Event &event) {
    constexpr int RELAXED = 2;
    static const auto exchange_mode = driver_call<int(int *)>("cuThreadExchangeStreamCaptureMode");
    int mode = RELAXED;
    exchange_mode(&mode);
    auto restore = c10::make_scope_exit([&] { exchange_mode(&mode); });
    return event.query();
}

uint64_t capture_on(c10::Stream stream) {
    constexpr int ACTIVE = 1;
    static const auto get_info =
        driver_call<int(void *, int *, uint64_t *, void **, void *, size_t *)>(
            "cuStreamGetCaptureInfo_v2");
    int status = 0;
    uint64_t id = 0;
    void *graph = nullptr;
    get_info(handle_of(stream), &status, &id, &graph, nullptr, nullptr);
    return status == ACTIVE ? id : 0;
}

} // namespace muster_torch
