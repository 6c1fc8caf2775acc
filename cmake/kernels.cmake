# Compiles each image of src/core/registry.h to compressed fatbins, and adds the GPU back end to
# covey_objects.
set(fatbin_folder ${PROJECT_BINARY_DIR}/kernels)
file(MAKE_DIRECTORY ${fatbin_folder})

set(registry ${PROJECT_SOURCE_DIR}/src/core/registry.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${registry})
file(READ ${registry} registry)

# Sets `result` to the words of the option, which must be some of ARGN.
function(covey_read_choice option result)
  separate_arguments(words UNIX_COMMAND "${${option}}")
  set(unknown ${words})
  list(REMOVE_ITEM unknown ${ARGN})
  if(unknown OR NOT words)
    list(JOIN ARGN " " known)
    message(FATAL_ERROR "covey: ${option} is \"${${option}}\", but must be some of: ${known}.")
  endif()
  set(${result} ${words} PARENT_SCOPE)
endfunction()

foreach(set NONE HALVES SINGLE FLOATS NARROW ALL)
  string(REGEX MATCH "#define COVEY_IMAGE_DTYPES_${set}[^#]*" definition "${registry}")
  string(REGEX MATCHALL "X\\(image, [a-z0-9]+" dtypes_${set} "${definition}")
  list(TRANSFORM dtypes_${set} REPLACE ".* " "")
endforeach()
list(PREPEND dtypes_NARROW ${dtypes_HALVES})
list(PREPEND dtypes_ALL ${dtypes_NARROW})
covey_read_choice(COVEY_GPU_DTYPES wanted_dtypes ${dtypes_ALL})
covey_read_choice(COVEY_GPU_TARGETS targets_ANY sm_80 sm_90a compute_80)
set(targets_SM90 ${targets_ANY})
list(FILTER targets_SM90 INCLUDE REGEX sm_90a)

function(covey_copy_fatbin from fatbin)
  add_custom_command(OUTPUT ${fatbin} DEPENDS ${from} COMMENT "" VERBATIM
    COMMAND ${CMAKE_COMMAND} -E copy ${from} ${fatbin})
endfunction()

# The loader finds none of the image's kernels in it.
function(covey_stand_in fatbin)
  covey_copy_fatbin(${fatbin_folder}/gemm_index_groups_any.fatbin ${fatbin})
  set_property(SOURCE src/cuda/kernels.c PROPERTY COMPILE_DEFINITIONS COVEY_HAS_STAND_INS)
endfunction()

function(covey_compile_fatbin fatbin source targets frames)
  list(TRANSFORM targets REPLACE "^[a-z]+_(.*)" "-gencode=arch=compute_\\1,code=\\0")
  set(command ${CUDAToolkit_NVCC_EXECUTABLE} --fatbin -std=c++17 -O3 ${targets} ${ARGN}
    -Xfatbin=-compress-all -Xptxas=-v -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
    -MD -MF ${fatbin}.d -o ${fatbin} ${source})
  if(COVEY_WERROR)
    list(APPEND command -Werror=all-warnings)
  endif()
  set(script ${PROJECT_SOURCE_DIR}/cmake/compile_kernel.cmake)
  cmake_path(GET fatbin STEM name)
  add_custom_command(OUTPUT ${fatbin}
    COMMAND ${CMAKE_COMMAND} "-DCOMMAND=${command}" -DFATBIN=${fatbin} -DSTRICT=${COVEY_WERROR}
            -DFRAMES=${frames} -P ${script}
    DEPENDS ${source} ${script} DEPFILE ${fatbin}.d
    COMMENT "Compiling kernels: ${name}" VERBATIM)
endfunction()

set(row "X\\(([a-z0-9_]+), +\"([a-z0-9_/]+\\.cu)\", +([A-Z0-9]+), +([A-Z]+), +\"([0-9,]+)\"\\)")
string(REGEX MATCHALL "${row}" images "${registry}")
set(lint_lines "")
foreach(image_row IN LISTS images)
  string(REGEX MATCH "${row}" matched "${image_row}")
  set(image ${CMAKE_MATCH_1})
  set(source ${PROJECT_SOURCE_DIR}/src/kernels/${CMAKE_MATCH_2})
  set(targets ${targets_${CMAKE_MATCH_3}})
  set(frames ${CMAKE_MATCH_5})
  foreach(dtype IN LISTS dtypes_${CMAKE_MATCH_4})
    set(name ${image}_${dtype}.fatbin)
    set(fatbin ${fatbin_folder}/${name})
    set(defines -DCOVEY_KERNELS=COVEY_KERNELS_${image} -DCOVEY_ELEMENT=${dtype})
    if(COVEY_SKIP_IMAGES AND name MATCHES "${COVEY_SKIP_IMAGES}")
      covey_stand_in(${fatbin})
    elseif(COVEY_FATBINS AND EXISTS ${COVEY_FATBINS}/${name})
      covey_copy_fatbin(${COVEY_FATBINS}/${name} ${fatbin})
    elseif(targets AND (dtype STREQUAL "any" OR dtype IN_LIST wanted_dtypes))
      covey_compile_fatbin(${fatbin} ${source} "${targets}" ${frames} ${defines})
    else()
      covey_stand_in(${fatbin})
    endif()
    target_sources(covey_objects PRIVATE ${fatbin})
    set_property(SOURCE src/cuda/embed.c APPEND PROPERTY OBJECT_DEPENDS ${fatbin})
    list(JOIN defines " " defines)
    string(APPEND lint_lines "${source} ${defines}\n")
  endforeach()
endforeach()
# For run_clang_tidy.sh.
file(WRITE ${fatbin_folder}/images.txt "${lint_lines}")

file(GLOB cuda_sources CONFIGURE_DEPENDS src/cuda/*.c)
list(FILTER cuda_sources EXCLUDE REGEX "/left_out.c$")
target_sources(covey_objects PRIVATE ${cuda_sources})
set_property(SOURCE src/cuda/embed.c PROPERTY COMPILE_DEFINITIONS
  "COVEY_FATBIN_FOLDER=\"${fatbin_folder}\"")
target_include_directories(covey_objects SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
