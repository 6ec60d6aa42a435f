#pragma once

// What one warp does to a part of one row. Lane i holds the ith of the row's terms.
//
// Rows are many and each is used once, so loads and stores are marked to leave the cache first.
//
// A row is cut into pieces, of which a part takes every `parts`th. Rows that are aligned to 16 bytes are `wide`.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "engine/ep/jobs.h"

namespace crossdock::ep {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;
/// Loads of 16 bytes that each lane has in flight. Sums run on half as many threads, which have twice the registers.
inline constexpr int kSpreadUnroll = 4;
inline constexpr int kSumUnroll = 7;
inline constexpr int kPieceChannels = 2 * kWarp * 8;  ///< When a row is quantized.

CROSSDOCK_STEP int lane() { return static_cast<int>(threadIdx.x % kWarp); }

struct Portion {
  int part;
  int parts;
  int terms;
  Term own;

  CROSSDOCK_STEP static char* pointer_of(char* mine, int term) {
    return reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<Word>(mine), term));
  }
  CROSSDOCK_STEP char* bytes(int term) const { return pointer_of(own.row.bytes, term); }
  CROSSDOCK_STEP char* scales(int term) const { return pointer_of(own.row.scales, term); }
  CROSSDOCK_STEP int key(int term) const { return __shfl_sync(kAllLanes, own.key, term); }
  CROSSDOCK_STEP float weight(int term) const { return __shfl_sync(kAllLanes, own.weight, term); }
};

/// `target(term)` is called by all lanes together.
template <class Unit, int kUnroll, class Target>
CROSSDOCK_STEP void copy_units(const char* source, int nbytes, const Portion& portion, const Target& target) {
  const int count = nbytes / static_cast<int>(sizeof(Unit));
  for (int first = portion.part * kUnroll * kWarp; first < count; first += portion.parts * kUnroll * kWarp) {
    const int at = first + lane();
    Unit units[kUnroll];
#pragma unroll
    for (int turn = 0; turn < kUnroll; ++turn) {
      if (at + turn * kWarp < count) units[turn] = __ldcs(reinterpret_cast<const Unit*>(source) + at + turn * kWarp);
    }
    for (int term = 0; term < portion.terms; ++term) {
      Unit* out = reinterpret_cast<Unit*>(target(term)) + at;
#pragma unroll
      for (int turn = 0; turn < kUnroll; ++turn) {
        if (at + turn * kWarp < count) __stcs(out + turn * kWarp, units[turn]);
      }
    }
  }
}

template <int kUnroll, class Target>
CROSSDOCK_STEP void copy_row(const char* source, int nbytes, bool wide, const Portion& portion, const Target& target) {
  wide ? copy_units<int4, kUnroll>(source, nbytes, portion, target)
       : copy_units<char, kUnroll>(source, nbytes, portion, target);
}

/// `stride` is from one of a term's scales to the next.
CROSSDOCK_STEP void copy_scales(const char* source, int count, int stride, const Portion& portion) {
  for (int first = 0; first < count; first += 2 * kWarp) {
    const int at[] = {first + lane(), first + lane() + kWarp};
    int words[2];
#pragma unroll
    for (int turn = 0; turn < 2; ++turn)
      words[turn] = __ldcs(reinterpret_cast<const int*>(source) + min(at[turn], count - 1));
    for (int term = 0; term < portion.terms; ++term) {
      int* out = reinterpret_cast<int*>(portion.scales(term));
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        if (at[turn] < count) out[std::int64_t{at[turn]} * stride] = words[turn];
      }
    }
  }
}

/// Numbers that one lane loads or stores at once: one, or 16 bytes of them.
template <class Number, int kCount>
struct Pack {
  static constexpr bool kWide = kCount > 1;
  static constexpr bool kPairs = kWide && sizeof(Number) == 2;
  using Raw = std::conditional_t<kWide, uint4, Number>;

  CROSSDOCK_STEP static Pack load(const char* row, int index) {
    return {__ldcs(reinterpret_cast<const Raw*>(row) + index)};
  }

