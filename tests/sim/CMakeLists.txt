add_library(test_sim STATIC EXCLUDE_FROM_ALL checks.c defects.c faults.c member.c network.c
                                             program.c schedule.c world.c)
target_include_directories(test_sim PUBLIC .. ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_sim PUBLIC muster_internal)
foreach(name links_receive shrink_learn_farewell mailbox_start liveness_believes run_clock_at)
  target_link_options(test_sim INTERFACE LINKER:--wrap=mu_${name},--undefined=__wrap_mu_${name})
endforeach()

add_executable(simulate EXCLUDE_FROM_ALL main.c)
target_link_libraries(simulate PRIVATE test_sim)
add_dependencies(tests simulate)
muster_add_tests(test_sim)
