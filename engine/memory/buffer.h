#pragma once

#include <cstdint>
#include <memory>

#include "crossdock/memory.h"
#include "engine/device/gpu.h"
#include "engine/os/fd.h"

namespace crossdock {

/// Never reused by one endpoint. A holder that needs no handle or key for ordinary memory is told only its kind.
enum class BufferId : std::uint64_t { any_host = 0, any_pinned = 1, first_named = 2 };

class KeyRanges;
struct Registrations;

/// Memory as it is registered and as peers map it: one allocation, which may hold many regions. Immutable,
/// but for the notes at its end.
struct Buffer {
  BufferId id{};
  std::uint64_t base = 0;
  std::uint64_t size = 0;
  Place place;
  std::shared_ptr<void> storage;  ///< If the engine allocated it.
  const os::Fd* file = nullptr;   ///< For shared host memory; `storage` owns it.
  GpuRange range;                 ///< For GPU memory.
  bool read_only = false;         ///< Only ordinary host memory ever is.
  bool peers_read_only = false;   ///< Its keys allow no remote write.

  /// Whether a holder has been told its id. Set under the export table's lock, by one of its users.
  mutable bool named = false;
  /// With the NICs. They end with it. The Registrar guards this.
  mutable std::shared_ptr<Registrations> registrations;
  /// Guarded by the export table's lock.
  mutable std::shared_ptr<KeyRanges> key_ranges;

  bool mappable() const { return place.on_gpu() || file; }
  /// What a peer's offsets count from.
  std::uint64_t origin() const {
    if (place.on_gpu()) return range.base;
    return file ? base : 0;
  }
};

/// Zeroed memory that local peers can map. The id is left to the cache.
Buffer allocate_buffer(std::uint64_t nbytes, Place place);

}  // namespace crossdock
