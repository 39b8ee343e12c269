add_executable(bench_store EXCLUDE_FROM_ALL load.c ${PROJECT_SOURCE_DIR}/cli/common/text.c)
target_include_directories(bench_store PRIVATE ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(bench_store PRIVATE muster)
add_dependencies(benchmarks bench_store)
