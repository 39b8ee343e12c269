add_library(store_support STATIC EXCLUDE_FROM_ALL peer.c)
target_link_libraries(store_support PUBLIC test_support)
muster_add_tests(store_support)
target_link_options(store_memory_test PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
