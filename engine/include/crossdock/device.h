#pragma once

// The calls by which a kernel moves data to its peers. See docs/device-api.md.
//
// They compile for a GPU under nvcc, and for the CPU's threads under any compiler. They need no library.

#include "crossdock/device_protocol.h"

namespace crossdock::device {

/// What `DeviceChannel::handle` returns. Pass it to a kernel by value.
struct Handle {
  void* state = nullptr;
};

// Each call takes the group of threads that make it together. All of them must pass the same arguments, and all get the
// same result. The result is false if this call or an earlier one has failed, and `DeviceChannel::check` then says why.

struct Thread {
  CROSSDOCK_HOST_DEVICE static unsigned rank() { return 0; }
  CROSSDOCK_HOST_DEVICE static unsigned size() { return 1; }
  /// A barrier that orders the group's memory accesses. Returns whether every thread passed true.
  CROSSDOCK_HOST_DEVICE static bool all(bool vote) { return vote; }
};

#ifdef __CUDACC__
struct Block {
  __device__ static unsigned rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
  __device__ static unsigned size() { return blockDim.x * blockDim.y * blockDim.z; }
  __device__ static bool all(bool vote) { return __syncthreads_and(vote) != 0; }
};

/// The last warp of a block may have fewer than 32 threads.
struct Warp {
  __device__ static unsigned rank() { return Block::rank() % 32; }
  __device__ static unsigned size() { return min(32U, Block::size() - Block::rank() / 32 * 32); }
  __device__ static bool all(bool vote) {
    const unsigned lanes = ~0U >> (32 - size());
    __syncwarp(lanes);
    return __all_sync(lanes, vote) != 0;
  }
};
#endif

/// Sends bytes of the channel's buffer to a peer. Leave them unchanged until `flush` has returned true.
CROSSDOCK_FOR_GROUP bool put(const Group& group, Handle handle, u64 peer, u64 source_offset, u64 target_offset,
                             u64 nbytes) {
  return protocol::put(group, handle.state, {peer, source_offset, target_offset, nbytes, false, 0, 0});
}

/// As `put`, and then adds to one of the peer's signals. By then, the peer sees these bytes and those of the group's
/// earlier puts.
CROSSDOCK_FOR_GROUP bool put_signal(const Group& group, Handle handle, u64 peer, u64 source_offset, u64 target_offset,
                                    u64 nbytes, u64 signal, u64 add = 1) {
  return protocol::put(group, handle.state, {peer, source_offset, target_offset, nbytes, true, signal, add});
}

/// Waits until one of this channel's signals is at least `value`. The deadline is on the clock of `now()`. The default
/// is the channel's timeout from now.
CROSSDOCK_FOR_GROUP bool wait(const Group& group, Handle handle, u64 signal, u64 value, u64 deadline = 0) {
  return group.all(group.rank() != 0 || protocol::wait(handle.state, signal, value, deadline));
}

/// Waits until the group's earlier puts have read their bytes and raised their signals.
CROSSDOCK_FOR_GROUP bool flush(const Group& group, Handle handle, u64 deadline = 0) {
  group.all(true);
  return group.all(group.rank() != 0 || protocol::flush(handle.state, deadline));
}

}  // namespace crossdock::device
