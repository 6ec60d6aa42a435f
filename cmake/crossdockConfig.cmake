# Defines the target crossdock::crossdock.

include("${CMAKE_CURRENT_LIST_DIR}/crossdockTargets.cmake")
