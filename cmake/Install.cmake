# The component "library" is what find_package(spillway) needs. tools/python says what a wheel holds.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(SKBUILD)
  return()
endif()
set_target_properties(spillway PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS spillway COMPONENT program)

set(archive_folder ${CMAKE_INSTALL_LIBDIR}/spillway)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/spillway)
set(folders optim models placement chunks runtime) # In the order of linking.
list(TRANSFORM folders PREPEND spillway_ OUTPUT_VARIABLE archives)
install(TARGETS ${archives} DESTINATION ${archive_folder} COMPONENT library)
install(DIRECTORY optim/include/spillway TYPE INCLUDE COMPONENT library)

configure_package_config_file(cmake/spillway-config.cmake.in spillway-config.cmake
  INSTALL_DESTINATION ${package_folder} PATH_VARS archive_folder CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file(spillway-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/spillway-config.cmake ${PROJECT_BINARY_DIR}/spillway-config-version.cmake
        DESTINATION ${package_folder} COMPONENT library)

# The example is a project of its own. This only tells the linter and editors how it compiles.
add_library(spillway_example OBJECT EXCLUDE_FROM_ALL tools/examples/own_model/main.cpp)
target_include_directories(spillway_example PRIVATE optim/include)
