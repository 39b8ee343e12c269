// What Python calls through ctypes: starting the device, and what PyTorch has only for CUDA.
#include "allocator.h"
#include "streams.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>

#include <chrono>

namespace stand_in {

struct Hooks : at::PrivateUse1HooksInterface {
    bool isBuilt() const override {
        return true;
    }
    bool isAvailable() const override {
        return true;
    }
    bool hasPrimaryContext(c10::DeviceIndex index) const override {
        return index == device().index();
    }
};

struct Graph {
    mu_cuda_graph *handle = nullptr;
    std::vector<Block *> blocks;
    std::vector<mu_stream *> replayed_on;
};

#pragma GCC visibility push(default)
extern "C" {

void start_device(int ordinal) {
    open_device(ordinal);
    c10::SetAllocator(c10::kPrivateUse1, allocator());
    at::RegisterPrivateUse1HooksInterface(new Hooks);
}

void stall_stream(int microseconds) {
    using Clock = std::chrono::steady_clock;
    launch(current_stream(), [microseconds, end = std::optional<Clock::time_point>()]() mutable {
        end = end.value_or(Clock::now() + std::chrono::microseconds(microseconds));
        return Clock::now() >= *end && std::exchange(end, std::nullopt);
    });
}

void empty_cache() {
    free_unused();
}

void begin_capture(int mode) {
    begin_reserving();
    DRIVER(cuStreamBeginCapture_v2(current_stream(), mode));
}

// Returns the driver's result. The graph must be destroyed either way.
int end_capture(Graph **made) {
    Graph *graph = *made = new Graph;
    int result = cuStreamEndCapture(current_stream(), &graph->handle);
    graph->blocks = end_reserving();
    return result;
}

void replay_graph(Graph *graph) {
    if (std::ranges::count(graph->replayed_on, current_stream()) == 0)
        graph->replayed_on.push_back(current_stream());
    DRIVER(cuGraphLaunch(graph->handle, current_stream()));
}

void destroy_graph(Graph *graph) {
    if (graph->handle)
        DRIVER(cuGraphDestroy(graph->handle));
    release_reserved(graph->blocks, graph->replayed_on);
    delete graph;
}
}
#pragma GCC visibility pop

} // namespace stand_in
