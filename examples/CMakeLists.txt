add_library(example_network STATIC network.c)
target_link_libraries(example_network PUBLIC m)

foreach(name hello pipeline data_parallel elastic)
  add_executable(example_${name} ${name}.c)
  target_link_libraries(example_${name} PRIVATE muster::muster example_network)
endforeach()
target_sources(example_pipeline PRIVATE gpu_memory.c)
