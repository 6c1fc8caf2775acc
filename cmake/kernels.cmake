# Compiles each kernel file to a compressed fatbin and adds the GPU back end to covey_objects.
set(COVEY_GPU_TARGETS "sm_80 sm_90a compute_80")
set(fatbin_folder ${PROJECT_BINARY_DIR}/kernels)
if(COVEY_FATBINS)
  set(fatbin_folder ${COVEY_FATBINS})
endif()
file(MAKE_DIRECTORY ${fatbin_folder})

set(hopper -gencode=arch=compute_90a,code=sm_90a)
set(everywhere ${hopper} -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80)

function(covey_add_kernel name)
  set(source ${PROJECT_SOURCE_DIR}/src/kernels/${name}.cu)
  set(fatbin ${fatbin_folder}/${name}.fatbin)
  set_property(SOURCE src/cuda/embed.c APPEND PROPERTY OBJECT_DEPENDS ${fatbin})
  if(COVEY_FATBINS)
    return()
  endif()
  set(command ${CUDAToolkit_NVCC_EXECUTABLE} --fatbin -std=c++17 -O3 ${ARGN}
    -Xfatbin=-compress-all -Xptxas=-v -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
    -MD -MF ${fatbin}.d -o ${fatbin} ${source})
  if(COVEY_WERROR)
    list(APPEND command -Werror=all-warnings)
  endif()
  # The local memory of kernels/second_level.cuh.
  set(frames 0)
  if(name MATCHES "general")
    set(frames 256)
  elseif(name MATCHES "^wide")
    set(frames 512)
  elseif(name MATCHES "backward_hopper")
    set(frames 256,512)
  endif()
  set(script ${PROJECT_SOURCE_DIR}/cmake/compile_kernel.cmake)
  add_custom_command(OUTPUT ${fatbin}
    COMMAND ${CMAKE_COMMAND} "-DCOMMAND=${command}" -DFATBIN=${fatbin} -DSTRICT=${COVEY_WERROR}
            -DFRAMES=${frames} -P ${script}
    DEPENDS ${source} ${script} DEPFILE ${fatbin}.d
    COMMENT "Compiling kernels: ${name}.cu" VERBATIM)
  target_sources(covey_objects PRIVATE ${fatbin})
endfunction()

set(list ${PROJECT_SOURCE_DIR}/src/kernels/list.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${list})
file(READ ${list} images)
string(REGEX MATCHALL "X\\([a-z_]+, [a-z0-9]+, COVEY_" images "${images}")
foreach(image IN LISTS images)
  string(REGEX MATCH "([a-z_]+), ([a-z0-9]+)," image "${image}")
  set(name ${CMAKE_MATCH_1}_${CMAKE_MATCH_2})
  if(name MATCHES "wide|hopper")
    covey_add_kernel(${name} ${hopper})
  else()
    covey_add_kernel(${name} ${everywhere})
  endif()
endforeach()
foreach(name prepare sort add_parts index_groups tiny_batch)
  covey_add_kernel(${name} ${everywhere})
endforeach()

target_sources(covey_objects PRIVATE
  src/cuda/attention.c
  src/cuda/context.c
  src/cuda/device_table.c
  src/cuda/driver.c
  src/cuda/embed.c
  src/cuda/kernels.c
  src/cuda/layer.c
  src/cuda/list.c
  src/cuda/plan.c
  src/cuda/pool.c
  src/cuda/ragged.c
  src/cuda/scratch.c
  src/cuda/tensor_map.c)
set_property(SOURCE src/cuda/embed.c PROPERTY COMPILE_DEFINITIONS
  "COVEY_FATBIN_FOLDER=\"${fatbin_folder}\"")
target_include_directories(covey_objects SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
