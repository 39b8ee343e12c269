# MUSTER_UCX_LIBRARY=path/to/libucp.so.0 ctest -R network  runs these on another release of UCX.
add_library(test_network STATIC EXCLUDE_FROM_ALL machines.c namespaces.c)
target_link_libraries(test_network PUBLIC test_support)
muster_add_tests(test_network test_gpu)

add_dependencies(network_localhost_test muster_cli)
target_compile_definitions(network_localhost_test PRIVATE TOOL="$<TARGET_FILE:muster_cli>")

find_library(UCP_RUNTIME NAMES libucp.so.0)
add_dependencies(network_pip_test muster)
target_compile_definitions(network_pip_test PRIVATE SYSTEM_UCX="${UCP_RUNTIME}"
                                                    SHARED_MUSTER="$<TARGET_FILE:muster>")

# Other areas' tests once more, with the ranks dealt out to pretended machines.
function(add_spread_test program ranks_per_host)
  set(name network_${program}_by_${ranks_per_host})
  if(UCP_RUNTIME)
    add_test(NAME ${name} COMMAND ${program}_test ${ARGN})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT TEST_RANKS_PER_HOST=${ranks_per_host})
  else()
    add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skip ${name}: UCX is not installed")
  endif()
endfunction()

# The same with no UCX, so that the data takes the control links.
function(add_test_without_ucx program ranks_per_host)
  set(name network_${program}_without_ucx)
  add_test(NAME ${name} COMMAND ${program}_test ${ARGN})
  set(settings TEST_RANKS_PER_HOST=${ranks_per_host} MUSTER_UCX_LIBRARY=/absent MUSTER_LOG=off)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${settings}")
endfunction()

add_test_without_ucx(transfers_matching 1)
add_test_without_ucx(model_sequences 2 on_4_ranks)
add_test_without_ucx(network_wire 0 a_send mid_collective lets_go)

add_spread_test(transfers_matching 1)
add_spread_test(transfers_wildcards 1 next_receive first_receive as_it_ends)
add_spread_test(collectives_scans 2)
add_spread_test(transfers_progress 1)
add_spread_test(transfers_scaling 1 early_sends)
add_spread_test(collectives_mismatch 1)
add_spread_test(collectives_mismatch 3)
add_spread_test(collectives_rules 2)
add_spread_test(model_sequences 1 on_2_ranks on_5_ranks round_once)
add_spread_test(model_sequences 2 on_4_ranks round_once)
add_spread_test(gpu_model 2 on_4_ranks)
