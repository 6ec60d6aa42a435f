#pragma once

// For the engine: layouts, which say where the bytes of a span are. A run is one contiguous range of bytes.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "crossdock/small_vector.h"

namespace crossdock {

/// A compact description of runs. A pattern is one of four things: a single run, blocks of one size, blocks that are
/// each a grid of runs, or segments of many sizes. No run is empty.
struct Pattern {
  std::uint64_t base = 0;
  std::uint64_t count = 1;  ///< The number of runs.
  std::uint64_t size = 0;   ///< The length of each run, unless there are marks.
  std::uint64_t stride = 0;
  const std::uint64_t* ids = nullptr;  ///< The blocks' ids. Null for a single run.
  /// For segments: `count + 1` running totals of the lengths, from any origin.
  const std::uint64_t* marks = nullptr;
  std::uint64_t low = 0;  ///< Every run lies in [low, high).
  std::uint64_t high = 0;
  std::uint64_t start = 0;              ///< How many bytes precede this pattern in its layout.
  std::uint32_t tag = 0;                ///< Which memory the addresses refer to; the layout's user gives it meaning.
  std::uint32_t depth = 0;              ///< How many axes a block's grid has.
  const std::uint64_t* axes = nullptr;  ///< The count and the stride of each axis, the fastest first.
  std::uint32_t cells = 1;              ///< The runs in a block: the product of the axes' counts.
  std::uint32_t skipped = 0;            ///< How many runs of the first block are left out.
  std::shared_ptr<const std::uint64_t[]> storage;  ///< Owns the ids, marks and axes.

  static Pattern run(std::uint64_t address, std::uint64_t length, std::uint32_t tag = 0) {
    return {.base = address, .size = length, .low = address, .high = address + length, .tag = tag};
  }

  std::uint64_t address(std::uint64_t index) const {
    if (!ids) return base;
    std::uint64_t found = base;
    index += skipped;
    for (const std::uint64_t* axis = axes; axis < axes + std::size_t{2} * depth; index /= axis[0], axis += 2) {
      found += index % axis[0] * axis[1];
    }
    return found + ids[index] * stride;
  }
  /// How many ids the pattern has.
  std::uint64_t blocks() const { return depth == 0 ? count : (skipped + count + cells - 1) / cells; }
  std::uint64_t length(std::uint64_t index) const { return marks ? marks[index + 1] - marks[index] : size; }
  std::uint64_t bytes_before(std::uint64_t index) const { return marks ? marks[index] - marks[0] : index * size; }
  std::uint64_t nbytes() const { return bytes_before(count); }

  /// Returns the index of the run that holds the pattern's byte number `offset`.
  std::uint64_t index_of(std::uint64_t offset) const {
    if (!marks) return offset < size ? 0 : offset / size;
    return static_cast<std::uint64_t>(std::upper_bound(marks, marks + count, marks[0] + offset) - marks) - 1;
  }

  /// Keeps only the runs from `first` up to, but not including, `last`.
  void keep(std::uint64_t first, std::uint64_t last) {
    count = last - first;
    if (marks) marks += first;
    ids += (skipped + first) / cells;
    skipped = static_cast<std::uint32_t>((skipped + first) % cells);
  }

  /// Moves every address. The arithmetic wraps, so a shift may be "negative".
  void shift(std::uint64_t by) {
    base += by;
    low += by;
    high += by;
  }
};

/// A sequence of bytes, as a list of patterns. Copies of a layout share their ids.
class Layout {
 public:
  Layout() = default;
  explicit Layout(Pattern pattern) { append(std::move(pattern)); }
  /// One run, which must not be empty.
  Layout(std::uint64_t address, std::uint64_t length, std::uint32_t tag)
      : patterns_(Pattern::run(address, length, tag)), nbytes_(length), runs_(1), blocks_(1) {}

  std::uint64_t nbytes() const { return nbytes_; }
  std::uint64_t runs() const { return runs_; }
  /// As `runs`, but a block that is a grid counts once. This measures what the layout costs to list.
  std::uint64_t blocks() const { return blocks_; }
  std::span<const Pattern> patterns() const { return {patterns_.data(), patterns_.size()}; }

  /// Returns the pattern that holds byte number `offset`, which must exist.
  const Pattern* find(std::uint64_t offset) const {
    const auto all = patterns();
    return &*(std::ranges::upper_bound(all, offset, {}, &Pattern::start) - 1);
  }

  void clear() {
    patterns_.clear();
    nbytes_ = runs_ = blocks_ = 0;
  }
  void append(Pattern pattern);
  void append_slice(const Layout& from, std::uint64_t offset, std::uint64_t length);
  Layout slice(std::uint64_t offset, std::uint64_t length) const;

  /// Appends the bytes of `outer` whose positions `inner` gives as its addresses. The new patterns take the tags of
  /// `outer`. If runs must be listed one by one, and this layout passes `max_blocks`, the method stops early and
  /// returns false.
  bool append_selection(const Layout& outer, const Pattern& inner, std::uint64_t max_blocks);

  /// Returns how many bytes, from `offset` on, fit within both limits.
  std::uint64_t fit(std::uint64_t offset, std::uint64_t max_bytes, std::uint64_t max_runs) const;
  /// As `fit`, but counts blocks. In a slice of the returned length, a partial run at either end may count as one more
  /// block.
  std::uint64_t fit_blocks(std::uint64_t offset, std::uint64_t max_bytes, std::uint64_t max_blocks) const;

 private:
  std::uint64_t fit(std::uint64_t offset, std::uint64_t max_bytes, std::uint64_t limit, bool by_blocks) const;
  void append_part(const Pattern& pattern, std::uint64_t from, std::uint64_t to);

  SmallVector<Pattern> patterns_;
  std::uint64_t nbytes_ = 0;
  std::uint64_t runs_ = 0;
  std::uint64_t blocks_ = 0;
};

}  // namespace crossdock
