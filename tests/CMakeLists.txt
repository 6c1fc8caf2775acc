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

# `make test-gpu` runs the programs named in this file: CTest's own files hold absolute paths.
set(backend_tests random)
list(JOIN backend_tests "\n" lines)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/backend_tests.txt "${lines}\n")

foreach(name IN LISTS backend_tests)
  add_executable(test_${name} c/test_${name}.c)
  target_link_libraries(test_${name} PRIVATE test_support)
  foreach(backend cpu cuda)
    add_test(NAME ${name}_${backend} COMMAND test_${name} --backend ${backend})
    set_tests_properties(${name}_${backend} PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()
endforeach()
