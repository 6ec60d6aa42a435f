#pragma once

#include <algorithm>
#include <cstdint>

#include "engine/compression/format.h"
#include "engine/os/system.h"

namespace crossdock::compression {

/// Prefetches the memory of a later block while the codec works on this one: some of the values, and some of the
/// frame.
///
/// The processor's own prefetching stops at the end of a page, and a block is a page long. A core also has only a dozen
/// or so misses outstanding, so one burst of prefetches would stall it. They are therefore spread over the arithmetic.
class Prefetcher {
 public:
  /// Only its first kBlockBytes count. It need not be mapped, since a prefetch never faults.
  struct Range {
    std::uint64_t address = 0;
    std::uint64_t length = 0;
  };

  /// This many steps cover both ranges.
  static constexpr unsigned kSteps = kBlockBytes / 64;

  Prefetcher(Range values, Range frame)
      : values_(values.address),
        frame_(frame.address),
        values_stride_(stride_of(values)),
        frame_stride_(stride_of(frame)) {}

  CROSSDOCK_CODEC_INLINE void advance(unsigned steps) {
    constexpr int kToL2 = 2;
#pragma GCC unroll 4
    for (unsigned step = 0; step < steps; ++step, values_ += values_stride_, frame_ += frame_stride_) {
      __builtin_prefetch(os::pointer(values_), 0, kToL2);
      __builtin_prefetch(os::pointer(frame_), 0, kToL2);
    }
  }

 private:
  static std::uint64_t stride_of(Range range) { return std::min<std::uint64_t>(range.length, kBlockBytes) / kSteps; }

  std::uint64_t values_;
  std::uint64_t frame_;
  std::uint64_t values_stride_;
  std::uint64_t frame_stride_;
};

}  // namespace crossdock::compression
