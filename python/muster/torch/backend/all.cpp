// PyTorch's headers take most of the compiler's time, so they are read once for all the files.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "interpreter.cpp"

#include "backend.cpp"
#include "buffers.cpp"
#include "bundle.cpp"
#include "collectives.cpp"
#include "group.cpp"
#include "module.cpp"
#include "operation.cpp"
#include "transfers.cpp"
// NOLINTEND(bugprone-suspicious-include)
