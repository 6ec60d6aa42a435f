#pragma once

// The interface between the launcher and the kernels.

#include <cuda.h>

#include <cstdint>
#include <span>

#include "engine/device/atomic.h"

namespace crossdock::cuda {

/// A Pattern, as it is stored in a copy's table. `ids`, `marks` and `axes` are offsets in words from the table's start,
/// and 0 means that the pattern has none.
struct TablePattern {
  std::uint64_t start;
  std::uint64_t base;
  std::uint64_t size;
  std::uint64_t stride;
  std::uint32_t count;
  std::uint32_t ids;
  std::uint32_t marks;
  std::uint16_t narrow_ids;  ///< 1 if the ids are 32 bits wide, which halves the upload.
  std::uint16_t depth;
  std::uint32_t axes;
  std::uint32_t skipped;
};

/// The copy kernel's argument. The table holds the source's patterns, then the target's, then their ids, marks and
/// axes.
struct CopyPlan {
  static constexpr unsigned kInlineWords = 120;

  const std::uint64_t* table;  ///< In GPU memory. Null if the whole table fits in `inline_table`.
  std::uint64_t nbytes;
  std::uint32_t source_patterns;
  std::uint32_t target_patterns;
  std::uint32_t tile_bytes;       ///< How many bytes one warp copies at a time.
  std::uint32_t patterns_inline;  ///< 1 if the patterns are in `inline_table`, even if the ids are not.
  /// If the runs are small, each lane of a warp locates one "cell" of this many bytes. It is a power of two that
  /// divides the runs' sizes. For other copies it is 0.
  std::uint32_t cell_bytes;
  std::uint64_t inline_table[kInlineWords];
};

/// These need a current context, and throw if they fail.
void load_kernels();
void launch_copy(const CopyPlan& plan, unsigned sms, CUstream stream);
void launch_atomic(const Atomic& atomic, std::uint64_t address, std::uint64_t* old_word, CUstream stream);

/// For these, a plan has only its source: the memory that is compressed, or decompressed into. `counter` is a zero in
/// GPU memory. `damaged` is set to 1 if a block is damaged.
void load_compression_kernels();
void launch_compress(const CopyPlan& plan, std::span<char> frame, unsigned* counter, unsigned sms, CUstream stream);
void launch_decompress(const CopyPlan& plan, const char* frame, std::uint64_t* damaged, unsigned sms, CUstream stream);

}  // namespace crossdock::cuda
