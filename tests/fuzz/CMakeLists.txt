# run.sh builds these with clang. Other builds only list them, for clang-tidy.
file(GLOB targets CONFIGURE_DEPENDS *.c)
set(includes ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/cli)
if(NOT MUSTER_SANITIZE MATCHES fuzzer)
  add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL ${targets})
  target_include_directories(fuzz_targets PRIVATE ${includes})
  return()
endif()

# The reduction kernels parse nothing, and would take most of the time to compile.
file(GLOB kernels ${PROJECT_SOURCE_DIR}/src/host/reduce/*.c)
set_source_files_properties(${kernels} TARGET_DIRECTORY muster_objects
                            PROPERTIES COMPILE_OPTIONS "-O0;-fno-sanitize=all")

set(cli ${PROJECT_SOURCE_DIR}/cli)
file(GLOB sources CONFIGURE_DEPENDS ${cli}/common/*.c ${cli}/trace/*.c ${cli}/bench/sizes.c)
add_library(fuzzed STATIC EXCLUDE_FROM_ALL ${sources})
target_link_libraries(fuzzed PUBLIC muster_internal)
target_include_directories(fuzzed PUBLIC ${includes})

add_custom_target(fuzzers)
foreach(source ${targets})
  get_filename_component(name ${source} NAME_WE)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(fuzz_${name} PRIVATE fuzzed m)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer LINKER:--wrap=connect)
  add_dependencies(fuzzers fuzz_${name})
endforeach()
target_link_options(fuzz_control PRIVATE LINKER:--wrap=mu_job_schedule)
