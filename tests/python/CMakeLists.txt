include(${PROJECT_SOURCE_DIR}/cmake/alarm.cmake)

# The package as the wheel lays it out, made of links: PYTHONPATH=BUILD/python imports it.
set(package ${PROJECT_BINARY_DIR}/python/muster)
file(GLOB parts CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/muster/*)
file(MAKE_DIRECTORY ${package})
foreach(part ${parts} ${PROJECT_SOURCE_DIR}/include ${PROJECT_BINARY_DIR}/bin
             ${PROJECT_BINARY_DIR}/lib)
  get_filename_component(name ${part} NAME)
  file(CREATE_LINK ${part} ${package}/${name} SYMBOLIC)
endforeach()

file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/muster_autoload ${package}_autoload SYMBOLIC)
file(WRITE ${package}_comm-0.dist-info/METADATA "Name: muster-comm\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${package}_comm-0.dist-info/entry_points.txt
     "[torch.backends]\nmuster = muster_autoload:load\n")

# It uses the Python that is on the PATH when it runs, which may be a virtual environment's.
if(NOT MUSTER_SANITIZE)
  add_test(NAME python_tests
           COMMAND sh -c "command -v python3 || exec echo skipping: there is no python3
                          exec python3 -B \"$0\"" ${CMAKE_CURRENT_SOURCE_DIR}/run.py)
  set_tests_properties(python_tests PROPERTIES LABELS python ENVIRONMENT
                       "MUSTER_TEST_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_BINARY_DIR}/python")
endif()

# .ci/sanitized-python preloads it.
add_library(guard_freed_pages MODULE EXCLUDE_FROM_ALL guard_freed_pages.c)
if(MUSTER_SANITIZE MATCHES address)
  add_dependencies(tests guard_freed_pages)
endif()
