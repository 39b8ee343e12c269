# record.sh builds this against an earlier release. The target gives clang-tidy its flags.
add_executable(compatibility_record EXCLUDE_FROM_ALL record.c)
target_link_libraries(compatibility_record PRIVATE muster)
