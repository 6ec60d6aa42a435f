#pragma once

// What torch's caching allocator needs in order to keep track of a GPU pool that it has not allocated.

#include <cstddef>

#include "crossdock/api.h"

namespace crossdock::ep {

/// A cudaStream_t that no work is ever queued on. It is the same at each call, and lasts as long as the process.
CROSSDOCK_API void* idle_stream(int device);

/// What `crossdock_allocate_segment` returns on this thread from now on.
CROSSDOCK_API void set_next_segment(void* address);

/// The two functions of a `torch.cuda.CUDAPluggableAllocator`. The memory is the group's, so they only name it.
extern "C" CROSSDOCK_API void* crossdock_allocate_segment(std::size_t size, int device, void* stream);
extern "C" CROSSDOCK_API void crossdock_free_segment(void* address, std::size_t size, int device, void* stream);

}  // namespace crossdock::ep
