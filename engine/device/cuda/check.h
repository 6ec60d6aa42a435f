#pragma once

// Error handling for the CUDA runtime, which only the .cu files call. driver.h has the same for the driver API.

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace crossdock {

/// Unless the call succeeded, clears the thread's CUDA error and throws "cannot <doing>: ...".
inline void check(cudaError_t result, const char* doing) {
  if (result == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("cannot ") + doing + ": " + cudaGetErrorString(result));
}

}  // namespace crossdock
