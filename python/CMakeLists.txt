# The Python package, assembled in <build>/python/covey so that it imports from there.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

set(package_dir ${CMAKE_CURRENT_BINARY_DIR}/covey)
set(header ${PROJECT_SOURCE_DIR}/include/covey.h)
set(library_name $<TARGET_SONAME_FILE_NAME:covey>)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.c)
add_library(covey_python MODULE ${sources})
target_include_directories(covey_python PRIVATE . ../src)
target_compile_definitions(covey_python PRIVATE Py_LIMITED_API=0x030B0000)
# torch's exceptions pass through torch_direct.c.
target_compile_options(covey_python PRIVATE -fexceptions)
target_link_libraries(covey_python PRIVATE covey covey_warnings Python::Module ${CMAKE_DL_LIBS})
set_target_properties(covey_python PROPERTIES
  PREFIX ""
  OUTPUT_NAME _native
  SUFFIX .abi3.so
  C_VISIBILITY_PRESET hidden
  INTERPROCEDURAL_OPTIMIZATION ON # Reading one tensor takes several small calls across files.
  LIBRARY_OUTPUT_DIRECTORY ${package_dir}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN)

add_custom_target(covey_python_package ALL
  COMMAND ${CMAKE_COMMAND} -DFROM=${CMAKE_CURRENT_SOURCE_DIR}/covey -DTO=${package_dir}
          -P ${PROJECT_SOURCE_DIR}/cmake/copy_package.cmake
  COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:covey> ${package_dir}/${library_name}
  COMMAND ${CMAKE_COMMAND} -E copy_if_different ${header} ${package_dir}/include/covey.h
  COMMENT "Assembling the Python package"
  VERBATIM)
add_dependencies(covey_python_package covey_python)

if(SKBUILD)
  install(TARGETS covey_python LIBRARY DESTINATION covey COMPONENT python)
  install(PROGRAMS $<TARGET_FILE:covey> DESTINATION covey RENAME ${library_name} COMPONENT python)
  install(FILES ${header} DESTINATION covey/include COMPONENT python)
endif()
