# The C++ tests that run under the CUDA shim. They are a program of their own, because the shim replaces dlsym, and shows
# the engine a second GPU. They skip where there is no GPU.

file(GLOB gpu_test_sources CONFIGURE_DEPENDS tests/gpu/*.cc tests/gpu/*.cu)
add_executable(gpu_tests ${gpu_test_sources} tests/engine/support/child_process.cc tests/engine/support/faulty_fabric.cc)
set_target_properties(gpu_tests PROPERTIES CUDA_RUNTIME_LIBRARY Static)
target_link_libraries(gpu_tests PRIVATE engine CUDA::cudart_static GTest::gtest)
target_compile_options(gpu_tests PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O0>" "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>")
target_link_options(gpu_tests PRIVATE LINKER:--export-dynamic-symbol=dlsym)
add_dependencies(gpu_tests crossdock_cuda)
