// The device's streams and events. A process has one device.
#pragma once

#include "driver.h"

#include <c10/core/Stream.h>

namespace stand_in {

void open_device(int ordinal);
c10::Device device();
mu_stream *current_stream();
// Lets other threads have the GIL meanwhile.
void synchronize(mu_stream *stream);

} // namespace stand_in
