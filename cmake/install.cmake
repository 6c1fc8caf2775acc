# The header, both libraries, a CMake package and a pkg-config file. The prefix may be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/covey)

# A project that adds covey as a subdirectory uses the installed package's names.
add_library(covey::covey ALIAS covey)
add_library(covey::covey_static ALIAS covey_static)

install(FILES ${PROJECT_SOURCE_DIR}/include/covey.h TYPE INCLUDE)
install(TARGETS covey covey_static EXPORT covey INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT covey NAMESPACE covey:: FILE covey-targets.cmake DESTINATION ${package_folder})

# The interface only grows, so a later version serves a request for an earlier one.
write_basic_package_version_file(${PROJECT_BINARY_DIR}/covey-config-version.cmake
  COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/covey-config.cmake
              ${PROJECT_BINARY_DIR}/covey-config-version.cmake
  DESTINATION ${package_folder})

cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}
  OUTPUT_VARIABLE include_from_lib)
configure_file(${CMAKE_CURRENT_LIST_DIR}/covey.pc.in ${PROJECT_BINARY_DIR}/covey.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/covey.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
