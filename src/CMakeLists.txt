file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)

add_library(muster_objects OBJECT ${sources})
target_include_directories(muster_objects PRIVATE . ${PROJECT_SOURCE_DIR}/include)
set_target_properties(muster_objects PROPERTIES POSITION_INDEPENDENT_CODE ON
                                                C_VISIBILITY_PRESET hidden)
# Fused multiply-adds would make a reduction's bits depend on the kernel that ran it.
target_compile_options(muster_objects PRIVATE -ffp-contract=off -fno-plt
                                              -fno-semantic-interposition)

add_library(muster SHARED $<TARGET_OBJECTS:muster_objects>)
add_library(muster_static STATIC $<TARGET_OBJECTS:muster_objects>)
set_target_properties(muster PROPERTIES VERSION ${PROJECT_VERSION}
                                        SOVERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(muster_static PROPERTIES OUTPUT_NAME muster)
# A thread stuck in NCCL may outlive its group, so the code must outlive a dlclose.
target_link_options(muster PRIVATE LINKER:-z,nodelete)
foreach(library muster muster_static)
  target_include_directories(${library} INTERFACE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${library} PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
  add_library(muster::${library} ALIAS ${library})
endforeach()
