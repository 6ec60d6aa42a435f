#pragma once

// Buffers: the units in which memory is registered with NICs and mapped by peers.

#include <cstdint>
#include <memory>
#include <vector>

#include "crossdock/memory.h"
#include "engine/device/gpu.h"
#include "engine/os/fd.h"

namespace crossdock {

/// An endpoint never reuses a buffer's id. A holder that needs no handle or key for ordinary memory is given one of the
/// first two ids, which tell only the kind of memory.
enum class BufferId : std::uint64_t { any_host = 0, any_pinned = 1, first_named = 2 };

class KeyRanges;
struct Registrations;

/// One allocation, which may hold many regions. Only the `mutable` members change after the buffer is made.
struct Buffer {
  BufferId id{};
  std::uint64_t base = 0;
  std::uint64_t size = 0;
  Place place;
  std::shared_ptr<void> storage;  ///< Owns the memory, if the engine allocated it.
  const os::Fd* file = nullptr;   ///< The file of shared host memory. `storage` owns the file.
  GpuRange range;                 ///< What the driver reports of GPU memory.
  bool read_only = false;         ///< Only ordinary host memory can be read-only.
  bool peers_read_only = false;   ///< The buffer's NIC keys allow no remote write.

  /// Whether a holder has been told the buffer's id. A user of the buffer sets this under the export table's lock. It
  /// is read once the buffer has no users.
  mutable bool named = false;
  /// The buffer's registrations with each backend's NICs, which end with the buffer. BackendContext has their mutex.
  mutable std::vector<std::shared_ptr<Registrations>> registrations;
  /// The parts of the buffer that have NIC keys of their own. The export table's lock guards them.
  mutable std::shared_ptr<KeyRanges> key_ranges;

  bool mappable() const { return place.on_gpu() || file; }
  /// The address from which a peer's offsets into the buffer count.
  std::uint64_t origin() const {
    if (place.on_gpu()) return range.base;
    return file ? base : 0;
  }
};

/// Allocates zeroed memory that local peers can map. The registration cache gives the buffer its id later.
Buffer allocate_buffer(std::uint64_t nbytes, Place place);

}  // namespace crossdock
