#pragma once

// What one warp does to its part of a row: copy it, sum it or quantize it. The results match host/rows.cc bit for bit.
//
// Each row is read once, so loads are marked evict-first (__ldcs), which spares the cache for the rows that are staged.
// Rows are `vectorized`, and move 16 bytes to a lane at a time, if their addresses and length are multiples of 16.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "engine/device/cuda/warp.h"
#include "engine/ep/protocol/jobs.h"

namespace crossdock::ep {

static_assert(kMaxTopK <= warp::kSize, "each of a token's entries needs a lane");

/// How many loads each lane has in flight. Sums run on half as many threads as copies, and so have twice the registers.
inline constexpr int kCopyUnroll = 4;
inline constexpr int kSumUnroll = 7;
inline constexpr int kPieceChannels = 2 * warp::kSize * 8;  ///< The size of a piece when a row is quantized.

template <class Unit>
CROSSDOCK_DEVICE void store(Unit* to, Unit value, bool is_read_again) {
  is_read_again ? __stwb(to, value) : __stcs(to, value);
}

/// Starts to load bytes of this GPU's own memory into its L2 cache. The address and the length are multiples of 16.
CROSSDOCK_DEVICE void prefetch([[maybe_unused]] const char* bytes, [[maybe_unused]] int nbytes) {
#if __CUDA_ARCH__ >= 900
  if (nbytes > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(bytes), "r"(nbytes));
#endif
}

/// One warp's work on one token. A row is cut into pieces, which are dealt in turn to `parts` warps; this is warp
/// `part`. Lane i holds the token's ith operand, and the accessors broadcast it, so all lanes must call them together.
struct RowPart {
  int part;
  int parts;
  int operands;
  Operand own;
  bool is_read_again;  ///< By a later stage. Other rows are marked as the first to leave the cache.

  CROSSDOCK_DEVICE static char* shuffle_pointer(char* mine, int operand) {
    return reinterpret_cast<char*>(warp::shuffle(reinterpret_cast<u64>(mine), operand));
  }
  CROSSDOCK_DEVICE char* bytes(int operand) const { return shuffle_pointer(own.row.bytes, operand); }
  CROSSDOCK_DEVICE char* scales(int operand) const { return shuffle_pointer(own.row.scales, operand); }
  CROSSDOCK_DEVICE int key(int operand) const { return warp::shuffle(own.key, operand); }
  CROSSDOCK_DEVICE float weight(int operand) const { return warp::shuffle(own.weight, operand); }
};

/// Copies to each operand.
template <class Unit, int kUnroll>
CROSSDOCK_DEVICE void copy_units(const char* source, int nbytes, const RowPart& work) {
  const int count = nbytes / static_cast<int>(sizeof(Unit));
  CROSSDOCK_ROLLED
  for (int first = work.part * kUnroll * warp::kSize; first < count; first += work.parts * kUnroll * warp::kSize) {
    const int at = first + warp::lane();
    Unit units[kUnroll];
#pragma unroll
    for (int turn = 0; turn < kUnroll; ++turn) {
      if (at + turn * warp::kSize < count)
        units[turn] = __ldcs(reinterpret_cast<const Unit*>(source) + at + turn * warp::kSize);
    }
    CROSSDOCK_ROLLED
    for (int operand = 0; operand < work.operands; ++operand) {
      Unit* out = reinterpret_cast<Unit*>(work.bytes(operand)) + at;
#pragma unroll
      for (int turn = 0; turn < kUnroll; ++turn) {
        if (at + turn * warp::kSize < count) store(out + turn * warp::kSize, units[turn], work.is_read_again);
      }
    }
  }
}

CROSSDOCK_RARE static void copy_unaligned(const char* source, int nbytes, RowPart work) {
  copy_units<char, kCopyUnroll>(source, nbytes, work);
}

template <int kUnroll>
CROSSDOCK_DEVICE void copy_row(const char* source, int nbytes, bool vectorized, const RowPart& work) {
  vectorized ? copy_units<uint4, kUnroll>(source, nbytes, work) : copy_unaligned(source, nbytes, work);
}

/// Copies one operand to the target, which is the other way round from `copy_row`.
template <int kUnroll>
CROSSDOCK_DEVICE void copy_operand(int operand, char* target, int nbytes, bool vectorized, const RowPart& work) {
  copy_row<kUnroll>(work.bytes(operand), nbytes, vectorized,
                    {work.part, work.parts, 1, {0, {target}}, work.is_read_again});
}

/// Two of a row's scales for each lane.
struct Scales {
  static constexpr int kWords = 2 * warp::kSize;
  int words[2];
};

CROSSDOCK_DEVICE Scales load_scales(const char* source, int first, int count) {
  Scales scales{};
#pragma unroll
  for (int turn = 0; turn < 2; ++turn) {
    const int at = first + turn * warp::kSize + warp::lane();
    if (at < count) scales.words[turn] = __ldcs(reinterpret_cast<const int*>(source) + at);
  }
  return scales;
}

/// The caller has loaded the first scales along with the row. `stride` is the number of words from one of an operand's
/// scales to the next.
CROSSDOCK_DEVICE void copy_scales(Scales scales, const char* source, int count, int stride, const RowPart& work) {
  CROSSDOCK_ROLLED
  for (int first = 0; first < count; first += Scales::kWords, scales = load_scales(source, first, count)) {
    CROSSDOCK_ROLLED
    for (int operand = 0; operand < work.operands; ++operand) {
      int* out = reinterpret_cast<int*>(work.scales(operand));
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        const int at = first + turn * warp::kSize + warp::lane();
        if (at < count) out[std::int64_t{at} * stride] = scales.words[turn];
      }
    }
  }
}

