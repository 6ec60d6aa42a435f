#pragma once

// The limits, number formats and dimensions on which the rest of the protocol is built.
//
// Every header in this folder is compiled twice: for one host thread by host/, and for a GPU by cuda/.
// docs/internals/experts.md explains the protocol and its terms.

#include <bit>
#include <cstdint>

#include "crossdock/device.h"

// CROSSDOCK_DEVICE marks a function that runs only on the group's device: the GPU under nvcc, and otherwise the CPU.
// CROSSDOCK_RARE marks one that is kept out of line, so that the usual path stays short. For the same reason,
// CROSSDOCK_ROLLED keeps nvcc from unrolling a loop.
#ifdef __CUDACC__
#define CROSSDOCK_DEVICE __device__ __forceinline__
#define CROSSDOCK_RARE __device__ __noinline__
#define CROSSDOCK_ROLLED _Pragma("unroll 1")
#else
#define CROSSDOCK_DEVICE inline
#define CROSSDOCK_RARE
#define CROSSDOCK_ROLLED
#endif

namespace crossdock::ep {

using device::u64;

inline constexpr int kMaxRanks = 1024;
inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxAlign = 1 << 16;

/// How many calls may have sent and not yet received. Each such call holds one call slot.
inline constexpr int kCallSlots = 2;
/// Even steps and odd steps have two buffers each, which their windows use in turn.
inline constexpr int kBuffers = 2 * kCallSlots;
/// The most chunks in one window.
inline constexpr int kMaxChunks = 8;
/// How many allocations of its caller's a rank may lend to its peers.
inline constexpr int kMaxLoans = 32;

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
  const unsigned sum = static_cast<unsigned>(one) + static_cast<unsigned>(other);
  return static_cast<int>(sum < 0x7fffffff ? sum : 0x7fffffff);
}

/// Divides a number below 2^31 by a multiplication and a shift. A division takes a GPU thread ten times as long.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value)
      : shift_(31 + static_cast<unsigned>(std::bit_width(static_cast<unsigned>(value - 1)))),
        factor_(static_cast<unsigned>((u64{1} << shift_) / static_cast<unsigned>(value) + 1)) {}

  CROSSDOCK_HOST_DEVICE friend int operator/(int number, Divisor divisor) {
    return static_cast<int>(u64{static_cast<unsigned>(number)} * divisor.factor_ >> divisor.shift_);
  }

 private:
  unsigned shift_;
  unsigned factor_;
};

/// A run of `Shape::chunk_tokens` tokens of every rank, which moves as one piece.
struct Chunk {
  int index = -1;  ///< Within the call. -1 stands for no chunk.
  int window = 0;  ///< Within the call.
  int place = 0;   ///< Within the window.

  CROSSDOCK_HOST_DEVICE explicit operator bool() const { return index >= 0; }
};

/// Where the parts of a TokenMessage lie. The offsets depend only on the call, so that a call captured in a CUDA graph
/// stays valid after the group has grown.
struct MessageLayout {
  /// The room for a header, before the head's counts and before each chunk's rows.
  static constexpr int kHeaderBytes = 128;

  int entries_at;
  int scales_at;   ///< Within a row.
  int row_stride;  ///< The bytes of a row and its scales, with their padding.
  /// The head is all that comes before the rows. Between nodes, it grows with the sender's tokens, so it has no gaps.
  int head_bytes_per_token;
  std::int64_t fixed_head_bytes;
  std::int64_t chunk_stride;
  std::int64_t window_stride;  ///< From one source's sums to the next, where a rank stages them.

  CROSSDOCK_HOST_DEVICE std::int64_t rows_at(int tokens, Chunk chunk) const {
    const std::int64_t head = fixed_head_bytes + std::int64_t{head_bytes_per_token} * tokens;
    return ((head + kHeaderBytes - 1) & -std::int64_t{kHeaderBytes}) + chunk.place * chunk_stride;
  }
  /// Where the bytes begin that cross to another node. The first chunk takes the head along.
  CROSSDOCK_HOST_DEVICE std::int64_t chunk_at(int tokens, Chunk chunk) const {
    return chunk.index == 0 ? 0 : rows_at(tokens, chunk) - kHeaderBytes;
  }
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
  bool is_gateway;     ///< The group has several nodes, and this rank's node has several ranks.
  bool host_relay;     ///< The relays are in host memory, and only their owners read them.
  int chunk_tokens;
  int window_chunks;
  Divisor by_ranks;
  Divisor by_top_k;
  Divisor by_local_experts;
  Divisor by_max_tokens;
  u64 timeout_ns;
  u64 late_timeout_ns;  ///< If not 0, a rank that answers heartbeats is waited for this long instead.
  MessageLayout message_layout;

  /// Whether peers may store and read rows in this rank's own tensors. They can only if all ranks map each other's
  /// memory, and all know every count, which ranks that may disagree on who is masked do not.
  bool allows_in_place() const { return nodes == 1 && !mask_failures; }

  CROSSDOCK_HOST_DEVICE int window_tokens() const { return chunk_tokens * window_chunks; }
  CROSSDOCK_HOST_DEVICE int first_token_of(Chunk chunk) const { return chunk.index * chunk_tokens; }
  /// How many of a rank's tokens lie in the chunk.
  CROSSDOCK_HOST_DEVICE int tokens_in(Chunk chunk, int tokens) const {
    const int rest = tokens - first_token_of(chunk);
    return rest < 0 ? 0 : (rest < chunk_tokens ? rest : chunk_tokens);
  }

  CROSSDOCK_HOST_DEVICE int rank_of(int expert) const { return expert / by_local_experts; }

  /// A bin is a destination of rows: an expert with `expand`, and otherwise a rank. Received rows are ordered by bin,
  /// then by source rank, then by token.
  CROSSDOCK_HOST_DEVICE int bins() const { return expand ? experts : ranks; }
  CROSSDOCK_HOST_DEVICE int local_bins() const { return expand ? local_experts : 1; }
  CROSSDOCK_HOST_DEVICE int bin_of(int expert) const { return expand ? expert : rank_of(expert); }
  /// A message's counts begin with one for each bin. This is the index at which those for each expert begin.
  CROSSDOCK_HOST_DEVICE int expert_counts_at() const { return expand ? 0 : ranks; }
};

}  // namespace crossdock::ep
