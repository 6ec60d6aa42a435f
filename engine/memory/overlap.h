#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "crossdock/layout.h"

namespace crossdock {

/// Some bytes of a layout, by their position in it.
struct ByteRange {
  std::uint64_t offset = 0;
  std::uint64_t length = 0;

  bool operator==(const ByteRange&) const = default;
};

/// For each address that the layout names more than once, the last of its bytes that names it, in order. Tags are
/// ignored. Returns nothing if it would have to look at more than about `max_runs` runs one by one.
///
/// Blocks with distinct ids are told apart by their ids alone, however many runs their grids have.
std::optional<std::vector<ByteRange>> last_repeats(const Layout& layout, std::uint64_t max_runs);

}  // namespace crossdock
