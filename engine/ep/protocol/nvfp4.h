#pragma once

// NVFP4 rows: two E2M1 values to a byte, with one E4M3 scale for each 16 of them.
//
// A token travels as one packed row: its values, then its scales, then a float of the caller's, then padding.

#include <cstring>

#include "engine/ep/protocol/shape.h"

namespace crossdock::ep {

inline constexpr int kNvfp4Channels = 16;  ///< The values that share a scale.

/// Quantizes tokens into packed rows. No step adds to a product, so no compiler can fuse one and round differently.
struct Nvfp4Quantization {
  const char* input;  ///< Dense rows of bf16, or of floats.
  bool is_float;
  std::int64_t tokens;
  std::int64_t hidden;
  const float* global_scale;  ///< A value stands for itself times its scale, divided by this.
  char* packed;
  std::int64_t packed_bytes;  ///< Of one row.

  CROSSDOCK_HOST_DEVICE std::int64_t groups() const { return tokens * (hidden / kNvfp4Channels); }

  /// A NaN makes its group's scale NaN, since E2M1 has none.
  CROSSDOCK_HOST_DEVICE void quantize(std::int64_t group) const {
    float values[kNvfp4Channels];
    std::uint32_t largest = 0;
    for (int index = 0; index < kNvfp4Channels; ++index) {
      const std::int64_t at = group * kNvfp4Channels + index;
      const std::uint32_t bits = is_float ? reinterpret_cast<const std::uint32_t*>(input)[at]
                                          : std::uint32_t{reinterpret_cast<const std::uint16_t*>(input)[at]} << 16;
      values[index] = same_bits<float>(bits);
      if ((bits & kMagnitude) > largest) largest = bits & kMagnitude;
    }
    const std::uint32_t scale = to_e4m3(*global_scale * (same_bits<float>(largest) / 6));
    const float factor = scale == 0 || scale == kE4m3Nan ? 0 : *global_scale / from_e4m3(scale);
    u64 codes = 0;
    for (int index = 0; index < kNvfp4Channels && factor != 0; ++index)
      codes |= to_e2m1(values[index] * factor) << 4 * index;

    const std::int64_t row_groups = hidden / kNvfp4Channels;
    char* row = packed + group / row_groups * packed_bytes;
    reinterpret_cast<u64*>(row)[group % row_groups] = codes;
    row[hidden / 2 + group % row_groups] = static_cast<char>(scale);
  }

 private:
  static constexpr std::uint32_t kMagnitude = 0x7fffffff;
  static constexpr std::uint32_t kE4m3Nan = 0x7f;

  template <class To, class From>
  CROSSDOCK_HOST_DEVICE static To same_bits(From value) {
    To result;
    std::memcpy(&result, &value, sizeof result);
    return result;
  }

  /// Divides by 2^shift, and rounds ties to even.
  CROSSDOCK_HOST_DEVICE static std::uint32_t shift_to_nearest(std::uint32_t bits, std::uint32_t shift) {
    return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
  }

  /// Rounds the magnitude, and saturates at 448.
  CROSSDOCK_HOST_DEVICE static std::uint32_t to_e4m3(float value) {
    const std::uint32_t bits = same_bits<std::uint32_t>(value) & kMagnitude;
    const std::uint32_t exponent = bits >> 23;
    if (bits > 0x7f800000) return kE4m3Nan;
    if (exponent < 117) return 0;
    if (exponent < 121) return shift_to_nearest((bits & 0x7fffff) | 0x800000, 141 - exponent);
    const std::uint32_t code = shift_to_nearest(bits - (120U << 23), 20);
    return code < kE4m3Nan ? code : kE4m3Nan - 1;
  }

  CROSSDOCK_HOST_DEVICE static float from_e4m3(std::uint32_t code) {
    return code < 8 ? static_cast<float>(code) / 512 : same_bits<float>((code << 20) + (120U << 23));
  }

  /// The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A tie goes to the even code.
  CROSSDOCK_HOST_DEVICE static u64 to_e2m1(float value) {
    const auto bits = same_bits<std::uint32_t>(value);
    const auto size = same_bits<float>(bits & kMagnitude);
    return u64{bits >> 31 << 3} + u64{size > 0.25F} + u64{size >= 0.75F} + u64{size > 1.25F} + u64{size >= 1.75F} +
           u64{size > 2.5F} + u64{size >= 3.5F} + u64{size > 5.0F};
  }
};

/// Takes apart the packed rows that have arrived in each expert's slab. It moves words of four bytes.
struct Nvfp4Unpacking {
  static constexpr int kTileRows = 128;

  const std::uint32_t* packed;
  std::int64_t packed_words;  ///< Of one row.
  const int* counts;          ///< The valid rows of each slab.
  std::int64_t experts;
  std::int64_t slab_rows;
  std::int64_t hidden;
  /// Whether `scales` has the tiles that a block-scaled GEMM reads. Their axes are the expert, row / 128, the word,
  /// row % 32, and row % 128 / 32. Otherwise it is row-major.
  bool swizzled;

  // The outputs.
  std::uint32_t* values;
  std::uint32_t* scales;
  std::uint32_t* token_scales;  ///< Null, or each row's own float.

  CROSSDOCK_HOST_DEVICE std::int64_t rows_of(std::int64_t expert) const {
    return counts[expert] < slab_rows ? counts[expert] : slab_rows;
  }

  /// Moves every `stride`th word of the row, from `first` on.
  CROSSDOCK_HOST_DEVICE void unpack(std::int64_t expert, std::int64_t row, int first, int stride) const {
    const std::int64_t index = expert * slab_rows + row;
    const std::int64_t value_words = hidden / 8;
    const std::int64_t scale_words = hidden / kNvfp4Channels / 4;
    const std::uint32_t* __restrict source = packed + index * packed_words;
    std::uint32_t* __restrict target = values + index * value_words;
    for (std::int64_t word = first; word < value_words; word += stride) target[word] = source[word];

    const std::int64_t tile = (expert * round_up(slab_rows, kTileRows) + row) / kTileRows;
    const std::int64_t start =
        swizzled ? tile * scale_words * kTileRows + row % 32 * 4 + row % kTileRows / 32 : index * scale_words;
    for (std::int64_t word = first; word < scale_words; word += stride)
      scales[start + word * (swizzled ? kTileRows : 1)] = source[value_words + word];
    if (token_scales && first == 0) token_scales[index] = source[value_words + scale_words];
  }
};

}  // namespace crossdock::ep
