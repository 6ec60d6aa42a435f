# The shim that the tests preload into libfabric's users, and the bare loop that its benchmark compares with.

add_library(libfabric_shim MODULE tests/shims/libfabric.cc)
target_include_directories(libfabric_shim SYSTEM PRIVATE "${FABRIC_HEADERS}")
target_link_libraries(libfabric_shim PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(libfabric_shim PROPERTIES PREFIX "")
