# A test's folder is its label, and the target tests_FOLDER builds that folder's programs.
set(folders core gemm attention moe lora quantize cpu cuda)
foreach(folder IN LISTS folders)
  add_custom_target(tests_${folder})
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/c/${folder} c/${folder}/test_*.c)
  foreach(source IN LISTS sources)
    string(REGEX REPLACE "^test_(.*)\\.c$" "\\1" name ${source})
    set(folder_of_${name} ${folder})
  endforeach()
endforeach()

function(add_program name)
  add_executable(test_${name} c/${folder_of_${name}}/test_${name}.c)
  target_link_libraries(test_${name} PRIVATE ${ARGN})
  add_dependencies(tests_${folder_of_${name}} test_${name})
endfunction()

# The test NAME or NAME_SUFFIX, which runs a program with these arguments.
function(add_run name suffix)
  add_test(NAME ${name}${suffix} COMMAND test_${name} ${ARGN})
  set_tests_properties(${name}${suffix} PROPERTIES LABELS ${folder_of_${name}})
endfunction()

file(GLOB sources CONFIGURE_DEPENDS
  c/support/gemm/*.c c/support/ragged/*.c c/support/attention/*.c c/support/moe/*.c
  c/support/lora/*.c c/support/quantize/*.c)
add_library(test_support STATIC ${sources}
  c/support/any/call.c
  c/support/any/workload.c
  c/support/arena.c
  c/support/census.c
  c/support/check.c
  c/support/device.c
  c/support/long_sums.c
  c/support/matrix.c
  c/support/parallel.c
  c/support/quantized.c
  c/support/quantized_draw.c
  c/support/series.c
  c/support/supervise.c)
target_include_directories(test_support PUBLIC c ../include)
target_include_directories(test_support PRIVATE ../src) # For dropout's words alone.
target_compile_definitions(test_support PUBLIC _GNU_SOURCE)
target_link_libraries(test_support PUBLIC covey_warnings Threads::Threads m)
if(COVEY_HAS_CUDA)
  target_sources(test_support PRIVATE c/support/cuda.c c/support/device_cuda.c)
  target_compile_definitions(test_support PUBLIC COVEY_HAS_CUDA)
  target_link_libraries(test_support PUBLIC CUDA::cudart_static)
endif()

# Through the public header, on each back end.
set(backend_tests cases refusals overlap rounding huge random sources forks
  ragged_cases ragged_refusals ragged_random
  quantized_cases quantized_refusals quantized_random
  attention_cases attention_gradient_cases attention_score_cases attention_dropout_cases
  attention_page_cases attention_refusals attention_random append
  experts_cases experts_refusals experts_random experts_lora quantized_layer quantize
  lora_random lora_refusals)
set(cuda_tests ${backend_tests})
if(COVEY_HAS_CUDA)
  list(APPEND cuda_tests graphs streams ragged_streams experts_streams)
endif()
foreach(name IN LISTS cuda_tests)
  add_program(${name} test_support covey)
  add_run(${name} _cuda --backend cuda)
  set_tests_properties(${name}_cuda PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
foreach(name IN LISTS backend_tests)
  # An emulator takes minutes for each kernel, so there the others get only the fixed cases.
  set(kernels "")
  if(CMAKE_CROSSCOMPILING_EMULATOR AND name MATCHES "^(|ragged_|quantized_|attention_)random$")
    set(kernels --kernel auto)
  endif()
  add_run(${name} _cpu --backend cpu ${kernels})
endforeach()

# It counts the library's calls to the driver, from the inside.
if(COVEY_HAS_CUDA)
  add_program(endurance test_support covey_static)
  target_include_directories(test_endurance PRIVATE ../src)
  add_run(endurance _cuda --backend cuda)
  set_tests_properties(endurance_cuda PROPERTIES SKIP_RETURN_CODE 77 RUN_SERIAL ON)
endif()

# `make test-cpu` and `make test-gpu` read these lists, because CTest's own files hold absolute paths.
list(JOIN backend_tests " " names)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/backend_tests.txt "${names}\n")
list(JOIN cuda_tests " " names)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/cuda_tests.txt "${names}\n")

# The GPU back end's host code, from the inside and without a GPU.
add_library(test_without_gpu STATIC c/support/without_gpu/coverage.c c/support/without_gpu/paper_list.c)
target_include_directories(test_without_gpu PUBLIC ../src)
target_compile_options(test_without_gpu PUBLIC -fno-strict-aliasing) # As for the library's tables.
target_link_libraries(test_without_gpu PUBLIC test_support covey_static)
set(host_tests schedule short_cuts overlap_search ragged_schedule)
if(COVEY_HAS_CUDA)
  target_sources(test_without_gpu PRIVATE
    c/support/without_gpu/fake_driver.c
    c/support/without_gpu/fake_memory.c
    c/support/without_gpu/fake_streams.c
    c/support/without_gpu/lender.c
    c/support/without_gpu/watch.c)
  list(APPEND host_tests launches driver_use plan_blocks table_scratch ragged_launches
    quantized_launches
    attention_launches attention_passes attention_scratch experts_launches unusable_gpus
    every_kernel)
endif()
foreach(name IN LISTS host_tests)
  add_program(${name} test_without_gpu)
  add_run(${name} "")
endforeach()

if(COVEY_HAS_CUDA)
  target_sources(test_every_kernel PRIVATE c/support/tour.c)
endif()

# The CPU back end's kernels, threads and memory, partly from the inside.
foreach(name cpu_decoding cpu_kernels cpu_quota cpu_scratch cpu_shapes cpu_threads)
  add_program(${name} test_support covey_static)
  target_include_directories(test_${name} PRIVATE ../src)
  add_run(${name} "")
endforeach()
target_link_options(test_cpu_scratch PRIVATE LINKER:--wrap=aligned_alloc,--wrap=malloc,--wrap=free)

# The AMX kernels on a model of their instructions. Its objects take the place of the library's.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  add_library(amx_model OBJECT
    c/support/amx_model/model.c ${cpu_kernel_folder}/amx_bf16.c ${cpu_kernel_folder}/amx_f16.c)
  target_include_directories(amx_model PUBLIC ../src)
  target_compile_options(amx_model PRIVATE -mavx512dq -mavx512bf16 -ffp-contract=off
    -fno-strict-aliasing "SHELL:-include ${CMAKE_CURRENT_SOURCE_DIR}/c/support/amx_model/instructions.h")
  target_link_libraries(amx_model PUBLIC test_support covey_static)
  foreach(name random attention_random cpu_decoding cpu_kernels cpu_shapes cpu_threads cpu_tile_config)
    add_executable(test_${name}_amx_model c/${folder_of_${name}}/test_${name}.c)
    target_link_libraries(test_${name}_amx_model PRIVATE amx_model)
  endforeach()
  function(add_model_test name suffix)
    add_test(NAME ${name}_${suffix}_model COMMAND test_${name}_amx_model ${ARGN})
    set_tests_properties(${name}_${suffix}_model PROPERTIES SKIP_RETURN_CODE 77)
  endfunction()
  add_model_test(cpu_decoding amx)
  add_model_test(cpu_kernels amx)
  add_model_test(cpu_threads amx)
  add_model_test(cpu_tile_config amx)
  foreach(dtype bf16 f16)
    set(forced --backend cpu --dtype ${dtype} --kernel cpu_amx_${dtype})
    add_model_test(cpu_shapes amx_${dtype} cpu_amx_${dtype})
    add_model_test(random amx_${dtype} ${forced})
    add_model_test(attention_random amx_${dtype} ${forced})
  endforeach()
endif()

# On a copy of the library whose memory and threads come from c/support/any/heap.c.
set(counted ${CMAKE_CURRENT_BINARY_DIR}/libcovey_counted.a)
set(renames malloc calloc aligned_alloc free pthread_create)
list(TRANSFORM renames REPLACE ".+" "--redefine-sym=\\0=heap_\\0")
add_custom_command(OUTPUT ${counted} DEPENDS covey_static VERBATIM
  COMMAND ${CMAKE_OBJCOPY} ${renames} $<TARGET_FILE:covey_static> ${counted})
add_library(test_heap OBJECT c/support/any/heap.c ${counted})
target_link_libraries(test_heap PUBLIC $<LINK_LIBRARY:WHOLE_ARCHIVE,${counted}> test_without_gpu)
set(counting_tests out_of_memory scaling)
if(COVEY_HAS_CUDA)
  list(APPEND counting_tests gpu_out_of_memory)
endif()
foreach(name IN LISTS counting_tests)
  add_program(${name} test_heap)
  add_run(${name} "")
endforeach()

# Every build compiles the fuzzer; only one with libFuzzer's instrumentation links it.
add_library(fuzz_target OBJECT
  fuzz/attentions.c fuzz/draw.c fuzz/lora.c fuzz/main.c fuzz/moe.c fuzz/products.c
  fuzz/quantized.c)
target_link_libraries(fuzz_target PUBLIC test_without_gpu)
if(CMAKE_C_FLAGS MATCHES "fuzzer-no-link")
  add_executable(fuzz)
  target_link_libraries(fuzz PRIVATE fuzz_target -fsanitize=fuzzer)
  add_test(NAME fuzz COMMAND fuzz -seed=1 -runs=25000 -max_len=512 -len_control=0
    -verbosity=0 -print_funcs=0)
endif()

# Dropout's generator, from the inside.
add_program(dropout_generator test_support covey)
target_include_directories(test_dropout_generator PRIVATE ../src)
add_run(dropout_generator "")

add_program(pending_faults test_support covey)
target_include_directories(test_pending_faults PRIVATE ../src)
add_run(pending_faults "")

# The header and the library, as a user's build meets them.
add_program(interface test_support covey)
add_run(interface "")

set(header ${PROJECT_SOURCE_DIR}/include/covey.h)
set(strictly -fsyntax-only -Wall -Wextra -Wundef -Werror -pedantic-errors)
add_test(NAME header_as_c COMMAND ${CMAKE_C_COMPILER} ${strictly} -std=c11 -xc ${header})
include(CheckLanguage)
check_language(CXX)
add_test(NAME header_as_cxx COMMAND ${CMAKE_CXX_COMPILER} ${strictly} -std=c++11 -xc++ ${header})
if(NOT CMAKE_CXX_COMPILER)
  set_tests_properties(header_as_cxx PROPERTIES DISABLED ON)
endif()
add_test(NAME linkage COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/c/core/check_linkage.sh
  ${header} $<TARGET_FILE:covey> $<TARGET_FILE:covey_static>)

# For run_clang_tidy.sh. It is empty in a build without GPU code.
if(COVEY_HAS_CUDA)
  cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH cuda_root)
endif()
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/cuda_root.txt "${cuda_root}")
add_subdirectory(gpu)
add_subdirectory(gpu_model)
