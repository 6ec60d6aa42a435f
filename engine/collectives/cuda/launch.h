#pragma once

// What the CUDA module offers to kernels.cc. The library can't link to the module, since that is optional.

#include "crossdock/api.h"
#include "engine/collectives/blocks.h"

namespace crossdock::collectives {

/// Each function needs the stream's GPU to be current, and throws std::runtime_error on failure.
struct Launchers {
  void (*copy)(const Blocks& blocks, const Targets& targets, void* stream);
  void (*reduce)(const Blocks& blocks, Reduction reduction, char* result, void* stream);
  void (*synchronize)(void* stream);
};

extern "C" CROSSDOCK_API const Launchers* crossdock_collective_launchers();

}  // namespace crossdock::collectives
