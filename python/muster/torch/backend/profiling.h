// An operation's event in a profile, which the operation may outlast.
#pragma once

#include <atomic>
#include <functional>

namespace torch::profiler::impl {
struct ProfilerStateBase;
}

namespace muster_torch {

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
