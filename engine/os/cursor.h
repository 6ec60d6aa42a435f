#pragma once

// Iterates over the contiguous runs of a scatter-gather list.

#include <cstdint>

#include "crossdock/layout.h"

namespace crossdock {

/// The layout must outlive the cursor.
class Cursor {
 public:
  explicit Cursor(const Layout& layout, std::uint64_t offset = 0)
      : pattern_(layout.patterns().data() + layout.patterns().size()), end_(pattern_) {
    if (offset >= layout.nbytes()) return;
    pattern_ = layout.find(offset);
    index_ = pattern_->index_of(offset - pattern_->start);
    used_ = offset - pattern_->start - pattern_->bytes_before(index_);
    seek();
  }

  bool ended() const { return pattern_ == end_; }
  std::uint64_t address() const { return run_ + used_; }
  /// Returns how many bytes of the current run remain.
  std::uint64_t left() const { return pattern_->length(index_) - used_; }
  std::uint32_t tag() const { return pattern_->tag; }

  /// `bytes` is at most `left()`.
  void advance(std::uint64_t bytes) {
    used_ += bytes;
    if (used_ < pattern_->length(index_)) return;
    used_ = 0;
    if (++index_ == pattern_->count) {
      index_ = 0;
      if (++pattern_ != end_) seek();
    } else if (--row_left_ > 0) {
      run_ += pattern_->axes[1];
    } else {
      seek();
    }
  }

 private:
  // Seeking takes divisions, so `advance` seeks only once for each row of a grid.
  void seek() {
    run_ = pattern_->address(index_);
    row_left_ = pattern_->depth == 0 ? 1 : pattern_->axes[0] - (pattern_->skipped + index_) % pattern_->axes[0];
  }

  const Pattern* pattern_;
  const Pattern* end_;
  std::uint64_t index_ = 0;
  std::uint64_t used_ = 0;
  std::uint64_t run_ = 0;  ///< The address at which the current run starts.
  std::uint64_t row_left_ = 0;
};

}  // namespace crossdock
