# check.sh builds these as a user would. Here they are only for clang-tidy's sake.
add_library(install_programs OBJECT EXCLUDE_FROM_ALL project/app.c)
target_link_libraries(install_programs PRIVATE muster)
