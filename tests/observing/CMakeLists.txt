add_library(observing_support STATIC EXCLUDE_FROM_ALL programs.c)
target_link_libraries(observing_support PUBLIC test_support)
target_compile_definitions(observing_support PUBLIC MUSTER_PROGRAM="$<TARGET_FILE:muster_cli>"
                                                    FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
add_dependencies(observing_support muster_cli)

muster_add_tests(observing_support)
set_tests_properties(observing_torch_test PROPERTIES LABELS interop)
