#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/os/mapping.h"

namespace crossdock {

/// Pinned chunks that carry GPU data to and from host transports. Thread-safe.
class Staging {
 public:
  static constexpr std::uint64_t kChunkBytes = 2 << 20;

  /// Each way has chunks of its own, or two peers that both send could fill up and never receive.
  enum class Way : std::uint8_t { out, in };

  struct Return {
    Staging* staging;
    Way way;
    void operator()(char* chunk) const;
  };
  using Chunk = std::unique_ptr<char, Return>;

  explicit Staging(std::uint64_t bytes) : bytes_(bytes / (2 * kChunkBytes) * 2 * kChunkBytes) {}

  /// Pins the memory, the first time.
  void prepare(int device);
  /// Null if none is free.
  Chunk take(Way way);
  /// Frees the memory. No chunk may be out.
  void clear();

 private:
  std::uint64_t bytes_;
  std::mutex mutex_;
  std::unique_ptr<os::Mapping> memory_;
  std::shared_ptr<void> pin_;
  std::array<std::vector<char*>, 2> free_;
};

}  // namespace crossdock
