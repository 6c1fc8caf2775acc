# Defines covey::covey (shared) and covey::covey_static. Neither needs the CUDA toolkit.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/covey-targets.cmake")
