#pragma once

// Runs the kernels of torch.distributed's collectives on a stream of a GPU. The caller has checked all addresses.

#include "crossdock/api.h"
#include "engine/collectives/blocks.h"

namespace crossdock::collectives {

/// A cudaStream_t and its GPU.
struct Stream {
  void* handle = nullptr;
  int device = 0;
  bool is_awaited = false;  ///< Whether a call returns only once the stream has run its kernel.
};

CROSSDOCK_API void copy(const Blocks& blocks, const Targets& targets, Stream stream);
/// `result` may be one of the blocks, and otherwise overlaps none.
CROSSDOCK_API void reduce(const Blocks& blocks, Reduction reduction, char* result, Stream stream);

}  // namespace crossdock::collectives
