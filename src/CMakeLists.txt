file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)

add_library(muster_objects OBJECT ${sources})
target_include_directories(muster_objects PRIVATE . ${PROJECT_SOURCE_DIR}/include)
set_target_properties(muster_objects PROPERTIES POSITION_INDEPENDENT_CODE ON
                                                C_VISIBILITY_PRESET hidden)
# Fused multiply-adds would make a reduction's bits depend on the kernel that ran it. The static
# library below is made of machine code, which link-time optimisation would not leave in objects.
target_compile_options(muster_objects PRIVATE -ffp-contract=off -fno-plt
                                              -fno-semantic-interposition -fno-lto)

add_library(muster SHARED $<TARGET_OBJECTS:muster_objects>)
set_target_properties(muster PROPERTIES VERSION ${PROJECT_VERSION}
                                        SOVERSION ${PROJECT_VERSION_MAJOR})
# A thread stuck in NCCL may outlive its group, so the code must outlive a dlclose.
target_link_options(muster PRIVATE LINKER:-z,nodelete)

# Hidden names still collide in a static link, so the objects are joined and theirs made local.
add_custom_command(OUTPUT muster.o
                   COMMAND ${CMAKE_LINKER} -r -o joined.o $<TARGET_OBJECTS:muster_objects>
                   COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=muster_* joined.o muster.o
                   DEPENDS muster_objects $<TARGET_OBJECTS:muster_objects>
                   BYPRODUCTS joined.o
                   COMMAND_EXPAND_LISTS VERBATIM)
add_library(muster_static STATIC muster.o)
set_target_properties(muster_static PROPERTIES OUTPUT_NAME muster LINKER_LANGUAGE C)

# For tests, which call and wrap internal functions.
add_library(muster_internal STATIC EXCLUDE_FROM_ALL $<TARGET_OBJECTS:muster_objects>)

foreach(library muster muster_static muster_internal)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${library} PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
endforeach()
add_library(muster::muster ALIAS muster)
add_library(muster::muster_static ALIAS muster_static)
