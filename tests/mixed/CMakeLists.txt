muster_add_tests(test_gpu)

# A user's program, which tests/python/mixed_test.py runs among PyTorch's ranks.
add_executable(mixed_rank EXCLUDE_FROM_ALL rank.c ${PROJECT_SOURCE_DIR}/examples/gpu_memory.c)
target_include_directories(mixed_rank PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(mixed_rank PRIVATE muster)
add_dependencies(tests mixed_rank)
