#pragma once

// Floating-point values such as a model's weights, for the codec's tests.

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>
#include <string>

#include "engine/compression/format.h"
#include "engine/compression/frame.h"
#include "engine/os/system.h"

namespace crossdock::testing {

enum class Floats : std::uint8_t { bf16, fp16, fp32 };

/// Returns the bytes of values that are normally distributed, with a deviation of 1.
inline std::string normal_values(Floats floats, std::size_t nbytes, unsigned seed = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  const std::size_t size = floats == Floats::fp32 ? 4 : 2;
  std::string bytes(nbytes + size, '\0');
  for (std::size_t at = 0; at < nbytes; at += size) {
    auto bits = std::bit_cast<std::uint32_t>(normal(random));
    if (floats == Floats::bf16) bits >>= 16;
    if (floats == Floats::fp16)
      bits = (bits >> 16 & 0x8000) | (std::max(bits >> 13 & 0x3FFFF, 112U << 10) - (112U << 10));
    std::memcpy(&bytes[at], &bits, size);
  }
  bytes.resize(nbytes);
  return bytes;
}

/// Returns bf16 values, among which is every pattern of 16 bits, as both the lower and the upper half of a word.
inline std::string values_with_every_pattern() {
  constexpr std::size_t kStride = 32;
  std::string bytes = normal_values(Floats::bf16, 1 << 14);
  while (bytes.size() < kStride << 16) bytes += bytes;
  for (std::uint32_t pattern = 0; pattern < 1 << 16; ++pattern) {
    // Multiplying by an odd number spreads the exponents over the blocks.
    const std::uint32_t both = (pattern * 40503 & 0xFFFF) * 0x10001;
    std::memcpy(&bytes[pattern * kStride], &both, sizeof both);
  }
  return bytes;
}

inline std::string random_bytes(std::size_t nbytes, unsigned seed = 1) {
  std::mt19937 random(seed);
  std::string bytes(nbytes, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

template <class Bytes>
Layout layout_of(const Bytes& bytes) {
  return {os::address_of(bytes.data()), bytes.size(), 0};
}

/// Returns the frame, even if it is longer than the values, or an empty string if the codec has given up.
inline std::string frame_of(const std::string& values, char filler = '\0') {
  std::string frame(2 * (values.size() + compression::kBlockBytes), filler);
  frame.resize(compression::compress(layout_of(values), frame));
  return frame;
}

}  // namespace crossdock::testing
