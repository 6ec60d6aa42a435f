#include "engine/ep/host/rows.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "engine/os/system.h"

// The inner loops have no branches, so that the compiler vectorises them. They are always inlined, so that each
// CROSSDOCK_VECTORISED clone compiles them for its own instruction set.
#define CROSSDOCK_LOOP [[gnu::always_inline]] inline

namespace crossdock::ep {
namespace {

using Bits = std::uint32_t;

constexpr Bits kMagnitude = 0x7fffffff;
constexpr Bits kInfinity = 0x7f800000;
// This many sums fit in registers, so all the operands' rows can stream in side by side.
constexpr std::size_t kBlock = 64;

CROSSDOCK_LOOP Bits bits_of(float value) { return std::bit_cast<Bits>(value); }
CROSSDOCK_LOOP float float_of(Bits bits) { return std::bit_cast<float>(bits); }
CROSSDOCK_LOOP Bits select_bits(bool first, Bits one, Bits other) { return other ^ ((one ^ other) & -Bits{first}); }

/// Rounds to the nearest number of a narrower format, with ties to even. A value that is too large becomes `kLargest`.
template <int kMantissa, Bits kBias, Bits kLargest, int kSignBit>
CROSSDOCK_LOOP Bits narrow(float value) {
  constexpr int kDropped = 23 - kMantissa;
  constexpr Bits kLeastNormal = (128 - kBias) << 23;
  // One unit in the last place of this float is the format's smallest subnormal, so adding to it rounds a subnormal.
  constexpr Bits kRounder = kLeastNormal + (Bits{kDropped} << 23);
  const Bits magnitude = bits_of(value) & kMagnitude;
  const Bits normal =
      (magnitude - ((127 - kBias) << 23) + (1U << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1)) >> kDropped;
  const Bits subnormal = bits_of(float_of(magnitude) + float_of(kRounder)) - kRounder;
  const Bits rounded =
      kBias == 127 ? normal : select_bits(magnitude < kLeastNormal, subnormal, std::min(normal, kLargest));
  return select_bits(magnitude > kInfinity, (1U << kSignBit) - 1, rounded | bits_of(value) >> 31 << kSignBit);
}

struct Bf16 {
  using Stored = std::uint16_t;
  CROSSDOCK_LOOP static float widen(Bits stored) { return float_of(stored << 16); }
  CROSSDOCK_LOOP static Stored round(float value) { return static_cast<Stored>(narrow<7, 127, 0x7f80, 15>(value)); }
};

struct Fp16 {
  using Stored = std::uint16_t;
  CROSSDOCK_LOOP static float widen(Bits stored) {
    const Bits magnitude = stored & 0x7fff;
    const Bits normal = (magnitude << 13) + select_bits(magnitude >= 0x7c00, 224U << 23, 112U << 23);
    const Bits subnormal = bits_of(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    return float_of(select_bits(magnitude < 0x400, subnormal, normal) | stored >> 15 << 31);
  }
  CROSSDOCK_LOOP static Stored round(float value) { return static_cast<Stored>(narrow<10, 15, 0x7c00, 15>(value)); }
};

struct Fp32 {
  using Stored = float;
  CROSSDOCK_LOOP static float widen(float stored) { return stored; }
  CROSSDOCK_LOOP static Stored round(float value) { return value; }
};

template <class Format, std::size_t kCount>
CROSSDOCK_LOOP void sum_block(std::size_t first, std::span<const Operand> operands, char* target) {
  using Stored = typename Format::Stored;
  std::array<float, kCount> sums{};
  for (const Operand& operand : operands) {
    const Stored* row = reinterpret_cast<const Stored*>(operand.row.bytes) + first;
    __builtin_prefetch(row + 8 * kCount);
    for (std::size_t index = 0; index < kCount; ++index) sums[index] += operand.weight * Format::widen(row[index]);
    asm("");  // Otherwise GCC merges two operands into one loop, which it then fails to vectorise.
  }
  Stored* __restrict out = reinterpret_cast<Stored*>(target) + first;
  for (std::size_t index = 0; index < kCount; ++index) out[index] = Format::round(sums[index]);
}

template <class Format>
CROSSDOCK_LOOP void sum(int width, std::span<const Operand> operands, char* target) {
  const auto count = static_cast<std::size_t>(width);
  std::size_t first = 0;
  for (; first + kBlock <= count; first += kBlock) sum_block<Format, kBlock>(first, operands, target);
  for (; first < count; ++first) sum_block<Format, 1>(first, operands, target);
}

template <class Format>
CROSSDOCK_LOOP void quantize(Fp8Mode fp8, int width, const char* source, const Row& target) {
  for (int first = 0; first < width; first += kScaleChannels) {
    const int count = std::min(kScaleChannels, width - first);
    const auto* __restrict row = reinterpret_cast<const typename Format::Stored*>(source) + first;
    Bits largest = bits_of(kLeastMagnitude);
    for (int index = 0; index < count; ++index) {
      const Bits magnitude = bits_of(Format::widen(row[index])) & kMagnitude;
      largest = std::max(largest, select_bits(magnitude > kInfinity, 0, magnitude));
    }
    float scale = float_of(largest) / kLargestFp8;
    if (fp8 != Fp8Mode::float_scales) scale = float_of((bits_of(scale) + 0x7fffff) & kInfinity);
    if (fp8 == Fp8Mode::ue8m0_scales) {
      target.scales[first / kScaleChannels] = static_cast<char>(bits_of(scale) >> 23);
    } else {
      reinterpret_cast<float*>(target.scales)[first / kScaleChannels] = scale;
    }
    const float factor = fp8 == Fp8Mode::float_scales ? kLargestFp8 / float_of(largest) : 1 / scale;
    char* __restrict out = target.bytes + first;
    for (int index = 0; index < count; ++index)
      out[index] = static_cast<char>(narrow<3, 7, 0x7e, 7>(Format::widen(row[index]) * factor));
  }
}

}  // namespace

CROSSDOCK_VECTORISED void sum_row(Element element, int width, std::span<const Operand> operands, char* target) {
  if (element == Element::bf16) return sum<Bf16>(width, operands, target);
  element == Element::fp16 ? sum<Fp16>(width, operands, target) : sum<Fp32>(width, operands, target);
}

CROSSDOCK_VECTORISED void quantize_row(Element element, Fp8Mode fp8, int width, const char* source, const Row& target) {
  if (element == Element::bf16) return quantize<Bf16>(fp8, width, source, target);
  element == Element::fp16 ? quantize<Fp16>(fp8, width, source, target) : quantize<Fp32>(fp8, width, source, target);
}

}  // namespace crossdock::ep
