# The compiled part of the wheel; pyproject.toml leads here.
cmake_minimum_required(VERSION 3.18)
project(muster_wheel LANGUAGES C)

add_subdirectory(.. muster EXCLUDE_FROM_ALL)
include(../cmake/alarm.cmake)
add_custom_target(wheel ALL)
add_dependencies(wheel muster_cli)

# A wheel holds no links, so the library's file is named by its soname.
get_target_property(major muster SOVERSION)
set_target_properties(muster PROPERTIES VERSION ${major})
set_target_properties(muster_cli PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
set_target_properties(muster_alarm PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS muster LIBRARY DESTINATION muster/lib NAMELINK_SKIP)
install(TARGETS muster_alarm LIBRARY DESTINATION muster/lib)
install(TARGETS muster_cli RUNTIME DESTINATION muster/bin)
install(FILES ../include/muster.h DESTINATION muster/include)
