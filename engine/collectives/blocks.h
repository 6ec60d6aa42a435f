#pragma once

// Describes how a collective makes its output from the ranks' blocks. A block is the data that one rank contributes.

#include <cstdint>

namespace crossdock::collectives {

inline constexpr unsigned kMaxBlocks = 8;

/// Blocks of one size, in rank order.
struct Blocks {
  const char* data[kMaxBlocks] = {};
  unsigned count = 0;
  std::uint64_t nbytes = 0;
};

/// Where each block is copied to. No target overlaps a block, or another target.
struct Targets {
  char* data[kMaxBlocks] = {};
};

enum class Dtype : std::uint8_t { uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64 };
enum class Op : std::uint8_t { sum, avg, product, min, max, band, bor, bxor };

/// Each step of a reduction rounds to the dtype. A sum whose partial result overflows is made again in float64, but a
/// product is not. Only floats have `avg`, and only integers have the bitwise ops.
struct Reduction {
  Dtype dtype = Dtype::uint8;
  Op op = Op::sum;
};

}  // namespace crossdock::collectives
