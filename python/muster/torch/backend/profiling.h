// An operation's event in a profile, which the operation may outlast.
#pragma once

#include "request.h"

#include <ATen/record_function.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <functional>

namespace torch::profiler::impl {
struct ProfilerStateBase;
}

namespace muster_torch {

void record_param_comms(const Identity &group, const Request &request,
                        c10::function_ref<void()> post);

// The event by which PyTorch's tools pair a wait with its call.
void record_wait(const Identity &group, uint64_t number, bool is_transfer);

// Runs `post`, in a profile within an event that describes the call. The kernels that it launches
// get that description too.
template <typename Function>
void with_param_comms(const Identity &group, const Request &request, const Function &post) {
    at::hasCallbacks() ? record_param_comms(group, request, post) : post();
}

class Profiling {
  public:
    // On the thread that began the event. `end` is empty if nothing records.
    explicit Profiling(std::function<void()> end);
    ~Profiling();
    Profiling(const Profiling &) = delete;
    Profiling &operator=(const Profiling &) = delete;

    // Before the call returns. Ends the event unless it can safely be ended later, and says which.
    bool outlasts_call();
    // From any thread, any number of times.
    void end();

  private:
    std::function<void()> end_;
    std::atomic<bool> is_open_;
    torch::profiler::impl::ProfilerStateBase *profile_ = nullptr; // `end_` keeps it alive
};

} // namespace muster_torch
