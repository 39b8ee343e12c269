#include "profiling.h"

#include "interpreter.h"

#include <pybind11/pybind11.h>
#include <torch/csrc/profiler/orchestration/observer.h>

namespace muster_torch {

using torch::profiler::impl::ProfilerStateBase;

// PyTorch has no call that tells whether a profile has stopped, but it then clears this handle.
struct Inspector : ProfilerStateBase {
    static bool is_recording(const ProfilerStateBase &profile) {
        return profile.*(&Inspector::handle_) != 0;
    }
};

// Stopping a profile frees its events, and even destroying their record would write to them.
static void keep_for_good(std::function<void()> end) {
    static auto *const kept = new std::vector<std::function<void()>>; // under the GIL
    kept->push_back(std::move(end));
}

Profiling::Profiling(std::function<void()> end) : end_(std::move(end)), is_open_(end_ != nullptr) {
    if (end_ && !ProfilerStateBase::get(/*global=*/true))
        profile_ = ProfilerStateBase::get(/*global=*/false);
}

Profiling::~Profiling() {
    try {
        end();
    } catch (const std::exception &error) {
        TORCH_WARN("muster cannot end a profiler's event: ", error.what());
    }
}

// Only a profile of the posting thread's own is kept alive, and can so be asked.
bool Profiling::outlasts_call() {
    if (!profile_)
        end();
    return is_open_;
}

// A profile stops under the GIL. The event is claimed under it too, or a thread that lost the claim
// could go on to stop the profile while the winner still waited to end the event.
void Profiling::end() {
    if (!is_open_)
        return;
    std::optional<pybind11::gil_scoped_acquire> gil;
    if (profile_ && Py_IsInitialized())
        gil.emplace();
    if (!is_open_.exchange(false))
        return;
    if (!profile_ || (gil && Inspector::is_recording(*profile_)))
        std::exchange(end_, nullptr)();
    else
        keep_for_good(std::move(end_));
}

} // namespace muster_torch
