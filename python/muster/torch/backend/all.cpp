// PyTorch's headers take most of the compiler's time, so they are read once for all the files.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "interpreter.cpp"

#include "backend.cpp"
#include "backlog.cpp"
#include "buffers.cpp"
#include "bundle.cpp"
#include "collectives.cpp"
#include "device_operation.cpp"
#include "driver.cpp"
#include "ending.cpp"
#include "group.cpp"
#include "host_operation.cpp"
#include "module.cpp"
#include "operation.cpp"
#include "profiling.cpp"
#include "sequence.cpp"
#include "stalemate.cpp"
#include "trail.cpp"
#include "transfers.cpp"
#include "views.cpp"
// NOLINTEND(bugprone-suspicious-include)
