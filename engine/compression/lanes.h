#pragma once

// The codec's arithmetic, on the four columns that one 32-bit lane holds. A GPU thread takes one lane. On the CPU, the
// compiler makes vector code of the loops over the lanes.

#include <cstdint>

#include "engine/compression/format.h"

namespace crossdock::compression {

inline constexpr unsigned kLanes = kColumns / 4;
/// The lowest and the highest bit of each byte.
inline constexpr std::uint32_t kLowBits = 0x01010101;
inline constexpr std::uint32_t kHighBits = 0x80808080;

/// Takes the bits of `mask` from `first`, and the others from `second`.
CROSSDOCK_CODEC_INLINE std::uint32_t blend(std::uint32_t mask, std::uint32_t first, std::uint32_t second) {
  return (first & mask) | (second & ~mask);
}

/// Swaps the bits of `mask` in `second` with those that lie `shift` higher in `first`.
CROSSDOCK_CODEC_INLINE void swap_bits(std::uint32_t& first, std::uint32_t& second, std::uint32_t mask, unsigned shift) {
  const std::uint32_t from_first = first >> shift;
  first = blend(mask << shift, second << shift, first);
  second = blend(mask, from_first, second);
}

/// Four words, or after `transpose` their four first bytes, second bytes, and so on.
struct Quad {
  std::uint32_t at[4];
};

CROSSDOCK_CODEC_INLINE void transpose(Quad& quad) {
  swap_bits(quad.at[0], quad.at[2], 0x0000FFFF, 16);
  swap_bits(quad.at[1], quad.at[3], 0x0000FFFF, 16);
  swap_bits(quad.at[0], quad.at[1], 0x00FF00FF, 8);
  swap_bits(quad.at[2], quad.at[3], 0x00FF00FF, 8);
}

/// One row of a lane, in the lower or the upper halves. A rest is the sign, above the seven lowest bits.
struct Fields {
  std::uint32_t exponents;
  std::uint32_t rests;
};

CROSSDOCK_CODEC_INLINE Fields fields_of(std::uint32_t low_bytes, std::uint32_t high_bytes) {
  return {blend(kLowBits, low_bytes >> 7, high_bytes << 1), blend(kHighBits, high_bytes, low_bytes)};
}

/// `row` points at the lane's first word of a row. The lane has every 32nd word.
CROSSDOCK_CODEC_INLINE void split(const std::uint32_t* row, Fields& lower, Fields& upper) {
  Quad quad{{row[0], row[kLanes], row[2 * std::size_t{kLanes}], row[3 * std::size_t{kLanes}]}};
  transpose(quad);
  lower = fields_of(quad.at[0], quad.at[1]);
  upper = fields_of(quad.at[2], quad.at[3]);
}

CROSSDOCK_CODEC_INLINE void join(const Fields& lower, const Fields& upper, std::uint32_t* row) {
  Quad quad{{blend(kHighBits, lower.exponents << 7, lower.rests), blend(kHighBits, lower.rests, lower.exponents >> 1),
             blend(kHighBits, upper.exponents << 7, upper.rests), blend(kHighBits, upper.rests, upper.exponents >> 1)}};
  transpose(quad);
  row[0] = quad.at[0];
  row[kLanes] = quad.at[1];
  row[2 * std::size_t{kLanes}] = quad.at[2];
  row[3 * std::size_t{kLanes}] = quad.at[3];
}

/// Adds `addend` to each byte, modulo 256.
CROSSDOCK_CODEC_INLINE std::uint32_t add_to_bytes(std::uint32_t bytes, unsigned addend) {
  const std::uint32_t addends = (addend & 0xFF) * kLowBits;
  return ((bytes & ~kHighBits) + (addends & ~kHighBits)) ^ ((bytes ^ addends) & kHighBits);
}

CROSSDOCK_CODEC_INLINE std::uint32_t distances_of(std::uint32_t exponents, const HalfCode& code) {
  return add_to_bytes(exponents, 0U - code.base);
}

/// Moves bit `from` of each byte to bit `to`, and clears the others. This turns rows into bit planes, and back.
CROSSDOCK_CODEC_INLINE std::uint32_t move_bit(std::uint32_t bytes, unsigned from, unsigned to) {
  return ((bytes >> from) & kLowBits) << to;
}

/// Returns the row's share of the plane that marks the escapes.
CROSSDOCK_CODEC_INLINE std::uint32_t escapes_in(std::uint32_t distances, const HalfCode& code, unsigned row) {
  const std::uint32_t carried = (distances & ~kHighBits) + (0x80 - code.escape_code()) * kLowBits;
  return move_bit(carried | distances, 7, row);
}

}  // namespace crossdock::compression
