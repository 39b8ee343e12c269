add_library(test_bench STATIC EXCLUDE_FROM_ALL command.c)
target_compile_definitions(test_bench PRIVATE BUILD_FOLDER="${PROJECT_BINARY_DIR}")
target_link_libraries(test_bench PUBLIC bench_core test_support)
add_dependencies(test_bench muster_cli stand_in_nccl)
muster_add_tests(test_bench)

if(NOT MUSTER_SANITIZE)
  add_dependencies(tests benchmarks)
  find_program(BENCH_PYTHON python3)
  if(BENCH_PYTHON)
    add_test(NAME bench_compare_test
             COMMAND ${BENCH_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/compare_test.py -v)
  else()
    add_test(NAME bench_compare_test COMMAND ${CMAKE_COMMAND} -E echo "SKIP: there is no python3")
    set_tests_properties(bench_compare_test PROPERTIES SKIP_REGULAR_EXPRESSION SKIP)
  endif()
  set_tests_properties(bench_compare_test PROPERTIES LABELS interop
                       ENVIRONMENT BUILD_FOLDER=${PROJECT_BINARY_DIR})
endif()
