# Testers that also take `--backend model`. The model tells one meeting from another by the address
# of its call, so it needs a compiler that neither copies nor merges calls: GCC, with -Og.
if(NOT COVEY_HAS_CUDA OR CMAKE_CROSSCOMPILING OR CMAKE_C_FLAGS MATCHES "-fsanitize"
   OR NOT CMAKE_CXX_COMPILER)
  return()
endif()
enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  return()
endif()

add_library(gpu_model OBJECT driver.c tensor_cores.c threads.c)
# A fortified longjmp refuses to change stacks.
target_compile_options(gpu_model PRIVATE -U_FORTIFY_SOURCE)
target_link_libraries(gpu_model PUBLIC test_without_gpu)
target_link_options(gpu_model PUBLIC LINKER:--wrap=covey_system_driver,--export-dynamic
  LINKER:-T,${CMAKE_CURRENT_SOURCE_DIR}/shared_memory.ld)

# One dtype gets Ampere's code and the other Hopper's.
set(arch_f16 800)
set(arch_bf16 900)
set(arch_f32 900)
set(arch_any 900)
file(STRINGS ${fatbin_folder}/images.txt images
  REGEX "_(append|quantize_strided|quantize_tiles|gemm_quantized|gemm_fp8|lora_by_token|lora_shrink|lora_expand|moe_sort|moe_steps|moe_quantizing_steps|moe_few_tokens|moe_few_quantized) .*=(any|f16|bf16)$|_(quantize_tiles|lora_shrink|lora_expand) .*=f32$")
foreach(line IN LISTS images)
  string(REGEX MATCH "^(.+) -D(COVEY_KERNELS=COVEY_KERNELS_(.+)) -DCOVEY_ELEMENT=(.+)$" matched "${line}")
  set(dtype ${CMAKE_MATCH_4})
  set(image gpu_model_${CMAKE_MATCH_3}_${dtype})
  add_library(${image} OBJECT image.cpp)
  target_compile_definitions(${image} PRIVATE
    MODEL_SOURCE="${CMAKE_MATCH_1}" MODEL_ARCH=${arch_${dtype}} ${CMAKE_MATCH_2}
    $<$<NOT:$<STREQUAL:${dtype},any>>:COVEY_ELEMENT=${dtype}>)
  target_include_directories(${image} PRIVATE stand_ins ../../src ../../include)
  target_include_directories(${image} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  # A misaligned access, or an index past an array's end, stops at an illegal instruction.
  target_compile_options(${image} PRIVATE -Og -fdata-sections -fno-exceptions -fno-strict-aliasing
    -fsanitize=alignment,bounds,shift -fsanitize-undefined-trap-on-error
    -Wall -Wextra -Wno-unknown-pragmas -Wno-class-memaccess -Wno-psabi
    $<$<BOOL:${COVEY_WERROR}>:-Werror>)
  set_target_properties(${image} PROPERTIES CXX_STANDARD 17
    CXX_COMPILER_LAUNCHER "${CMAKE_C_COMPILER_LAUNCHER}")
  target_sources(gpu_model INTERFACE $<TARGET_OBJECTS:${image}>)
endforeach()

foreach(name append quantize quantized_cases quantized_random quantized_layer experts_random
        lora_random)
  add_executable(test_${name}_gpu_model $<TARGET_OBJECTS:test_${name}>)
  target_link_libraries(test_${name}_gpu_model PRIVATE gpu_model)
  set_target_properties(test_${name}_gpu_model PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_dependencies(test_${name}_gpu_model test_${name})
  add_dependencies(tests_${folder_of_${name}} test_${name}_gpu_model)
endforeach()

function(add_gpu_model_test name suffix)
  add_test(NAME ${name}${suffix}_gpu_model COMMAND test_${name}_gpu_model --backend model ${ARGN})
  set_tests_properties(${name}${suffix}_gpu_model PROPERTIES LABELS ${folder_of_${name}})
endfunction()
add_gpu_model_test(append "")
add_gpu_model_test(quantize "")
add_gpu_model_test(quantized_cases "")
add_gpu_model_test(quantized_layer "")
add_gpu_model_test(lora_random _by_token --path by_token --dtype f16 --small)
add_gpu_model_test(lora_random _tiles --path tiles --dtype bf16 --small)
add_gpu_model_test(lora_random _f32_tiles --path tiles --dtype f32 --small)
set(only_quantized --weights quantized) # The model has no product of plain weights.
add_gpu_model_test(experts_random "" ${only_quantized} --small --rounds 4)
add_gpu_model_test(experts_random _fp8 --shape fp8 --small --rounds 2)
add_gpu_model_test(experts_random _few --shape few_extras --small --rounds 2)
add_gpu_model_test(quantized_random "" ${only_quantized} --small --rounds 2)
# --small has no second level in a split K, no large parameter and no block with several jobs.
add_gpu_model_test(quantized_random _deeper ${only_quantized} --dtype f16 --shape deeper)
add_gpu_model_test(quantized_random _hundred ${only_quantized} --dtype bf16 --shape hundred --form list)
add_gpu_model_test(quantized_random _swarm ${only_quantized} --dtype bf16 --shape swarm --form m)
add_gpu_model_test(quantized_random _fp8 --weights fp8 --small --rounds 2)
