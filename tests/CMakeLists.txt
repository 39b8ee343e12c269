file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC EXCLUDE_FROM_ALL ${support_sources})
target_include_directories(test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_support PUBLIC muster_internal m)

# `all` leaves the tests out; this target builds them.
add_custom_target(tests)

# One program, and one CTest entry, for AREA/NAME_test.c. Further arguments are libraries to link.
function(muster_add_test source)
  get_filename_component(name ${source} NAME_WE)
  get_filename_component(area ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  add_executable(${area}_${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${area}_${name} PRIVATE ${ARGN} test_support)
  add_dependencies(tests ${area}_${name})
  add_test(NAME ${area}_${name} COMMAND ${area}_${name})
endfunction()

function(muster_add_tests)
  file(GLOB sources CONFIGURE_DEPENDS *_test.c)
  foreach(source ${sources})
    muster_add_test(${source} ${ARGN})
  endforeach()
endfunction()

file(GLOB areas CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(area ${areas})
  get_filename_component(folder ${area} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
