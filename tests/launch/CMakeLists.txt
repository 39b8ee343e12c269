# A user's program, which every launcher must be able to start as it is.
add_executable(launch_rank EXCLUDE_FROM_ALL rank.c)
target_link_libraries(launch_rank PRIVATE muster)
add_executable(launch_unresponsive EXCLUDE_FROM_ALL unresponsive.c)
target_link_libraries(launch_unresponsive PRIVATE muster)

add_library(launch_support STATIC EXCLUDE_FROM_ALL command.c)
target_link_libraries(launch_support PUBLIC test_support)
target_compile_definitions(launch_support PRIVATE MUSTER_PROGRAM="$<TARGET_FILE:muster_cli>"
                           RANK_PROGRAM="$<TARGET_FILE:launch_rank>"
                           UNRESPONSIVE_PROGRAM="$<TARGET_FILE:launch_unresponsive>")
add_dependencies(launch_support muster_cli launch_rank launch_unresponsive)
muster_add_tests(launch_support)

# They use the Python that is on the PATH when they run, which may be a virtual environment's.
foreach(name torch_store launchers)
  if(MUSTER_SANITIZE)
    break()
  endif()
  add_test(NAME launch_${name}_test
           COMMAND sh -c "command -v python3 || exec echo skipping: there is no python3
                          exec python3 -B \"$0\" -v" ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py)
  set_tests_properties(launch_${name}_test PROPERTIES LABELS interop
                       ENVIRONMENT MUSTER_TEST_BUILD=${PROJECT_BINARY_DIR})
endforeach()
