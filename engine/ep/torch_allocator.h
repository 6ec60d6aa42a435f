#pragma once

// Lets torch's caching allocator keep track of a GPU pool that it did not allocate. See python/crossdock/ep/_pool.py.

#include <cstddef>

#include "crossdock/api.h"

namespace crossdock::ep {

/// Returns a cudaStream_t on which no work is ever queued. Each device has one, which lasts as long as the process.
CROSSDOCK_API void* idle_stream(int device);

/// Sets the address that `crossdock_allocate_segment` returns on this thread from now on.
CROSSDOCK_API void set_next_segment(void* address);

/// The two functions of a `torch.cuda.CUDAPluggableAllocator`. The group owns the memory, so neither calls CUDA.
extern "C" CROSSDOCK_API void* crossdock_allocate_segment(std::size_t size, int device, void* stream);
extern "C" CROSSDOCK_API void crossdock_free_segment(void* address, std::size_t size, int device, void* stream);

}  // namespace crossdock::ep
