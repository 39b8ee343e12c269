add_library(test_chaos STATIC EXCLUDE_FROM_ALL chaos.c)
target_link_libraries(test_chaos PUBLIC test_support)
muster_add_tests(test_chaos)
