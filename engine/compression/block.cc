// The innermost loops run over the lanes, on local arrays, so that the compiler makes vector code of them for any
// processor.

#include "engine/compression/block.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "engine/compression/lanes.h"
#include "engine/os/system.h"

namespace crossdock::compression {
namespace {

static_assert(std::endian::native == std::endian::little);

// The prefetcher's steps are shared out by the time that each part takes. Half go with the escapes, at one for each
// eight columns of either half. The others go with the rows, as they are split or joined, and as they are summed.
constexpr unsigned kStepsPerRow = (Prefetcher::kSteps - 2 * kColumns / 8) / (2 * kRows);

/// A byte for each column.
struct alignas(64) Row {
  std::uint32_t lanes[kLanes];

  CROSSDOCK_CODEC_INLINE const std::uint8_t* bytes() const { return reinterpret_cast<const std::uint8_t*>(lanes); }
  CROSSDOCK_CODEC_INLINE std::uint8_t* bytes() { return reinterpret_cast<std::uint8_t*>(lanes); }
  CROSSDOCK_CODEC_INLINE std::uint64_t eight_columns(std::size_t first) const {
    std::uint64_t bits = 0;
    std::memcpy(&bits, bytes() + first, sizeof bits);
    return bits;
  }
};

/// The lower or the upper halves of a block's words.
struct Halves {
  Row exponents[kRows + 1];  ///< The last row is a spare.
  Row rests[kRows];
};

// For one memcpy of this length, GCC emits a string instruction, which takes several times as long.
CROSSDOCK_CODEC_INLINE void copy_rows(void* to, const void* from) {
#pragma GCC unroll 16
  for (std::size_t at = 0; at < kBlockWords; at += 64)
    std::memcpy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, 64);
}

CROSSDOCK_CODEC_INLINE unsigned count_bits(const Row& plane) {
  unsigned count = 0;
#pragma GCC unroll 16
  for (unsigned first = 0; first < kColumns; first += 8)
    count += static_cast<unsigned>(std::popcount(plane.eight_columns(first)));
  return count;
}

/// For each bit of eight columns, where its exponent lies. The last place stands for no bit, and is in the spare row.
constexpr std::array<std::uint16_t, 65> kPlaceOfBit = [] {
  std::array<std::uint16_t, 65> places{};
  for (unsigned bit = 0; bit < 64; ++bit)
    places[bit] = static_cast<std::uint16_t>(bit % kRows * kColumns + bit / kRows);
  places[64] = kBlockWords;
  return places;
}();
constexpr unsigned kEscapesAtOnce = 4;

/// Calls `copy(exponent, its position in the list)` for each escape. Eight columns seldom have more than
/// kEscapesAtOnce, and always taking that many saves mispredicted branches. A surplus call gets a spare exponent, and a
/// position that either comes again or is just past the list's end.
template <class Copy>
CROSSDOCK_CODEC_INLINE void for_escapes(const Row& escaped, Halves& halves, Prefetcher& prefetcher, const Copy& copy) {
  std::size_t listed = 0;
  for (std::size_t first = 0; first < kColumns; first += 8) {
    prefetcher.advance(1);
    char* const exponents = reinterpret_cast<char*>(halves.exponents) + first;
    std::uint64_t bits = escaped.eight_columns(first);
    std::size_t position = std::exchange(listed, listed + static_cast<std::size_t>(std::popcount(bits)));
    do {
#pragma GCC unroll 4
      for (unsigned step = 0; step < kEscapesAtOnce; ++step, bits &= bits - 1)
        copy(exponents[kPlaceOfBit[static_cast<unsigned>(std::countr_zero(bits))]], position++);
    } while (bits != 0);
  }
}

CROSSDOCK_CODEC_INLINE std::uint32_t checksum_of(const std::uint32_t* words, std::uint32_t number,
                                                 Prefetcher& prefetcher) {
  constexpr unsigned kSums = 16;
  std::array<std::uint32_t, kSums> sums{};
  for (unsigned first = 0; first < kBlockWords; first += kColumns) {
    prefetcher.advance(kStepsPerRow);
    const std::uint32_t* const row = words + first;
    for (unsigned lane = 0; lane < kSums; ++lane) {
#pragma GCC unroll 8
      for (unsigned at = 0; at < kColumns; at += kSums)
        sums[lane] += checksum_term(row[at + lane], number * kBlockWords + first + at + lane);
    }
  }
  std::uint32_t total = 0;
  for (const std::uint32_t sum : sums) total += sum;
  return total;
}

CROSSDOCK_CODEC_INLINE unsigned sum_of_maxima(const Halves& halves) {
  std::uint16_t sum = 0;
  for (std::size_t column = 0; column < kColumns; ++column) {
    std::uint8_t most = 0;
#pragma GCC unroll 8
    for (std::size_t row = 0; row < kRows; ++row) {
      const std::uint8_t exponent = halves.exponents[row].bytes()[column];
      most = exponent > most ? exponent : most;
    }
    sum = static_cast<std::uint16_t>(sum + most);
  }
  return sum;
}

/// A half's exponents under one code.
struct Coded {
  CROSSDOCK_CODEC_INLINE unsigned operator()(const HalfCode tried) {
    bits = tried.bits;
    const auto escape = static_cast<std::uint8_t>(tried.escape_code());
    for (std::size_t column = 0; column < kColumns; ++column) {
      std::uint8_t found = 0;
#pragma GCC unroll 8
      for (unsigned row = 0; row < kRows; ++row) {
        const auto distance = static_cast<std::uint8_t>(halves.exponents[row].bytes()[column] - tried.base);
        distances[row].bytes()[column] = distance;
        found |= static_cast<std::uint8_t>(distance >= escape ? 1U << row : 0);
      }
      escaped.bytes()[column] = found;
    }
    return count_bits(escaped);
  }

