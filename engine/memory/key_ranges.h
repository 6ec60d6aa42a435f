#pragma once

// Which memory a peer's NIC key covers, and whether it can write there. Used under the export table's lock.

#include <array>
#include <deque>
#include <map>
#include <memory>

#include "engine/memory/buffer.h"

namespace crossdock {

/// Part of a buffer, as NICs register it for peers.
struct KeyRange {
  std::uint64_t base = 0;
  std::uint64_t size = 0;
  /// The part as a buffer of its own, writable by peers and not. Each is made at first need.
  std::array<std::shared_ptr<const Buffer>, 2> buffers;
};

/// The ranges of one buffer. A GPU's buffer is a whole allocation, which holds other tensors too.
class KeyRanges {
 public:
  /// How many ranges of bare tensors are remembered.
  static constexpr std::size_t kMaxBorrowed = 4096;

  /// The range lasts as long as the result does.
  std::shared_ptr<KeyRange> add_registered(std::uint64_t base, std::uint64_t size);
  /// That of a registered region round these bytes, or else exactly theirs.
  std::shared_ptr<KeyRange> borrow(std::uint64_t base, std::uint64_t size);

 private:
  std::shared_ptr<KeyRange> registered_round(std::uint64_t base, std::uint64_t size);

  std::multimap<std::uint64_t, std::weak_ptr<KeyRange>> registered_;
  std::size_t registered_after_sweep_ = 0;
  using Borrowed = std::map<std::pair<std::uint64_t, std::uint64_t>, std::shared_ptr<KeyRange>>;
  Borrowed borrowed_;
  std::deque<Borrowed::iterator> borrowed_by_age_;
};

}  // namespace crossdock
