#pragma once

// A pool of pinned chunks, through which GPU data is copied for the transports that carry only host memory.

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/os/mapping.h"
#include "engine/os/once.h"

namespace crossdock {

/// Every call is thread-safe.
class Staging {
 public:
  static constexpr std::uint64_t kChunkBytes = 2 << 20;

  /// Each direction has its own chunks. Otherwise two peers that both send could use up their chunks, and never
  /// receive.
  enum class Direction : std::uint8_t { out, in };

  struct Return {
    Staging* staging;
    Direction direction;
    void operator()(char* chunk) const;
  };
  using Chunk = std::unique_ptr<char, Return>;

  explicit Staging(std::uint64_t bytes) : bytes_(bytes / (2 * kChunkBytes) * 2 * kChunkBytes) {}

  /// Allocates and pins the memory on the first call. The caller must hold no lock.
  void prepare(int device);
  /// Returns null if no chunk is free.
  Chunk take(Direction direction);
  /// Frees the memory for good. Every chunk must have been returned, and the caller must hold no lock.
  void clear();

 private:
  struct Pool {
    explicit Pool(std::uint64_t bytes) : memory(bytes) {}

    os::Mapping memory;
    std::shared_ptr<void> pin;
  };

  std::uint64_t bytes_;
  os::Once prepared_;
  std::mutex mutex_;
  std::unique_ptr<Pool> pool_;
  std::array<std::vector<char*>, 2> free_;
};

}  // namespace crossdock
