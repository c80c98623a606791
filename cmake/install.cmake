# Installs the library, its headers and the program. `find_package(ferrule)` finds them there, or in the build folder.
include(CMakePackageConfigHelpers)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ferrule)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(ferrule_cli PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})

install(TARGETS ferrule EXPORT ferrule)
install(TARGETS ferrule_cli)
install(DIRECTORY include/ferrule TYPE INCLUDE)

# The library links its dependencies privately, so the exported target is the whole configuration.
install(EXPORT ferrule NAMESPACE ferrule:: FILE ferrule-config.cmake DESTINATION ${config_dir})
export(EXPORT ferrule NAMESPACE ferrule:: FILE ${PROJECT_BINARY_DIR}/ferrule-config.cmake)
write_basic_package_version_file(ferrule-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/ferrule-config-version.cmake DESTINATION ${config_dir})

# Paths are relative to the file, so the tree can move.
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT ferrule.pc @ONLY CONTENT [[libdir=${pcfiledir}/..
includedir=${libdir}/@lib_to_include@

Name: ferrule
Description: Compiles machine-learning models to native code
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lferrule
]])
install(FILES ${PROJECT_BINARY_DIR}/ferrule.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
