add_library(test_serial STATIC EXCLUDE_FROM_ALL serial.c values.c)
target_link_libraries(test_serial PUBLIC test_support)
target_compile_options(test_serial PRIVATE -ffp-contract=off)