/// The numbers that a lane loads or stores in one instruction: a single number, or 16 bytes of them.
template <class Number, int kCount>
struct Pack {
  static constexpr bool kVectorized = kCount > 1;
  static constexpr bool kPairs = kVectorized && sizeof(Number) == 2;
  using Raw = std::conditional_t<kVectorized, uint4, Number>;

  CROSSDOCK_DEVICE static Pack load(const char* row, int index) {
    return {__ldcs(reinterpret_cast<const Raw*>(row) + index)};
  }

  CROSSDOCK_DEVICE float operator[](int index) const {
    if constexpr (!kVectorized) {
      return static_cast<float>(raw);
    } else {
      const unsigned words[] = {raw.x, raw.y, raw.z, raw.w};
      const unsigned word = words[kPairs ? index / 2 : index];
      if (!kPairs) return __uint_as_float(word);
      if (std::is_same_v<Number, __half>)
        return __half2float(__ushort_as_half(static_cast<unsigned short>(word >> (index % 2 * 16))));
      return __uint_as_float(index % 2 == 0 ? word << 16 : word & 0xffff0000);
    }
  }

  CROSSDOCK_DEVICE static void store(char* row, int index, const float (&values)[kCount], bool is_read_again) {
    Raw* out = reinterpret_cast<Raw*>(row) + index;
    if constexpr (kVectorized) {
      ep::store(out, uint4{word(values, 0), word(values, 1), word(values, 2), word(values, 3)}, is_read_again);
    } else {
      *out = static_cast<Number>(values[0]);
    }
  }

  // Rounding two numbers at a time is four times as fast as rounding each.
  CROSSDOCK_DEVICE static unsigned word(const float (&values)[kCount], int index) {
    if constexpr (!kPairs) {
      return __float_as_uint(values[index]);
    } else if constexpr (std::is_same_v<Number, __half>) {
      const __half2_raw pair = __floats2half2_rn(values[2 * index], values[2 * index + 1]);
      return pair.x | unsigned{pair.y} << 16;
    } else {
      const __nv_bfloat162_raw pair = __floats2bfloat162_rn(values[2 * index], values[2 * index + 1]);
      return pair.x | unsigned{pair.y} << 16;
    }
  }

