#pragma once

// Finds a byte of a scatter-gather list, for the kernels.

#include <cstdint>

#include "engine/device/cuda/kernels.h"

namespace crossdock::cuda {

/// A run of contiguous bytes, from some position to the run's end.
struct Run {
  char* address;
  std::uint64_t length;
};

/// Returns the last index below `count` whose key is at most `value`.
template <class Key>
__device__ std::uint32_t last_at_most(std::uint32_t count, std::uint64_t value, Key key) {
  std::uint32_t low = 0;
  for (std::uint32_t high = count; high - low > 1;) {
    const std::uint32_t middle = (low + high) / 2;
    (key(middle) <= value ? low : high) = middle;
  }
  return low;
}

/// Finds byte number `position` of one side of the copy.
__device__ inline Run locate(const std::uint64_t* table, const TablePattern* patterns, std::uint32_t count,
                             std::uint64_t position) {
  const TablePattern& pattern =
      patterns[last_at_most(count, position, [&](std::uint32_t at) { return patterns[at].start; })];
  std::uint64_t inside = position - pattern.start;
  std::uint64_t address = pattern.base;
  std::uint64_t length = pattern.size;
  if (pattern.ids != 0) {
    std::uint64_t index;
    if (pattern.marks != 0) {
      const std::uint64_t* marks = table + pattern.marks;
      inside += marks[0];
      index = last_at_most(pattern.count, inside, [&](std::uint32_t at) { return marks[at]; });
      inside -= marks[index];
      length = marks[index + 1] - marks[index];
    } else {
      index = inside / length;
      inside -= index * length;
    }
    if (pattern.depth != 0) {
      auto run = static_cast<std::uint32_t>(index) + pattern.skipped;
      for (const std::uint64_t *axis = table + pattern.axes, *end = axis + 2 * pattern.depth; axis < end; axis += 2) {
        const auto points = static_cast<std::uint32_t>(axis[0]);
        address += run % points * axis[1];
        run /= points;
      }
      index = run;
    }
    const std::uint64_t* ids = table + pattern.ids;
    address +=
        (pattern.narrow_ids != 0 ? reinterpret_cast<const std::uint32_t*>(ids)[index] : ids[index]) * pattern.stride;
  }
  return {reinterpret_cast<char*>(address + inside), length - inside};
}

}  // namespace crossdock::cuda
