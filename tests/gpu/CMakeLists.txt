# The copies of test_every_kernel that sanitizers.py runs under racecheck. They differ from it only
# in Hopper's kernels for attention and quantised operands. They take minutes to compile, so they
# are made only on request.
if(NOT COVEY_HAS_CUDA)
  return()
endif()
set_property(DIRECTORY PROPERTY EXCLUDE_FROM_ALL ON)
add_custom_target(racecheck_programs)

# Nobody times these kernels, so they may spill and have any stack frame.
set(COVEY_WERROR OFF)
set(any_frame "[0-9]+")
file(STRINGS ${fatbin_folder}/images.txt fatbins)

# test_every_kernel_NAME. The fatbins that match `changed` are compiled with the flags in ARGN, and
# the others are those of the folder `base`.
function(add_variant name base changed)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name})
  file(MAKE_DIRECTORY ${folder})
  set(files "")
  foreach(line IN LISTS fatbins)
    string(REGEX MATCH "^(.+) (-D[A-Z_]+=COVEY_KERNELS_(.+)) (-DCOVEY_ELEMENT=(.+))$" matched "${line}")
    set(source ${CMAKE_MATCH_1})
    set(defines ${CMAKE_MATCH_2} ${CMAKE_MATCH_4})
    set(dtype ${CMAKE_MATCH_5})
    set(file ${CMAKE_MATCH_3}_${dtype}.fatbin)
    if(file MATCHES "${changed}" AND targets_SM90 AND dtype IN_LIST wanted_dtypes)
      covey_compile_fatbin(${folder}/${file} ${source} ${targets_SM90} ${any_frame} ${defines} ${ARGN})
    else()
      covey_copy_fatbin(${base}/${file} ${folder}/${file})
    endif()
    list(APPEND files ${folder}/${file})
  endforeach()

  # With its own embed.c, the program takes no fatbin from the static library.
  file(CONFIGURE OUTPUT ${folder}/embed.c CONTENT
    "#define COVEY_FATBIN_FOLDER \"${folder}\"\n#include \"cuda/embed.c\" /* NOLINT */\n")
  set_property(SOURCE ${folder}/embed.c PROPERTY OBJECT_DEPENDS ${files})
  add_executable(test_every_kernel_${name} ${folder}/embed.c $<TARGET_OBJECTS:test_every_kernel>)
  target_link_libraries(test_every_kernel_${name} PRIVATE test_without_gpu)
  set_target_properties(test_every_kernel_${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_dependencies(test_every_kernel_${name} test_every_kernel)
  add_dependencies(racecheck_programs test_every_kernel_${name})
endfunction()

add_variant(all_lanes ${fatbin_folder}
  "^attention_(sm90|narrow|mod)|(quantized|fp8)_sm90|gated_(quantized|fp8)"
  -DCOVEY_ALL_LANES_ARRIVE)
add_variant(planted_race ${CMAKE_CURRENT_BINARY_DIR}/all_lanes "^attention_sm90_bf16"
  -DCOVEY_ALL_LANES_ARRIVE -include ${CMAKE_CURRENT_SOURCE_DIR}/planted_race.cuh)
add_dependencies(test_every_kernel_planted_race test_every_kernel_all_lanes)
