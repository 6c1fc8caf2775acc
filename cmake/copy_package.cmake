# Makes the Python files under TO the same as those under FROM.
file(GLOB_RECURSE copies RELATIVE ${TO} ${TO}/*.py)
foreach(copy IN LISTS copies)
  if(NOT EXISTS ${FROM}/${copy})
    file(REMOVE ${TO}/${copy})
  endif()
endforeach()
file(COPY ${FROM}/ DESTINATION ${TO} PATTERN __pycache__ EXCLUDE)
