cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES C)

find_package(covey ${WANTED_VERSION} REQUIRED)
foreach(library covey covey_static)
  add_executable(with_${library} main.c)
  target_link_libraries(with_${library} PRIVATE covey::${library})
endforeach()
