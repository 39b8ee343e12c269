# The Python package's own library; the files in python/muster/native say what they are for.
file(GLOB native CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/../python/muster/native/*.c)
add_library(muster_alarm MODULE ${native})
target_compile_definitions(muster_alarm PRIVATE _GNU_SOURCE)
target_link_libraries(muster_alarm PRIVATE muster)
# The PyTorch backend finds it by this name, once the package has loaded it.
target_link_options(muster_alarm PRIVATE LINKER:-soname,libmuster_alarm.so)
