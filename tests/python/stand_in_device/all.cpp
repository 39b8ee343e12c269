// PyTorch's headers take most of the compiler's time, so they are read once for all the files.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "streams.cpp"

#include "allocator.cpp"
#include "exports.cpp"
#include "operators.cpp"
// NOLINTEND(bugprone-suspicious-include)
