// What all of the backend's works have in common towards PyTorch.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

namespace muster_torch {

using Work = c10::intrusive_ptr<c10d::Work>;
using Future = c10::intrusive_ptr<c10::ivalue::Future>;

// For getFutureResult, whose value is a c10d::WorkResult as an integer.
inline Future make_result_future() {
    return c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
}

[[noreturn]] inline void refuse_timing(const char *call) {
    C10_THROW_ERROR(NotImplementedError,
                    c10::str("muster does not time its operations, so it has no ", call,
                             "; torch.profiler and `muster trace` show the times"));
}

} // namespace muster_torch
