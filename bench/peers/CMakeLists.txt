# The benchmark's compiled peers, cuBLAS and CUTLASS, as one library of torch operators.
if(NOT COVEY_HAS_CUDA)
  message(STATUS "covey: no CUDA, so the benchmark leaves out cuBLAS and CUTLASS")
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)

# Sets `variable` to a Python package's folder, or to nothing if it is not installed.
function(find_python_package variable name)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(*u.find_spec('${name}').submodule_search_locations)"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(torch_folder torch)
if(NOT EXISTS "${torch_folder}/lib/libc10_cuda.so")
  message(WARNING "covey: ${Python_EXECUTABLE} has no CUDA build of torch, "
                  "so the benchmark leaves out cuBLAS and CUTLASS")
  return()
endif()

enable_language(CXX)
add_library(covey_bench_peers MODULE operators.cpp cublas.cpp)
target_include_directories(covey_bench_peers SYSTEM PRIVATE "${torch_folder}/include")
target_link_directories(covey_bench_peers PRIVATE "${torch_folder}/lib")
target_link_libraries(covey_bench_peers PRIVATE torch_cpu c10 c10_cuda CUDA::cudart CUDA::cublas)
target_link_options(covey_bench_peers PRIVATE -s LINKER:--no-undefined)
target_compile_options(covey_bench_peers PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${COVEY_WERROR}>:-Werror>>")
# No search path: importing torch has already loaded every library that this one needs.
set_target_properties(covey_bench_peers PROPERTIES
  CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden SKIP_BUILD_RPATH ON
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)

find_python_package(cutlass_folder cutlass_library)
if(NOT cutlass_folder)
  message(STATUS "covey: ${Python_EXECUTABLE} has no nvidia-cutlass package, "
                 "so the benchmark leaves out CUTLASS")
  return()
endif()

set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
enable_language(CUDA)
target_sources(covey_bench_peers PRIVATE
  ampere_16_bit.cu ampere_f32_f64.cu hopper_f16.cu hopper_bf16.cu)
target_include_directories(covey_bench_peers SYSTEM PRIVATE "${cutlass_folder}/source/include")
# CUTLASS's device-side assertions serialise wgmma, so NDEBUG holds in every build type.
target_compile_definitions(covey_bench_peers PRIVATE COVEY_BENCH_CUTLASS NDEBUG)
target_compile_options(covey_bench_peers PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--expt-relaxed-constexpr>")
set_target_properties(covey_bench_peers PROPERTIES
  CUDA_STANDARD 17 CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Shared CUDA_VISIBILITY_PRESET hidden)
