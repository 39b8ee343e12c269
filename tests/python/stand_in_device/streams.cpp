#include "streams.h"

#include "allocator.h"

#include <Python.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace stand_in {

constexpr int POOL_SIZE = 16;

static c10::DeviceIndex device_index;
static mu_context *context;
static std::array<mu_stream *, 1 + POOL_SIZE> streams; // by id; the first is the default stream
static std::atomic<unsigned> pool_turns;
static thread_local c10::StreamId current_id;

void open_device(int ordinal) {
    device_index = static_cast<c10::DeviceIndex>(ordinal);
    check("cuDevicePrimaryCtxRetain", cuDevicePrimaryCtxRetain(&context, ordinal));
    for (int id = 1; id <= POOL_SIZE; id++)
        DRIVER(cuStreamCreate(&streams[id], STREAM_NON_BLOCKING));
}

void enter_context() {
    if (!stand_in_context())
        stand_in_adopt_context(context);
}

c10::Device device() {
    return {c10::kPrivateUse1, device_index};
}

mu_stream *current_stream() {
    return streams[current_id];
}

bool is_capturing(mu_stream *stream) {
    int status = 0;
    uint64_t id = 0;
    mu_cuda_graph *graph = nullptr;
    DRIVER(cuStreamGetCaptureInfo_v2(stream, &status, &id, &graph, nullptr, nullptr));
    return status != 0;
}

void launch(mu_stream *stream, std::function<bool()> step) {
    using Step = std::function<bool()>;
    auto run = [](void *kept) { return (*static_cast<Step *>(kept))(); };
    auto release = [](void *kept) { delete static_cast<Step *>(kept); };
    DRIVER(stand_in_launch(stream, nullptr, run, release, new Step(std::move(step))));
}

static void without_gil(const std::function<void()> &wait) {
    std::unique_ptr<PyThreadState, void (*)(PyThreadState *)> saved(
        PyGILState_Check() ? PyEval_SaveThread() : nullptr, PyEval_RestoreThread);
    wait();
}

void synchronize(mu_stream *stream) {
    without_gil([stream] { DRIVER(cuStreamSynchronize(stream)); });
}

struct Guard : c10::impl::DeviceGuardImplInterface {
    static c10::Stream with_id(c10::StreamId id) {
        return c10::Stream(c10::Stream::UNSAFE, device(), id);
    }

    c10::DeviceType type() const override {
        return c10::kPrivateUse1;
    }
    c10::DeviceIndex deviceCount() const noexcept override {
        return static_cast<c10::DeviceIndex>(device_index + 1);
    }
    c10::Device getDevice() const override {
        return device();
    }
    c10::Device exchangeDevice(c10::Device /*next*/) const override {
        return device();
    }
    void setDevice(c10::Device /*next*/) const override {
    }
    void uncheckedSetDevice(c10::Device /*next*/) const noexcept override {
    }
    void synchronizeDevice(c10::DeviceIndex /*index*/) const override {
        without_gil([] { DRIVER(cuCtxSynchronize()); });
    }

    c10::Stream getStream(c10::Device /*device*/) const override {
        return with_id(current_id);
    }
    c10::Stream getDefaultStream(c10::Device /*device*/) const override {
        return with_id(0);
    }
    c10::Stream getStreamFromGlobalPool(c10::Device /*device*/, bool /*urgent*/) const override {
        return with_id(1 + pool_turns++ % POOL_SIZE);
    }
    c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
        return getStreamFromGlobalPool(device, false);
    }
    c10::Stream exchangeStream(c10::Stream next) const override {
        return with_id(std::exchange(current_id, next.id()));
    }
    void *getStreamNativeHandle(c10::Stream stream) const override {
        return streams[stream.id()];
    }
    bool queryStream(const c10::Stream &stream) const override {
        return DRIVER(cuStreamQuery(streams[stream.id()]));
    }
    void synchronizeStream(const c10::Stream &stream) const override {
        synchronize(streams[stream.id()]);
    }
    void recordDataPtrOnStream(const c10::DataPtr &data, const c10::Stream &stream) const override {
        record_use(data, streams[stream.id()]);
    }

    void record(void **event, const c10::Stream &stream, c10::DeviceIndex /*index*/,
                c10::EventFlag /*flag*/) const override {
        if (!*event)
            DRIVER(cuEventCreate(reinterpret_cast<mu_event **>(event), 0));
        DRIVER(cuEventRecord(static_cast<mu_event *>(*event), streams[stream.id()]));
    }
    void block(void *event, const c10::Stream &stream) const override {
        if (event)
            DRIVER(cuStreamWaitEvent(streams[stream.id()], static_cast<mu_event *>(event), 0));
    }
    bool queryEvent(void *event) const override {
        return !event || DRIVER(cuEventQuery(static_cast<mu_event *>(event)));
    }
    void synchronizeEvent(void *event) const override {
        if (event)
            without_gil([event] { DRIVER(cuEventSynchronize(static_cast<mu_event *>(event))); });
    }
    void destroyEvent(void *event, c10::DeviceIndex /*index*/) const noexcept override {
        if (event)
            cuEventDestroy_v2(static_cast<mu_event *>(event));
    }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

} // namespace stand_in
