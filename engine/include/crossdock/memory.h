#pragma once

// Describes this process's memory to the engine.

#include <compare>
#include <cstdint>
#include <memory>
#include <string>

namespace crossdock {

/// Ordinary host memory, pinned host memory or GPU memory. The values travel on the wire.
enum class MemoryKind : std::uint8_t { host = 0, pinned = 1, cuda = 2 };

/// Where memory is.
struct Place {
  MemoryKind kind = MemoryKind::host;
  int device = 0;  ///< This process's index of the GPU; 0 for other kinds.

  bool on_gpu() const { return kind == MemoryKind::cuda; }
  std::string name() const {
    if (on_gpu()) return "cuda:" + std::to_string(device);
    return kind == MemoryKind::pinned ? "pinned" : "cpu";
  }
  auto operator<=>(const Place&) const = default;
};

/// A contiguous range of this process's memory.
struct Memory {
  void* data = nullptr;
  std::uint64_t nbytes = 0;
  Place place;
  bool read_only = false;
  /// The engine holds this pointer for as long as it may touch the bytes. The engine may drop it on any thread, and
  /// under its own locks, so the deleter must not block or call the engine.
  std::shared_ptr<void> keeper;
};

}  // namespace crossdock
