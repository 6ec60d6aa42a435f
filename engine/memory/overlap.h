#pragma once

// Finds the bytes that a span names more than once. When a transfer's target does that, the last occurrence must win.

#include <cstdint>
#include <optional>
#include <vector>

#include "crossdock/layout.h"

namespace crossdock {

/// A range of a layout's bytes, given by position in the layout and not by address.
struct ByteRange {
  std::uint64_t offset = 0;
  std::uint64_t length = 0;

  bool operator==(const ByteRange&) const = default;
};

/// For each address that the layout names more than once, finds the last position that names it. Returns those
/// positions as sorted ranges. Tags are ignored. Returns nothing if more than about `max_runs` runs would have to be
/// examined one by one.
///
/// Blocks with distinct ids are told apart by their ids alone, however many runs their grids have.
std::optional<std::vector<ByteRange>> last_repeats(const Layout& layout, std::uint64_t max_runs);

}  // namespace crossdock