  Raw raw;
};

// The intrinsics keep a product and a sum from being fused, which would round once where the host rounds twice.
template <class Number, int kCount>
CROSSDOCK_DEVICE void sum_packs(char* target, int width, const RowPart& work) {
  using Unit = Pack<Number, kCount>;
  constexpr int kUnroll = kSumUnroll;
  const int count = width / kCount;
  CROSSDOCK_ROLLED
  for (int first = work.part * kUnroll * warp::kSize; first < count; first += work.parts * kUnroll * warp::kSize) {
    const int at = first + warp::lane();
    float sums[kUnroll][kCount] = {};
    CROSSDOCK_ROLLED
    for (int operand = 0; operand < work.operands; ++operand) {
      // All the loads share one base address. With an address each, registers run out, and the compiler serializes
      // them.
      const char* row = work.bytes(operand) + std::int64_t{at} * sizeof(Unit);
      const float weight = work.weight(operand);
      Unit units[kUnroll] = {};
#pragma unroll
      for (int turn = 0; turn < kUnroll; ++turn) {
        if (turn * warp::kSize < count - at) units[turn] = Unit::load(row, turn * warp::kSize);
      }
#pragma unroll
      for (int turn = 0; turn < kUnroll; ++turn) {
#pragma unroll
        for (int index = 0; index < kCount; ++index) {
          sums[turn][index] = __fadd_rn(sums[turn][index], __fmul_rn(weight, units[turn][index]));
        }
      }
    }
#pragma unroll
    for (int turn = 0; turn < kUnroll; ++turn) {
      if (at + turn * warp::kSize < count) Unit::store(target, at + turn * warp::kSize, sums[turn], work.is_read_again);
    }
  }
}

/// For a call of a few tokens, whose time is that of one warp's instructions. A piece is one load for each lane, and
/// the loads of several operands are in flight together.
CROSSDOCK_DEVICE void sum_short_pieces(char* target, int width, const RowPart& work) {
  using Unit = Pack<__nv_bfloat16, 8>;
  constexpr int kAtOnce = 4;
  const int count = width / 8;
  CROSSDOCK_ROLLED
  for (int first = work.part * warp::kSize; first < count; first += work.parts * warp::kSize) {
    const int at = min(first + warp::lane(), count - 1);
    float sums[8] = {};
    CROSSDOCK_ROLLED
    for (int operand = 0; operand < work.operands; operand += kAtOnce) {
      Unit units[kAtOnce];
#pragma unroll
      for (int turn = 0; turn < kAtOnce; ++turn) {
        const char* row = work.bytes(operand + turn);
        if (operand + turn < work.operands) units[turn] = Unit::load(row, at);
      }
#pragma unroll
      for (int turn = 0; turn < kAtOnce; ++turn) {
        if (operand + turn >= work.operands) break;
        const float weight = work.weight(operand + turn);
#pragma unroll
        for (int index = 0; index < 8; ++index)
          sums[index] = __fadd_rn(sums[index], __fmul_rn(weight, units[turn][index]));
      }
    }
    if (first + warp::lane() < count) Unit::store(target, at, sums, work.is_read_again);
  }
}

template <class Number>
CROSSDOCK_DEVICE void sum_numbers(char* target, int width, bool vectorized, const RowPart& work) {
  vectorized ? sum_packs<Number, 16 / sizeof(Number)>(target, width, work) : sum_packs<Number, 1>(target, width, work);
}

CROSSDOCK_RARE static void sum_any_row(Element element, char* target, int width, bool vectorized, RowPart work) {
  if (element == Element::bf16) return sum_packs<__nv_bfloat16, 1>(target, width, work);
  if (element == Element::fp16) return sum_numbers<__half>(target, width, vectorized, work);
  sum_numbers<float>(target, width, vectorized, work);
}

