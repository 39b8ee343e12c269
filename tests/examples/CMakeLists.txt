muster_add_tests(observing_support)
target_compile_definitions(examples_examples_test PRIVATE BUILD_DIR="${PROJECT_BINARY_DIR}"
                                                          DEMO="${PROJECT_SOURCE_DIR}/examples/demo.sh")
add_dependencies(examples_examples_test example_hello example_pipeline example_data_parallel
                 example_elastic stand_in_nccl)
