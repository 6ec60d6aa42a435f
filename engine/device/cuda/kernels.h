#pragma once

#include <cuda.h>

#include <cstdint>

#include "engine/device/atomic.h"

namespace crossdock::cuda {

/// A Pattern in a copy's table. `ids`, `marks` and `axes` count words from the table's start; 0 is none.
struct TablePattern {
  std::uint64_t start;
  std::uint64_t base;
  std::uint64_t size;
  std::uint64_t stride;
  std::uint32_t count;
  std::uint32_t ids;
  std::uint32_t marks;
  std::uint16_t narrow_ids;  ///< 1 if they are 32 bits wide, which halves the upload.
  std::uint16_t depth;
  std::uint32_t axes;
  std::uint32_t skipped;
};

/// The table holds the source's patterns, then the target's, then their ids, marks and axes.
struct CopyPlan {
  static constexpr unsigned kInlineWords = 120;

  const std::uint64_t* table;  ///< On the GPU; null if it is small enough to be below.
  std::uint64_t nbytes;
  std::uint32_t source_patterns;
  std::uint32_t target_patterns;
  std::uint32_t tile_bytes;       ///< One warp's share.
  std::uint32_t patterns_inline;  ///< 1 if they are below, whether or not the rest is.
  std::uint32_t cell_bytes;  ///< For small runs: a power of two that most of their sizes are multiples of. Otherwise 0.
  std::uint64_t inline_table[kInlineWords];
};

/// These need a current context, and throw if they fail.
void load_kernels();
void launch_copy(const CopyPlan& plan, unsigned sms, CUstream stream);
void launch_atomic(const Atomic& atomic, std::uint64_t address, std::uint64_t* old_word, CUstream stream);

}  // namespace crossdock::cuda
