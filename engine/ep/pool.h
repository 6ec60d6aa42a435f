#pragma once

// A first-fit allocator for the part of the arena in which peers store and read rows in place.

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "crossdock/memory.h"

namespace crossdock::ep {

/// Thread-safe. On a GPU the caller takes the whole pool at once, and torch's allocator manages it.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  explicit Pool(Memory memory);

  /// The range becomes free again when the last copy of the result is destroyed.
  std::optional<Memory> take(std::uint64_t nbytes);
  /// Takes the largest free range, for rows that have yet to be counted. The result is empty if nothing is free.
  Memory take_largest();
  /// Frees all but the first `nbytes` of what `take_largest` returned.
  void shrink(Memory& taken, std::uint64_t nbytes);
  bool contains(const void* data) const;

 private:
  Memory take_range(std::uint64_t offset, std::uint64_t nbytes);
  void release(std::uint64_t offset, std::uint64_t nbytes);

  const Memory memory_;
  std::mutex mutex_;
  std::map<std::uint64_t, std::uint64_t> free_;  ///< The length of each free range, by its offset.
};

}  // namespace crossdock::ep
