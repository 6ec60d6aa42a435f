#pragma once

// Address ranges, and an index that finds the ones that overlap.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <map>
#include <vector>

#include "bindings/nixl/abi.h"

namespace crossdock::nixl {

/// A range of memory, in NIXL's terms.
struct Range {
  Segment segment = Segment::dram;
  std::uint64_t device = 0;
  std::uint64_t base = 0;
  std::uint64_t length = 0;

  bool covers(const Range& other) const {
    return segment == other.segment && device == other.device && base <= other.base && other.length <= length &&
           other.base - base <= length - other.length;
  }
  auto operator<=>(const Range&) const = default;
};

/// Finds the ids of the ranges that overlap a given range, without looking at all of them.
class RangeIndex {
 public:
  void add(const Range& range, std::uint64_t id) { lengths_.emplace(key_of(range, id), range.length); }
  void remove(const Range& range, std::uint64_t id) { lengths_.erase(key_of(range, id)); }
  bool empty() const { return lengths_.empty(); }

  std::vector<std::uint64_t> overlapping(const Range& range) const {
    std::vector<std::uint64_t> ids;
    for (int width = 1; width < std::numeric_limits<std::uint64_t>::digits; ++width) {
      const std::uint64_t lowest = range.base - std::min(range.base, std::uint64_t{1} << width);
      const Key end{range.segment, range.device, width, range.base + range.length, 0};
      for (auto at = lengths_.lower_bound({range.segment, range.device, width, lowest, 0});
           at != lengths_.end() && at->first < end; ++at) {
        if (at->first.base + at->second > range.base) ids.push_back(at->first.id);
      }
    }
    return ids;
  }

 private:
  /// Ranges are sorted first by the bit width of their length. Within one width, a range that contains an address can
  /// start only so far below that address.
  struct Key {
    Segment segment;
    std::uint64_t device;
    int width;
    std::uint64_t base;
    std::uint64_t id;

    auto operator<=>(const Key&) const = default;
  };

  static Key key_of(const Range& range, std::uint64_t id) {
    const int width = std::numeric_limits<std::uint64_t>::digits - std::countl_zero(range.length);
    return {range.segment, range.device, width, range.base, id};
  }

  std::map<Key, std::uint64_t> lengths_;
};

}  // namespace crossdock::nixl
