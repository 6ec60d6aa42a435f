#pragma once

#include <cstdint>
#include <memory>

#include "crossdock/memory.h"
#include "engine/device/gpu.h"
#include "engine/os/fd.h"

namespace crossdock {

/// Never reused by one endpoint. Memory that can't be mapped has one id for each kind, and absolute addresses.
enum class BufferId : std::uint64_t { ordinary_host = 0, ordinary_pinned = 1, first_mappable = 2 };

/// Memory as it is registered and as peers map it: one allocation, which may hold many regions. Immutable.
struct Buffer {
  BufferId id = BufferId::ordinary_host;
  std::uint64_t base = 0;
  std::uint64_t size = 0;
  Place place;
  std::shared_ptr<void> storage;  ///< If the engine allocated it.
  const os::Fd* file = nullptr;   ///< For shared host memory; `storage` owns it.
  GpuRange range;                 ///< For GPU memory.

  bool mappable() const { return id >= BufferId::first_mappable; }
  /// What a peer's offsets count from.
  std::uint64_t origin() const { return mappable() ? base : 0; }
};

/// Zeroed memory that local peers can map. The id is left to the cache.
Buffer allocate_buffer(std::uint64_t nbytes, Place place);

}  // namespace crossdock
