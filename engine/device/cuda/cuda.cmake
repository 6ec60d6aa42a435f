# Builds libcrossdock_cuda.so, which the engine loads at run time if the machine has a driver.
# CUDAARCHS=90, or any value of CMAKE_CUDA_ARCHITECTURES, makes a quick build for one GPU.

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "nvcc was not found: building without GPU support")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-arch OUTPUT_VARIABLE known)
  foreach(architecture 80 90 100 120)
    if(known MATCHES "compute_${architecture}\n")
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
    endif()
  endforeach()
  # PTX serves the GPUs in between, and later ones.
  list(APPEND CMAKE_CUDA_ARCHITECTURES 80-virtual)
endif()

enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
if(CUDAToolkit_VERSION VERSION_LESS 12.3)
  message(WARNING "GPU support needs CUDA 12.3 or later, and this is ${CUDAToolkit_VERSION}: building without it")
  return()
endif()

file(GLOB cuda_sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/*.cc" "${CMAKE_CURRENT_LIST_DIR}/*.cu"
     "${PROJECT_SOURCE_DIR}/engine/ep/cuda/*.cu" "${PROJECT_SOURCE_DIR}/engine/collectives/cuda/*.cu")
add_library(crossdock_cuda MODULE ${cuda_sources})
set_target_properties(crossdock_cuda PROPERTIES CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
# CUDA_STANDARD can't ask nvcc for C++20 before CMake 3.25.2.
target_compile_options(crossdock_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>")
target_link_libraries(crossdock_cuda PRIVATE fmt CUDA::cudart_static ${CMAKE_DL_LIBS})
# The module's copy of the CUDA runtime must not be mistaken for torch's.
target_link_options(crossdock_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
install(TARGETS crossdock_cuda LIBRARY DESTINATION "${library_folder}")
