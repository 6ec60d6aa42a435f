#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "crossdock/memory.h"

namespace crossdock::ep {

/// Hands out ranges of memory that peers have mapped. Thread-safe.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  explicit Pool(Memory memory);

  /// The range is free again when the last copy of the result's keeper is dropped.
  std::optional<Memory> take(std::uint64_t nbytes);
  /// The longest free range, for rows that are yet to be counted; perhaps an empty one.
  Memory take_longest();
  /// Frees all but the start of what `take_longest` gave.
  void shorten(Memory& taken, std::uint64_t nbytes);
  bool holds(const void* data) const;

 private:
  Memory lend(std::uint64_t offset, std::uint64_t nbytes);
  void release(std::uint64_t offset, std::uint64_t nbytes);

  const Memory memory_;
  std::mutex mutex_;
  std::map<std::uint64_t, std::uint64_t> free_;  ///< Lengths, by offset.
};

}  // namespace crossdock::ep
