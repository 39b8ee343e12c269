# The stand-ins for libcuda.so.1 and libnccl.so.2; stand_in/controls.h describes them.
set(stand_ins ${PROJECT_BINARY_DIR}/stand-ins)
foreach(name cuda nccl)
  file(GLOB sources CONFIGURE_DEPENDS stand_in/${name}/*.c)
  add_library(stand_in_${name} SHARED EXCLUDE_FROM_ALL ${sources})
  target_include_directories(stand_in_${name} PRIVATE . .. ${PROJECT_SOURCE_DIR}/src
                                                      ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(stand_in_${name} PRIVATE Threads::Threads m)
  target_compile_options(stand_in_${name} PRIVATE -ffp-contract=off)
  set_target_properties(stand_in_${name} PROPERTIES OUTPUT_NAME ${name} C_VISIBILITY_PRESET hidden
                                                    LIBRARY_OUTPUT_DIRECTORY ${stand_ins})
endforeach()
set_target_properties(stand_in_cuda PROPERTIES SOVERSION 1)
set_target_properties(stand_in_nccl PROPERTIES SOVERSION 2)
target_link_libraries(stand_in_nccl PRIVATE stand_in_cuda)
# It keeps to its own symbols in a process where PyTorch has brought the real NCCL.
target_link_options(stand_in_nccl PRIVATE LINKER:-Bsymbolic)
add_dependencies(tests stand_in_nccl)

add_library(test_gpu STATIC EXCLUDE_FROM_ALL harness.c)
target_include_directories(test_gpu PUBLIC .)
target_compile_definitions(test_gpu PRIVATE STAND_INS="${stand_ins}")
target_link_libraries(test_gpu PUBLIC test_model test_chaos)
add_dependencies(test_gpu stand_in_nccl)
muster_add_tests(test_gpu)
find_path(TEST_CUDA_INCLUDE cuda.h PATHS /usr/local/cuda/include)
if(TEST_CUDA_INCLUDE)
  target_include_directories(gpu_declarations_test SYSTEM PRIVATE ${TEST_CUDA_INCLUDE})
endif()

file(GLOB_RECURSE backend CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/gpu/*.c)
add_library(fallible_backend OBJECT EXCLUDE_FROM_ALL ${backend})
target_compile_definitions(fallible_backend PRIVATE calloc=fallible_calloc)
target_link_libraries(fallible_backend PRIVATE test_support)
set_target_properties(fallible_backend PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(gpu_injection_test PRIVATE fallible_backend)

# The founding test must fail against a muster that records without polling first.
set(submission ${PROJECT_SOURCE_DIR}/src/gpu/nccl/comm.c)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${submission})
file(READ ${submission} code)
string(REPLACE "await_job(comm, working, \"an NCCL launch\", MU_NEVER)" "MUSTER_OK" code "${code}")
file(GENERATE OUTPUT comm_without_poll.c CONTENT "${code}")
add_executable(gpu_without_poll EXCLUDE_FROM_ALL founding_test.c
                                                 ${CMAKE_CURRENT_BINARY_DIR}/comm_without_poll.c)
target_link_libraries(gpu_without_poll PRIVATE test_gpu)
set_target_properties(gpu_without_poll PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_dependencies(tests gpu_without_poll)
add_test(NAME gpu_without_poll_fails COMMAND gpu_without_poll launches_are_late)
set_tests_properties(gpu_without_poll_fails PROPERTIES PASS_REGULAR_EXPRESSION "FAIL muster_reads")

# What holds for any lanes, again with the group's.
function(add_group_lanes_test program)
  add_test(NAME gpu_${program}_with_group_lanes COMMAND gpu_${program}_test ${ARGN})
  set_tests_properties(gpu_${program}_with_group_lanes PROPERTIES ENVIRONMENT MUSTER_GPU_LANES=group)
endfunction()
add_group_lanes_test(model one_hardware_queue)
add_group_lanes_test(transfers another_dtype tags_out keep_their_order)
add_group_lanes_test(suspend works_again_over_nccl)
add_group_lanes_test(graphs collectives_and_transfers)
add_group_lanes_test(release a_send_of_another_type failed_send)

add_test(NAME gpu_kernel_is_current COMMAND ${PROJECT_SOURCE_DIR}/src/gpu/ipc/kernel/generate.sh
                                            --check)

# On a real GPU. Plain ctest leaves these out; on-gpu.sh runs them.
add_custom_target(gpu_tests)
function(add_real_test name program)
  add_dependencies(gpu_tests gpu_${program}_test)
  cmake_parse_arguments(PARSE_ARGV 2 test "" "" "ONLY;WITH")
  add_test(NAME real_${name} CONFIGURATIONS gpu COMMAND gpu_${program}_test ${test_ONLY})
  set_tests_properties(real_${name} PROPERTIES LABELS gpu ENVIRONMENT
                                               "TEST_REAL_GPU=1;${test_WITH}")
endfunction()

set(MUSTER_OLD_NCCL "" CACHE FILEPATH "libnccl.so.2 of NCCL 2.22.3, for tests on a real GPU")
set(in_full TEST_TRANSFERS=10000 TEST_FIRST_CONTACTS=100)
foreach(program transfers collectives model faults graphs chaos shared shared_faults shared_model
                shared_wrap small_sends release buffers idle lanes factors block_lists chunks
                suspend suspend_faults)
  add_real_test(${program} ${program})
endforeach()
# It measures the memory of the whole GPU.
set_tests_properties(real_suspend PROPERTIES RUN_SERIAL TRUE)
foreach(mode auto nonblocking blocking)
  add_real_test(founding_${mode} founding ONLY muster_reads
                WITH ${in_full} MUSTER_NCCL_MODE=${mode})
  if(MUSTER_OLD_NCCL)
    add_real_test(founding_old_${mode} founding
                  WITH ${in_full} MUSTER_NCCL_MODE=${mode} MUSTER_NCCL_LIBRARY=${MUSTER_OLD_NCCL})
  endif()
endforeach()
