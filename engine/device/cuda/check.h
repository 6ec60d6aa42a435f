#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace crossdock {

inline void check(cudaError_t result, const char* doing) {
  if (result == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("cannot ") + doing + ": " + cudaGetErrorString(result));
}

}  // namespace crossdock
