#pragma once

// The format of a compressed slice, which the CPU's code and the GPU's kernels share. docs/internals/protocol.md
// describes it.
//
// The codec is told no dtype. It splits each 32-bit word into two 16-bit halves, and codes the eight bits below each
// half's sign. Those are the exponent of a bf16 value or of an fp32 value's upper half, and hold that of an fp16 value.

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define CROSSDOCK_CODEC_INLINE __host__ __device__ __forceinline__
#else
// Only code that is inlined is compiled for each kind of x86-64, as its caller is.
#define CROSSDOCK_CODEC_INLINE [[gnu::always_inline]] inline
#endif

namespace crossdock::compression {

/// A block's words form a matrix. A bit plane has a byte for each column, with a bit for each row.
inline constexpr unsigned kRows = 8;
inline constexpr unsigned kColumns = 128;
inline constexpr unsigned kBlockWords = kRows * kColumns;
inline constexpr unsigned kBlockBytes = 4 * kBlockWords;
/// Every part of a frame starts at a multiple of this.
inline constexpr unsigned kAlignment = 8;
/// Exponents with a code of this width are stored as they are.
inline constexpr unsigned kPlainBits = 8;

/// How the lower or the upper halves of one block's words are stored. An exponent's code is its distance from `base`,
/// modulo 256. The code of all ones is an escape, which stands for the next byte in a list of exponents.
struct HalfCode {
  std::uint8_t bits;
  std::uint8_t base;
  std::uint16_t escapes;

  CROSSDOCK_CODEC_INLINE unsigned escape_code() const { return (1U << bits) - 1; }
  /// The signs and mantissas come first, then the bit planes, and then the escaped exponents.
  CROSSDOCK_CODEC_INLINE static unsigned plane_offset(unsigned bit) { return kBlockWords + bit * kColumns; }
  CROSSDOCK_CODEC_INLINE unsigned escapes_offset() const { return plane_offset(bits); }
  CROSSDOCK_CODEC_INLINE unsigned nbytes() const {
    return escapes_offset() + (escapes + kAlignment - 1) / kAlignment * kAlignment;
  }
};

/// A frame starts with its index, which has one entry for each block. The blocks follow, in any order.
struct alignas(16) BlockEntry {
  std::uint32_t offset;    ///< From the start of the frame.
  std::uint32_t checksum;  ///< Of the words that the block decodes to.
  HalfCode halves[2];

  CROSSDOCK_CODEC_INLINE unsigned nbytes() const { return halves[0].nbytes() + halves[1].nbytes(); }
};

/// The last block is filled up with zeros.
CROSSDOCK_CODEC_INLINE std::uint64_t blocks_in(std::uint64_t nbytes) {
  return (nbytes + kBlockBytes - 1) / kBlockBytes;
}
CROSSDOCK_CODEC_INLINE std::uint64_t index_bytes(std::uint64_t nbytes) {
  return blocks_in(nbytes) * sizeof(BlockEntry);
}

/// A block's checksum is the sum of these terms. Each is a bijection of its word, so a change in one word always shows.
/// `position` counts words from the start of the slice.
CROSSDOCK_CODEC_INLINE std::uint32_t checksum_term(std::uint32_t word, std::uint32_t position) {
  const std::uint32_t mixed = ((word ^ (word >> 16)) + position * 0x9E3779B1U) * 0x85EBCA6BU;
  return mixed ^ (mixed >> 15);
}

/// Returns the shortest of a few codes, and never one that is longer than the plain exponents.
///
/// Exponents thin out quickly above their mode and slowly below it. So each code's range is placed by the mean of the
/// columns' largest exponents, which zeros and outliers hardly move. `sum_of_maxima` is over the columns, and
/// `count_escapes` takes a HalfCode.
template <class Count>
CROSSDOCK_CODEC_INLINE HalfCode choose_code(unsigned sum_of_maxima, Count& count_escapes) {
  struct Candidate {
    std::uint8_t bits;
    unsigned headroom;  ///< How far the range ends above the mean, in 128ths.
  };
  // These suit bf16 and fp32, the same with a wide spread, and fp16, whose exponent comes with three bits of mantissa.
  const Candidate candidates[] = {{3, 144}, {4, 3 * kColumns}, {6, 11 * kColumns}};
  HalfCode best{kPlainBits, 0, 0};
  for (const Candidate& candidate : candidates) {
    HalfCode code{candidate.bits, 0, 0};
    if (code.nbytes() >= best.nbytes()) break;
    code.base = static_cast<std::uint8_t>((sum_of_maxima + candidate.headroom) / kColumns + 1 - code.escape_code());
    code.escapes = static_cast<std::uint16_t>(count_escapes(code));
    if (code.nbytes() < best.nbytes()) best = code;
  }
  return best;
}

}  // namespace crossdock::compression
