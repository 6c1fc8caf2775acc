cmake_minimum_required(VERSION 3.25)

file(STRINGS include/covey.h version_lines REGEX "^#define COVEY_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version_lines}")
list(JOIN version "." version)
project(covey VERSION ${version} LANGUAGES C)

set(COVEY_CUDA AUTO CACHE STRING "GPU code: ON, OFF, or AUTO for wherever nvcc is found")
set(COVEY_FATBINS "" CACHE PATH "Another build's kernels folder, to use in place of compiling them")
option(COVEY_WERROR "Treat warnings as errors" OFF)
option(COVEY_BUILD_PYTHON "Build the Python package" OFF)
option(COVEY_BUILD_TESTS "Build the C tests and examples" OFF)
option(COVEY_BUILD_BENCH "Build the benchmark's peers" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
find_package(Threads REQUIRED)

add_library(covey_warnings INTERFACE)
set(warnings -Wall -Wextra -Wpedantic -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla)
if(COVEY_WERROR)
  list(APPEND warnings -Werror)
endif()
target_compile_options(covey_warnings INTERFACE "$<$<COMPILE_LANGUAGE:C>:${warnings}>")

add_library(covey_objects OBJECT
  src/api/array.c
  src/api/attention.c
  src/api/attention_check.c
  src/api/attention_options.c
  src/api/context.c
  src/api/error_flag.c
  src/api/gemm.c
  src/api/gemm_check.c
  src/api/gemm_options.c
  src/api/options.c
  src/api/overlap/footprint.c
  src/api/overlap/ranges.c
  src/api/overlap/search.c
  src/api/plan.c
  src/api/ragged.c
  src/api/version.c
  src/base/error.c
  src/cpu/attention.c
  src/cpu/attention_backward.c
  src/cpu/attention_forward.c
  src/cpu/attention_tile.c
  src/cpu/context.c
  src/cpu/cut.c
  src/cpu/deal.c
  src/cpu/instruction_sets.c
  src/cpu/parallel.c
  src/cpu/pool.c
  src/cpu/products.c
  src/cpu/quota.c
  src/cpu/ragged.c
  src/cpu/route.c
  src/cpu/scratch.c
  src/cpu/split_k.c
  src/cpu/steps.c
  src/cpu/tile.c
  src/cpu/vector_steps.c
  src/layer/backward.c
  src/layer/call.c
  src/layer/forward.c
  src/layer/layer.c
  src/schedule/attention_choice.c
  src/schedule/attention_record.c
  src/schedule/balance.c
  src/schedule/layer_choice.c
  src/schedule/pack.c
  src/schedule/ragged_choice.c
  src/schedule/schedule.c)
set_target_properties(covey_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
target_include_directories(covey_objects PRIVATE include src)
target_link_libraries(covey_objects PRIVATE covey_warnings)
# Tables are laid out in byte buffers and read through their parts' types.
target_compile_options(covey_objects PRIVATE -fno-strict-aliasing)

# Only these files may use an instruction set's extensions. Fusing is left to multiply_add, so that
# every kernel of a set rounds alike.
function(add_cpu_kernels instruction_set dtypes)
  list(TRANSFORM dtypes REPLACE ".+" "src/cpu/kernels/${instruction_set}_\\0.c" OUTPUT_VARIABLE sources)
  target_sources(covey_objects PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;${ARGN}")
endfunction()
add_cpu_kernels(portable "f32;f64")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  add_cpu_kernels(avx2 "f32;f64" -mavx2 -mfma -mf16c)
  add_cpu_kernels(avx512 "f32;f64" -mavx512f)
  add_cpu_kernels(avx512 bf16 -mavx512dq -mavx512bf16)
  add_cpu_kernels(amx "bf16;f16" -mavx512dq -mavx512bf16)
  target_sources(covey_objects PRIVATE src/cpu/amx_permission.c)
  target_compile_definitions(covey_objects PRIVATE COVEY_CPU_X86)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  add_cpu_kernels(neon "f32;f64")
  add_cpu_kernels(neon bf16 -march=armv8.2-a+bf16)
  target_compile_definitions(covey_objects PRIVATE COVEY_CPU_ARM)
endif()

include(cmake/find_cuda.cmake)
if(COVEY_HAS_CUDA)
  include(cmake/kernels.cmake)
else()
  target_sources(covey_objects PRIVATE src/cuda/left_out.c)
endif()
set_source_files_properties(src/api/version.c PROPERTIES COMPILE_DEFINITIONS
  "COVEY_VERSION_TEXT=\"${PROJECT_VERSION}\";COVEY_GPU_TARGETS=\"${COVEY_GPU_TARGETS}\"")

add_library(covey SHARED $<TARGET_OBJECTS:covey_objects>)
add_library(covey_static STATIC $<TARGET_OBJECTS:covey_objects>)
# Graphs call back into the library when they are destroyed, so dlclose must not unload it.
target_link_options(covey PRIVATE LINKER:-z,nodelete)
set_target_properties(covey_static PROPERTIES OUTPUT_NAME covey)
foreach(library covey covey_static)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${library} PRIVATE m Threads::Threads ${CMAKE_DL_LIBS})
endforeach()

if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()
if(COVEY_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(COVEY_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
  add_subdirectory(bench/host)
endif()
if(COVEY_BUILD_BENCH)
  add_subdirectory(bench)
endif()
