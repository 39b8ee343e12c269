// A caching allocator with the rules of PyTorch's for CUDA: a freed block belongs at once to later
// work on the stream that allocated it, unless other streams were recorded. Here that work always
// comes, as a kernel that poisons the block.
#pragma once

#include "driver.h"

#include <c10/core/Allocator.h>

#include <vector>

namespace stand_in {

struct Block;

c10::Allocator *allocator();
void record_use(const c10::DataPtr &data, mu_stream *stream);
// Gives the unused blocks back to the driver.
void free_unused();

// The blocks that are allocated between these two stay reserved for the graph's replays.
void begin_reserving();
std::vector<Block *> end_reserving();
// Once the work that is on the streams is over.
void release_reserved(const std::vector<Block *> &blocks, const std::vector<mu_stream *> &streams);

} // namespace stand_in
