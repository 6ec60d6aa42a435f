#pragma once

// Waits for a GEMM on another stream, which counts up a signal for each block of an expert's rows as it stores them.

#include "engine/ep/protocol/shape.h"

namespace crossdock::ep {

struct ResultWait {
  std::uint32_t* signals;  ///< Indexed by expert and block. A block is complete once its signal is `threshold`.
  std::uint32_t threshold;
  const int* counts;  ///< The valid rows of each expert's slab. Blocks beyond those get no signal.
  std::int64_t experts;
  std::int64_t slab_rows;
  std::int64_t block_rows;
  u64 timeout_ns;
  int* timed_out;  ///< Host memory, which gets 1 if the time runs out.

  // A kernel can't keep the combine behind it from running, so it fills the blocks that are late with NaN.
  char* results;
  std::int64_t slab_stride;
  std::int64_t row_stride;
  std::int64_t row_bytes;

  CROSSDOCK_HOST_DEVICE std::int64_t slab_blocks() const { return (slab_rows + block_rows - 1) / block_rows; }
  CROSSDOCK_HOST_DEVICE std::int64_t blocks() const { return experts * slab_blocks(); }
  CROSSDOCK_HOST_DEVICE std::int64_t first_row(std::int64_t block) const { return block % slab_blocks() * block_rows; }
  /// The end of the block's valid rows. The block has none unless this is beyond its first row.
  CROSSDOCK_HOST_DEVICE std::int64_t end_row(std::int64_t block) const {
    const std::int64_t count = counts[block / slab_blocks()];
    const std::int64_t end = first_row(block) + block_rows < slab_rows ? first_row(block) + block_rows : slab_rows;
    return count < end ? count : end;
  }
};

}  // namespace crossdock::ep
