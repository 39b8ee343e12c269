add_library(soak_support STATIC EXCLUDE_FROM_ALL usage.c)
target_link_libraries(soak_support PUBLIC test_network)
muster_add_tests(soak_support)
target_sources(soak_wrap_test PRIVATE late_channels.c late_match.c)
target_link_options(soak_wrap_test PRIVATE
                    LINKER:--wrap=mu_ledger_init,--wrap=mu_shm_coll_init,--wrap=mu_remote_create)
