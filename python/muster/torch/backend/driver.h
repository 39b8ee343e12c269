// What PyTorch's device-neutral interface cannot ask CUDA. The library has loaded the driver.
#pragma once

#include <c10/core/Event.h>

namespace muster_torch {

// The cudaStream_t.
void *handle_of(c10::Stream stream);

// May be asked while a graph is being captured.
bool has_happened(const c10::Event &event);
// The id of the stream's capture, or 0.
uint64_t capture_on(c10::Stream stream);

} // namespace muster_torch