  Halves halves;
  Row distances[kRows];
  Row escaped;
  unsigned bits;  ///< Of the code that was tried last.
};

CROSSDOCK_CODEC_INLINE HalfCode encode_halves(Coded& coded, char* body, Prefetcher& prefetcher) {
  Halves& halves = coded.halves;
  const HalfCode code = choose_code(sum_of_maxima(halves), coded);
  copy_rows(body, halves.rests);
  if (code.bits == kPlainBits) {
    copy_rows(body + kBlockWords, halves.exponents);
    return code;
  }

  if (coded.bits != code.bits) coded(code);
  for (unsigned bit = 0; bit < code.bits; ++bit) {
    Row plane;
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      std::uint32_t rows = coded.escaped.lanes[lane];
#pragma GCC unroll 8
      for (unsigned row = 0; row < kRows; ++row) rows |= move_bit(coded.distances[row].lanes[lane], bit, row);
      plane.lanes[lane] = rows;
    }
    std::memcpy(body + HalfCode::plane_offset(bit), &plane, kColumns);
  }

  // A code is shorter than the plain exponents, so there is room for the surplus escapes and for the padding.
  char* const list = body + code.escapes_offset();
  halves.exponents[kRows] = {};
  for_escapes(coded.escaped, halves, prefetcher,
              [list](char exponent, std::size_t position) { list[position] = exponent; });
  std::memset(list + code.escapes, 0, kAlignment);
  return code;
}

CROSSDOCK_CODEC_INLINE bool decode_halves(const HalfCode code, const char* body, Halves& halves,
                                          Prefetcher& prefetcher) {
  copy_rows(halves.rests, body);
  if (code.bits == kPlainBits) {
    copy_rows(halves.exponents, body + kBlockWords);
    return true;
  }

  Row escaped;
  std::memcpy(&escaped, body + HalfCode::plane_offset(0), kColumns);
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 8
    for (unsigned row = 0; row < kRows; ++row)
      halves.exponents[row].lanes[lane] = move_bit(escaped.lanes[lane], row, 0);
  }
  for (unsigned bit = 1; bit < code.bits; ++bit) {
    Row plane;
    std::memcpy(&plane, body + HalfCode::plane_offset(bit), kColumns);
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      escaped.lanes[lane] &= plane.lanes[lane];
#pragma GCC unroll 8
      for (unsigned row = 0; row < kRows; ++row)
        halves.exponents[row].lanes[lane] |= move_bit(plane.lanes[lane], row, bit);
    }
  }
  for (std::size_t row = 0; row < kRows; ++row) {
    for (std::size_t column = 0; column < kColumns; ++column) halves.exponents[row].bytes()[column] += code.base;
  }

  if (count_bits(escaped) != code.escapes) return false;
  // The surplus escapes must not be read from past the frame's end.
  const char* const list = body + code.escapes_offset();
  const std::size_t last = code.escapes - std::size_t{1};
  if (code.escapes > 0) {
    for_escapes(escaped, halves, prefetcher,
                [list, last](char& exponent, std::size_t position) { exponent = list[std::min(position, last)]; });
  }
  return true;
}

}  // namespace

CROSSDOCK_VECTORISED BlockEntry encode_block(const BlockWords& words, std::uint32_t number, char* body,
                                             Prefetcher prefetcher) {
  const std::uint32_t* const first = words.data();
  Coded lower;
  Coded upper;
  for (std::size_t row = 0; row < kRows; ++row) {
    prefetcher.advance(kStepsPerRow);
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      Fields low{};
      Fields high{};
      split(first + row * kColumns + lane, low, high);
      lower.halves.exponents[row].lanes[lane] = low.exponents;
      lower.halves.rests[row].lanes[lane] = low.rests;
      upper.halves.exponents[row].lanes[lane] = high.exponents;
      upper.halves.rests[row].lanes[lane] = high.rests;
    }
  }
  const std::uint32_t checksum = checksum_of(first, number, prefetcher);
  const HalfCode code = encode_halves(lower, body, prefetcher);
  return {0, checksum, {code, encode_halves(upper, body + code.nbytes(), prefetcher)}};
}

CROSSDOCK_VECTORISED bool decode_block(const BlockEntry& entry, std::uint32_t number, const char* body,
                                       BlockWords& words, Prefetcher prefetcher) {
  Halves lower;
  Halves upper;
  if (!decode_halves(entry.halves[0], body, lower, prefetcher) ||
      !decode_halves(entry.halves[1], body + entry.halves[0].nbytes(), upper, prefetcher)) {
    return false;
  }
  std::uint32_t* const first = words.data();
  for (std::size_t row = 0; row < kRows; ++row) {
    prefetcher.advance(kStepsPerRow);
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      join({lower.exponents[row].lanes[lane], lower.rests[row].lanes[lane]},
           {upper.exponents[row].lanes[lane], upper.rests[row].lanes[lane]}, first + row * kColumns + lane);
    }
  }
  return checksum_of(first, number, prefetcher) == entry.checksum;
}

}  // namespace crossdock::compression
