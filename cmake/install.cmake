# All paths are relative, so the installed tree can be moved, or placed with --prefix.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/muster)
set(pkgconfig_dir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH pkgconfig_to_include ${pkgconfig_dir} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set_property(TARGET muster_cli APPEND PROPERTY INSTALL_RPATH $ORIGIN/${bin_to_lib})

install(TARGETS muster muster_static muster_cli EXPORT muster
        RUNTIME COMPONENT muster_runtime
        LIBRARY COMPONENT muster_runtime NAMELINK_COMPONENT muster_development
        ARCHIVE COMPONENT muster_development
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

install(FILES cli/muster.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1 COMPONENT muster_runtime)
install(FILES cli/completion.bash RENAME muster COMPONENT muster_runtime
        DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} COMPONENT muster_runtime)

include(cmake/man-pages.cmake)

configure_file(cmake/muster.pc.in muster.pc @ONLY)
write_basic_package_version_file(muster-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES include/muster.h TYPE INCLUDE COMPONENT muster_development)
install(FILES ${PROJECT_BINARY_DIR}/muster.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
        COMPONENT muster_development)
install(FILES cmake/muster-config.cmake ${PROJECT_BINARY_DIR}/muster-config-version.cmake
        DESTINATION ${package_dir} COMPONENT muster_development)
install(EXPORT muster NAMESPACE muster:: FILE muster-targets.cmake DESTINATION ${package_dir}
        COMPONENT muster_development)
