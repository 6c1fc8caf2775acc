# Runs COMMAND, which makes FATBIN, and keeps ptxas's report beside it. ptxas only mentions spills,
# arrays in local memory, serialised wgmma and ignored setmaxnreg; with STRICT they fail the build.
# FRAMES lists the sizes of the stack frames that are meant.
execute_process(COMMAND ${COMMAND} RESULT_VARIABLE failed OUTPUT_VARIABLE report ERROR_VARIABLE report)
file(WRITE ${FATBIN}.txt "${report}")
if(failed)
  message(FATAL_ERROR "${report}")
endif()

string(REPLACE "," "|" frames ${FRAMES})
string(REGEX REPLACE " (${frames}) bytes stack frame" "" report "${report}")
if(report MATCHES "[1-9][0-9]* bytes (spill|stack frame)|Performance Loss|\\(C75[0-9][0-9]\\)")
  set(finding "ptxas reports '${CMAKE_MATCH_0}', which makes a kernel slow. See ${FATBIN}.txt")
  if(STRICT)
    file(REMOVE ${FATBIN})
    message(FATAL_ERROR "${finding}")
  endif()
  message(WARNING "${finding}")
endif()
