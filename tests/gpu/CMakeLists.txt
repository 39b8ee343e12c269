# The stand-ins for libcuda.so.1 and libnccl.so.2; stand_in/controls.h describes them.
set(stand_ins ${PROJECT_BINARY_DIR}/stand-ins)
foreach(name cuda nccl)
  file(GLOB sources CONFIGURE_DEPENDS stand_in/${name}/*.c)
  add_library(stand_in_${name} SHARED EXCLUDE_FROM_ALL ${sources})
  target_include_directories(stand_in_${name} PRIVATE . .. ${PROJECT_SOURCE_DIR}/src
                                                      ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(stand_in_${name} PRIVATE Threads::Threads m)
  set_target_properties(stand_in_${name} PROPERTIES OUTPUT_NAME ${name} C_VISIBILITY_PRESET hidden
                                                    LIBRARY_OUTPUT_DIRECTORY ${stand_ins})
endforeach()
set_target_properties(stand_in_cuda PROPERTIES SOVERSION 1)
set_target_properties(stand_in_nccl PROPERTIES SOVERSION 2)
target_sources(stand_in_nccl PRIVATE ../model/serial.c)
target_link_libraries(stand_in_nccl PRIVATE stand_in_cuda)
add_dependencies(tests stand_in_nccl)
