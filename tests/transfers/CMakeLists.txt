muster_add_tests(test_model)
target_link_options(transfers_streaming_test PRIVATE LINKER:--wrap=mu_copy_in_large)
