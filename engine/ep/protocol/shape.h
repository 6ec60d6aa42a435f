#pragma once

// The limits, number formats and dimensions on which the rest of the protocol is built.
//
// Every header in this folder is compiled twice: for one host thread by host/, and for a GPU by cuda/.
// docs/internals/experts.md explains the protocol and its terms.

#include <cstdint>

// CROSSDOCK_HOST_DEVICE marks a function that both kernels and host code call. CROSSDOCK_DEVICE marks one that runs
// only on the group's device: the GPU under nvcc, and otherwise the CPU.
#ifdef __CUDACC__
#define CROSSDOCK_HOST_DEVICE __host__ __device__ __forceinline__
#define CROSSDOCK_DEVICE __device__ __forceinline__
#else
#define CROSSDOCK_HOST_DEVICE inline
#define CROSSDOCK_DEVICE inline
#endif

namespace crossdock::ep {

/// The type that CUDA's 64-bit atomics take. On Linux, std::uint64_t is a different type.
using u64 = unsigned long long;

inline constexpr int kMaxRanks = 1024;
inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxAlign = 1 << 16;

/// How many calls may have sent and not yet received. Each such call holds one call slot.
inline constexpr int kCallSlots = 2;
/// Step n stages its rows in buffer n % kBuffers. A rank sends step n + 4 only after it has received step n + 2, which
/// each peer sent only after it had received step n. So a buffer is free again without any acknowledgement.
inline constexpr int kBuffers = 2 * kCallSlots;

/// The type of a row's values. Rows of bytes can be dispatched, but neither quantized nor summed.
enum class Element : std::uint8_t { bf16, fp16, fp32, byte };

/// Whether a dispatch quantizes its rows to FP8 E4M3, and in what form the scales arrive.
enum class Fp8Mode : std::uint8_t {
  none,
  float_scales,
  power_of_two_scales,  ///< Floats, each rounded up to a power of two.
  ue8m0_scales,         ///< The exponents of those powers of two, one byte each.
};

/// Each group of this many channels has one scale: max(its largest magnitude, kLeastMagnitude) / kLargestFp8.
inline constexpr int kScaleChannels = 128;
inline constexpr float kLeastMagnitude = 1e-4F;
inline constexpr float kLargestFp8 = 448;

CROSSDOCK_HOST_DEVICE int bytes_of(Element element) {
  if (element == Element::byte) return 1;
  return element == Element::fp32 ? 4 : 2;
}

CROSSDOCK_HOST_DEVICE std::int64_t round_up(std::int64_t value, std::int64_t unit) {
  return (value + unit - 1) / unit * unit;
}

/// Adds two counts, neither of which may be negative.
CROSSDOCK_HOST_DEVICE int add_saturating(int one, int other) {
  return one > 0x7fffffff - other ? 0x7fffffff : one + other;
}

/// The byte offsets of the parts of a TokenMessage that follow its header and counts. The offsets depend only on the
/// call, so that a call captured in a CUDA graph stays valid after the group has grown.
struct MessageLayout {
  std::int64_t entries_at;
  std::int64_t scales_at;
  std::int64_t rows_at;
};

/// The dimensions of one call: those of its group, with the call's own routing in place of the group's limits.
struct Shape {
  int rank;
  int ranks;
  int nodes;
  int experts;
  int top_k;
  int local_experts;
  int max_tokens;
  int align;           ///< Each expert's received rows start at a multiple of this.
  int slab_rows;       ///< If not 0, each expert gets this many rows, however many tokens arrive.
  bool expand;         ///< True gives a row for each token and expert; false, a row for each token and rank.
  bool mask_failures;  ///< A rank that fails is left out of later steps, instead of stopping the group.
  bool alone_on_node;  ///< The group has several nodes, and this rank is the only one on its node.
  u64 timeout_ns;
  u64 late_timeout_ns;  ///< If not 0, a rank that answers heartbeats is waited for this long instead.
  MessageLayout message_layout;

  CROSSDOCK_HOST_DEVICE int rank_of(int expert) const { return expert / local_experts; }

  /// A bin is a destination of rows: an expert with `expand`, and otherwise a rank. Received rows are ordered by bin,
  /// then by source rank, then by token.
  CROSSDOCK_HOST_DEVICE int bins() const { return expand ? experts : ranks; }
  CROSSDOCK_HOST_DEVICE int local_bins() const { return expand ? local_experts : 1; }
  CROSSDOCK_HOST_DEVICE int bin_of(int expert) const { return expand ? expert : rank_of(expert); }
  /// A message's counts begin with one for each bin. This is the index at which those for each expert begin.
  CROSSDOCK_HOST_DEVICE int expert_counts_at() const { return expand ? 0 : ranks; }
};

}  // namespace crossdock::ep
