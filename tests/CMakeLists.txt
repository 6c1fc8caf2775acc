# Needs no GPU and no CUDA library.
add_library(test_base STATIC c/support/check.c)
target_include_directories(test_base PUBLIC c ../include)
target_compile_definitions(test_base PUBLIC _GNU_SOURCE)
target_link_libraries(test_base PUBLIC covey_warnings Threads::Threads m)

# For tests that go through the public header, on any back end.
add_library(test_support STATIC
  c/gemm/draw.c
  c/gemm/list.c
  c/gemm/verify.c
  c/support/arena.c
  c/support/device.c
  c/support/matrix.c
  c/support/parallel.c
  c/support/supervise.c)
target_link_libraries(test_support PUBLIC test_base covey)
if(COVEY_HAS_CUDA)
  target_sources(test_support PRIVATE c/support/device_cuda.c)
  target_compile_definitions(test_support PUBLIC COVEY_HAS_CUDA)
  target_link_libraries(test_support PUBLIC CUDA::cudart_static)
endif()

set(backend_tests cases refusals rounding huge random)
set(cuda_tests ${backend_tests})
if(COVEY_HAS_CUDA)
  list(APPEND cuda_tests graphs)
endif()
foreach(name IN LISTS cuda_tests)
  add_executable(test_${name} c/test_${name}.c)
  target_link_libraries(test_${name} PRIVATE test_support)
  add_test(NAME ${name}_cuda COMMAND test_${name} --backend cuda)
  set_tests_properties(${name}_cuda PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
foreach(name IN LISTS backend_tests)
  add_test(NAME ${name}_cpu COMMAND test_${name} --backend cpu)
endforeach()

# `make test-gpu` reads this list, because CTest's own files hold absolute paths.
list(JOIN cuda_tests " " names)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/cuda_tests.txt "${names}\n")

add_executable(test_interface c/test_interface.c)
target_link_libraries(test_interface PRIVATE test_support)
add_test(NAME interface COMMAND test_interface)

set(header ${PROJECT_SOURCE_DIR}/include/covey.h)
set(strictly -fsyntax-only -Wall -Wextra -Wundef -Werror -pedantic-errors)
add_test(NAME header_as_c COMMAND ${CMAKE_C_COMPILER} ${strictly} -std=c11 -xc ${header})
include(CheckLanguage)
check_language(CXX)
add_test(NAME header_as_cxx COMMAND ${CMAKE_CXX_COMPILER} ${strictly} -std=c++11 -xc++ ${header})
if(NOT CMAKE_CXX_COMPILER)
  set_tests_properties(header_as_cxx PROPERTIES DISABLED ON)
endif()
add_test(NAME linkage COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/c/check_linkage.sh
  ${header} $<TARGET_FILE:covey> $<TARGET_FILE:covey_static>)
