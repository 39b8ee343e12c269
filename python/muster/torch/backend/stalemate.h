// Finds out that waiting for a group's pending work is in vain.
#pragma once

#include <string>

namespace muster_torch {

// Whether a peer waits in a collective of the named group that this rank has not entered. It asks
// all the ranks, so it is slow.
bool is_awaited_in_collective(const std::string &group_name, int job_rank);

} // namespace muster_torch