/// Only the usual kind of row is inlined into each job, which keeps the kernels small.
template <bool kShortPieces>
CROSSDOCK_DEVICE void sum_row(Element element, char* target, int width, bool vectorized, const RowPart& work) {
  if (element == Element::bf16 && vectorized)
    return kShortPieces ? sum_short_pieces(target, width, work) : sum_packs<__nv_bfloat16, 8>(target, width, work);
  sum_any_row(element, target, width, vectorized, work);
}

/// Each lane takes eight channels, so 16 neighbouring lanes share a scale.
template <class Number>
CROSSDOCK_DEVICE void quantize_numbers(const char* source, Fp8Mode fp8, int width, bool vectorized,
                                       const RowPart& work) {
  constexpr int kCount = 16 / sizeof(Number);
  constexpr int kTurns = kPieceChannels / warp::kSize / 8;
  CROSSDOCK_ROLLED
  for (int first = work.part * kPieceChannels; first < width; first += work.parts * kPieceChannels) {
    float values[kTurns][8] = {};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int at = first + (turn * warp::kSize + warp::lane()) * 8;
#pragma unroll
      for (int index = 0; index < 8; index += kCount) {
        if (!vectorized || at >= width) continue;
        const auto unit = Pack<Number, kCount>::load(source, (at + index) / kCount);
#pragma unroll
        for (int inner = 0; inner < kCount; ++inner) values[turn][index + inner] = unit[inner];
      }
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        if (!vectorized && at + index < width)
          values[turn][index] = static_cast<float>(reinterpret_cast<const Number*>(source)[at + index]);
      }
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int at = first + (turn * warp::kSize + warp::lane()) * 8;
      float largest = kLeastMagnitude;
#pragma unroll
      for (const float value : values[turn]) largest = fmaxf(largest, fabsf(value));
#pragma unroll
      for (int distance = 8; distance > 0; distance /= 2)
        largest = fmaxf(largest, warp::shuffle_xor(largest, distance));
      float scale = __fdiv_rn(largest, kLargestFp8);
      if (fp8 != Fp8Mode::float_scales) scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
      const float factor = fp8 == Fp8Mode::float_scales ? __fdiv_rn(kLargestFp8, largest) : __frcp_rn(scale);
      u64 packed = 0;
#pragma unroll
      for (int index = 0; index < 8; index += 2) {
        const float2 pair{__fmul_rn(values[turn][index], factor), __fmul_rn(values[turn][index + 1], factor)};
        packed |= u64{__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)} << (8 * index);
      }
      CROSSDOCK_ROLLED
      for (int operand = 0; operand < work.operands; ++operand) {
        char* out = work.bytes(operand) + at;
        char* scales = work.scales(operand);
        if (at < width && at % kScaleChannels == 0) {
          if (fp8 == Fp8Mode::ue8m0_scales) {
            scales[at / kScaleChannels] = static_cast<char>(__float_as_uint(scale) >> 23);
          } else {
            reinterpret_cast<float*>(scales)[at / kScaleChannels] = scale;
          }
        }
        if (vectorized && at < width) *reinterpret_cast<u64*>(out) = packed;
        for (int index = 0; !vectorized && index < min(8, width - at); ++index)
          out[index] = static_cast<char>(packed >> (8 * index));
      }
    }
  }
}

CROSSDOCK_RARE static void quantize_any_row(Element element, const char* source, Fp8Mode fp8, int width,
                                            bool vectorized, RowPart work) {
  if (element == Element::bf16) return quantize_numbers<__nv_bfloat16>(source, fp8, width, false, work);
  if (element == Element::fp16) return quantize_numbers<__half>(source, fp8, width, vectorized, work);
  quantize_numbers<float>(source, fp8, width, vectorized, work);
}

CROSSDOCK_DEVICE void quantize_row(Element element, const char* source, Fp8Mode fp8, int width, bool vectorized,
                                   const RowPart& work) {
  if (element == Element::bf16 && vectorized) return quantize_numbers<__nv_bfloat16>(source, fp8, width, true, work);
  quantize_any_row(element, source, fp8, width, vectorized, work);
}

}  // namespace crossdock::ep
