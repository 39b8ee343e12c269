add_library(test_serial STATIC EXCLUDE_FROM_ALL serial.c values.c)
target_link_libraries(test_serial PUBLIC test_support)
target_compile_options(test_serial PRIVATE -ffp-contract=off)

add_library(test_model STATIC EXCLUDE_FROM_ALL model.c step.c collectives.c transfers.c same_bits.c)
target_link_libraries(test_model PUBLIC test_serial)
muster_add_tests(test_model)
