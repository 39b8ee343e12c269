# Defines muster::muster, muster::muster_static and muster::muster_cli.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/muster-targets.cmake")