  CROSSDOCK_STEP float operator[](int index) const {
    if constexpr (!kWide) {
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

  CROSSDOCK_STEP static void store(char* row, int index, const float (&values)[kCount]) {
    Raw* out = reinterpret_cast<Raw*>(row) + index;
    if constexpr (kWide) {
      __stcs(out, uint4{word(values, 0), word(values, 1), word(values, 2), word(values, 3)});
    } else {
      *out = static_cast<Number>(values[0]);
    }
  }

  // Rounding two at a time is four times as fast.
  CROSSDOCK_STEP static unsigned word(const float (&values)[kCount], int index) {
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
CROSSDOCK_STEP void sum_packs(char* target, int width, const Portion& portion) {
  using Unit = Pack<Number, kCount>;
  constexpr int kUnroll = kSumUnroll;
  const int count = width / kCount;
  for (int first = portion.part * kUnroll * kWarp; first < count; first += portion.parts * kUnroll * kWarp) {
    const int at = first + lane();
    float sums[kUnroll][kCount] = {};
    for (int term = 0; term < portion.terms; ++term) {
      // One address serves all the loads. With one each, registers run out, and the compiler issues them in turn.
      const char* row = portion.bytes(term) + std::int64_t{at} * sizeof(Unit);
      const float weight = portion.weight(term);
      Unit units[kUnroll] = {};
#pragma unroll
      for (int turn = 0; turn < kUnroll; ++turn) {
        if (turn * kWarp < count - at) units[turn] = Unit::load(row, turn * kWarp);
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
      if (at + turn * kWarp < count) Unit::store(target, at + turn * kWarp, sums[turn]);
    }
  }
}

template <class Number>
CROSSDOCK_STEP void sum_row(char* target, int width, bool wide, const Portion& portion) {
  wide ? sum_packs<Number, 16 / sizeof(Number)>(target, width, portion) : sum_packs<Number, 1>(target, width, portion);
}

/// Each lane takes eight channels, so half a warp shares a scale.
template <class Number>
CROSSDOCK_STEP void quantize_row(const char* source, Scaling scaling, int width, bool wide, const Portion& portion) {
  constexpr int kCount = 16 / sizeof(Number);
  constexpr int kTurns = kPieceChannels / kWarp / 8;
  for (int first = portion.part * kPieceChannels; first < width; first += portion.parts * kPieceChannels) {
    float values[kTurns][8] = {};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int at = first + (turn * kWarp + lane()) * 8;
#pragma unroll
      for (int index = 0; index < 8; index += kCount) {
        if (!wide || at >= width) continue;
        const auto unit = Pack<Number, kCount>::load(source, (at + index) / kCount);
#pragma unroll
        for (int inner = 0; inner < kCount; ++inner) values[turn][index + inner] = unit[inner];
      }
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        if (!wide && at + index < width)
          values[turn][index] = static_cast<float>(reinterpret_cast<const Number*>(source)[at + index]);
      }
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int at = first + (turn * kWarp + lane()) * 8;
      float largest = kLeastMagnitude;
#pragma unroll
      for (const float value : values[turn]) largest = fmaxf(largest, fabsf(value));
#pragma unroll
      for (int distance = 8; distance > 0; distance /= 2)
        largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
      float scale = __fdiv_rn(largest, kLargestFp8);
      if (scaling != Scaling::plain) scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
      const float factor = scaling == Scaling::plain ? __fdiv_rn(kLargestFp8, largest) : __frcp_rn(scale);
      Word packed = 0;
#pragma unroll
      for (int index = 0; index < 8; index += 2) {
        const float2 pair{__fmul_rn(values[turn][index], factor), __fmul_rn(values[turn][index + 1], factor)};
        packed |= Word{__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)} << (8 * index);
      }
      for (int term = 0; term < portion.terms; ++term) {
        char* out = portion.bytes(term) + at;
        char* scales = portion.scales(term);
        if (at < width && at % kScaleChannels == 0) {
          if (scaling == Scaling::packed) {
            scales[at / kScaleChannels] = static_cast<char>(__float_as_uint(scale) >> 23);
          } else {
            reinterpret_cast<float*>(scales)[at / kScaleChannels] = scale;
          }
        }
        if (wide && at < width) *reinterpret_cast<Word*>(out) = packed;
        for (int index = 0; !wide && index < min(8, width - at); ++index)
          out[index] = static_cast<char>(packed >> (8 * index));
      }
    }
  }
}

}  // namespace crossdock::ep
