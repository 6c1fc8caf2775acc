# The loop from which the CPU suite calls a BLAS.
add_library(covey_bench_blas_loop MODULE peers/blas_loop.c)
target_link_libraries(covey_bench_blas_loop PRIVATE covey_warnings)

# The benchmark's program for host time from C. It needs CUDA, but neither torch nor CUTLASS.
if(NOT COVEY_HAS_CUDA)
  return()
endif()

set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
enable_language(CUDA)
set(sources calls.c empty_kernel.cu main.c workload.c)
list(TRANSFORM sources PREPEND suites/host_program/)
add_executable(covey_bench_host ${sources})
target_compile_definitions(covey_bench_host PRIVATE _POSIX_C_SOURCE=200809L)
target_link_libraries(covey_bench_host PRIVATE covey covey_warnings CUDA::cudart_static)
set_target_properties(covey_bench_host PROPERTIES CUDA_ARCHITECTURES "80;90-real")
