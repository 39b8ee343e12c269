#include "profiling.h"

#include "buffers.h"
#include "interpreter.h"

#include <pybind11/pybind11.h>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>
#include <torch/csrc/profiler/orchestration/observer.h>

namespace muster_torch {

using torch::profiler::impl::ProfilerStateBase;

// The distance between the group's ranks in the job; -1 if it varies.
static int stride_of(const std::vector<int> &ranks) {
    int stride = ranks.size() > 1 ? ranks[1] - ranks[0] : 0;
    auto differs = [stride](int rank, int next) { return next - rank != stride; };
    return std::ranges::adjacent_find(ranks, differs) == ranks.end() ? stride : -1;
}

// For a lone transfer, PyTorch's tools expect the peer in place of the rank.
void record_param_comms(const Identity &group, const Request &request,
                        c10::function_ref<void()> post) {
    std::vector<at::Tensor> inputs = request.inputs.vec();
    std::vector<at::Tensor> outputs = request.outputs.vec();
    const std::vector<at::Tensor> &typed = inputs.empty() ? outputs : inputs;
    int stride = stride_of(group.job_ranks);
    RECORD_PARAM_COMMS_DATA(
        std::make_tuple(static_cast<int64_t>(request.number), request.is_transfer()),
        std::make_tuple(group.name, group.description), inputs, outputs,
        request.transfers.size() == 1 ? request.transfers.front().peer : group.rank,
        request.kind.param_comms, count_elements(inputs), count_elements(outputs),
        typed.empty() ? at::kByte : typed.front().scalar_type(), request.input_splits.vec(),
        request.output_splits.vec(), stride < 0 ? -1 : group.job_ranks.front(), stride,
        static_cast<int>(group.job_ranks.size()));
    post();
}

void record_wait(const Identity &group, uint64_t number, bool is_transfer) {
    RECORD_PARAM_COMMS(std::make_tuple(static_cast<int64_t>(number), is_transfer),
                       std::make_tuple(group.name, group.description), group.rank, "wait", 0, 0,
                       at::kByte, std::vector<int64_t>(), std::vector<int64_t>(), -1, -1, 1);
}

// PyTorch has no call that tells whether a profile has stopped, but it then clears this handle.
struct Inspector : ProfilerStateBase {
    static bool is_recording(const ProfilerStateBase &profile) {
        return profile.*(&Inspector::handle_) != 0;
    }
};

// Null also if a profile of all threads is on.
static ProfilerStateBase *own_threads_profile() {
#if MUSTER_TORCH_RELEASE >= 214
    return ProfilerStateBase::getGlobal() ? nullptr : ProfilerStateBase::getTLS();
#else
    return ProfilerStateBase::get(/*global=*/true) ? nullptr
                                                   : ProfilerStateBase::get(/*global=*/false);
#endif
}

// Stopping a profile frees its events, and even destroying their record would write to them.
static void keep_for_good(std::function<void()> end) {
    static auto *const kept = new std::vector<std::function<void()>>; // under the GIL
    kept->push_back(std::move(end));
}

Profiling::Profiling(std::function<void()> end) : end_(std::move(end)), is_open_(end_ != nullptr) {
    if (end_)
        profile_ = own_threads_profile();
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
