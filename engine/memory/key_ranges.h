#pragma once

// Decides which bytes a peer's NIC key covers, and whether the key can write them. A key should reach no more than the
// ticket's own tensor or region. All of this is used under the export table's lock.

#include <array>
#include <deque>
#include <map>
#include <memory>

#include "engine/memory/buffer.h"
#include "engine/os/sweep.h"

namespace crossdock {

/// A part of a buffer that NICs register separately for peers.
struct KeyRange {
  std::uint64_t base = 0;
  std::uint64_t size = 0;
  /// The part as a buffer of its own: first one that peers can write, then one that they can't. Each is made when it is
  /// first needed.
  std::array<std::shared_ptr<const Buffer>, 2> buffers;
};

/// The key ranges of one buffer. A GPU's buffer is a whole allocation, which may hold other tensors too.
class KeyRanges {
 public:
  /// How many ranges of bare tensors are remembered.
  static constexpr std::size_t kMaxBorrowed = 4096;

  /// Adds the range of a registered region. The range is remembered for as long as the result lives.
  std::shared_ptr<KeyRange> add_registered(std::uint64_t base, std::uint64_t size);
  /// Returns the range for a bare tensor: that of a registered region which contains the bytes, or else exactly those
  /// bytes.
  std::shared_ptr<KeyRange> borrow(std::uint64_t base, std::uint64_t size);

 private:
  std::shared_ptr<KeyRange> find_enclosing(std::uint64_t base, std::uint64_t size);

  std::multimap<std::uint64_t, std::weak_ptr<KeyRange>> registered_;
  AmortizedSweep sweep_;
  using Borrowed = std::map<std::pair<std::uint64_t, std::uint64_t>, std::shared_ptr<KeyRange>>;
  Borrowed borrowed_;
  std::deque<Borrowed::iterator> borrowed_by_age_;
};

}  // namespace crossdock
