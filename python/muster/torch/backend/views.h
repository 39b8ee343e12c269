#pragma once

namespace muster_torch {

// Once for the process; views.cpp says why.
void receive_views_unresolved();

} // namespace muster_torch
