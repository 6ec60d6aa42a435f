#pragma once

// The memory that ranks share, and that a rank shares with its kernels. docs/architecture.md describes the protocol.

#include <cstdint>

#ifdef __CUDACC__
#define CROSSDOCK_ANYWHERE __host__ __device__ __forceinline__
#else
#define CROSSDOCK_ANYWHERE inline
#endif

namespace crossdock::ep {

inline constexpr int kMaxRanks = 1024;
inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxAlign = 1 << 16;
inline constexpr int kScaleChannels = 128;
/// A scale is the largest magnitude of its channels, but at least the first of these, over the second.
inline constexpr float kLeastMagnitude = 1e-4F;
inline constexpr float kLargestFp8 = 448;
/// Steps that may be sent and not yet received.
inline constexpr int kLanes = 2;
/// A rank sends step n + 4 only after it has received n + 2, which each peer sent only after it had received n. So a
/// slot is free again with no acknowledgement.
inline constexpr int kSlots = 2 * kLanes;

using Word = unsigned long long;

enum class Element : std::uint8_t { bf16, fp16, fp32, byte };
/// Of FP8 rows: as floats; raised to powers of two; and those as one byte each, the exponent.
enum class Scaling : std::uint8_t { none, plain, rounded, packed };

CROSSDOCK_ANYWHERE int bytes_of(Element element) {
  if (element == Element::byte) return 1;
  return element == Element::fp32 ? 4 : 2;
}
CROSSDOCK_ANYWHERE std::int64_t round_up(std::int64_t value, std::int64_t unit) {
  return (value + unit - 1) / unit * unit;
}

/// For counts, which are never negative.
CROSSDOCK_ANYWHERE int add_saturating(int one, int other) {
  return one > 0x7fffffff - other ? 0x7fffffff : one + other;
}

/// One of a token's top k.
struct Entry {
  std::int16_t expert;  ///< Or -1.
  std::int16_t label;   ///< The id that is reported beside its row: `expert`, unless the call has labels.
  /// Its place among its sender's rows for the same bin; a token has one row in a bin, however many entries. In a
  /// handle, for a local expert, its row.
  int position;
  float weight;
};

/// Where the parts of a parcel start, after its header and counts. They depend on the call alone, so that a captured
/// call stays right in a group that has grown.
struct ParcelLayout {
  std::int64_t entries_at;
  std::int64_t scales_at;
  std::int64_t rows_at;
};

struct Header {
  /// These four are equal on ranks that make the same call.
  Word signature;
  Word routing;
  int row_bytes;
  int scale_bytes;
  int tokens;
  int overflows;  ///< It has more tokens than there is room for, and sends none.
  /// These three are for its own proxy.
  int top_k;
  int local_experts;
  int rows_a_token;
  /// In a dispatch: it stores rows in their final place, and takes them there if they fit in `room`. In a combine: its
  /// experts' results may be read where they are.
  int direct;
  std::int64_t offset;  ///< Of either, in its arena.
  std::int64_t room;
  ParcelLayout parts;  ///< For its own proxy.
};

/// Where the scales lie in a result of FP8 rows.
CROSSDOCK_ANYWHERE std::int64_t scales_offset(std::int64_t rows, int row_bytes) {
  return round_up(rows * row_bytes, 256);
}

/// The group's, but for what a call's routing replaces.
struct Shape {
  int rank;
  int ranks;
  int nodes;
  int experts;
  int top_k;
  int local_experts;
  int max_tokens;
  int align;
  int slab;     ///< If not 0, each expert has this many rows, live or not.
  bool expand;  ///< A row for each token and expert, or else for each token and rank.
  bool masks;
  bool alone;  ///< There are several nodes, and this rank is all of its own.
  Word timeout_ns;
  Word late_timeout_ns;  ///< If not 0, a rank that answers heartbeats gets this long instead.
  ParcelLayout parts;

  CROSSDOCK_ANYWHERE int rank_of(int expert) const { return expert / local_experts; }
  /// Rows are ordered by bin, then source rank, then token.
  CROSSDOCK_ANYWHERE int bins() const { return expand ? experts : ranks; }
  CROSSDOCK_ANYWHERE int local_bins() const { return expand ? local_experts : 1; }
  CROSSDOCK_ANYWHERE int bin_of(int expert) const { return expand ? expert : rank_of(expert); }
  /// Where the counts by expert start among a parcel's counts, which are first by bin.
  CROSSDOCK_ANYWHERE int expert_counts_at() const { return expand ? 0 : ranks; }
};

/// What one rank sends in one step. Rows are found by their token's index.
class Parcel {
 public:
  static constexpr std::int64_t kCountsAt = 128;
  static_assert(sizeof(Header) <= kCountsAt);

  CROSSDOCK_ANYWHERE Parcel(char* bytes, const ParcelLayout& parts) : bytes_(bytes), parts_(parts) {}
  CROSSDOCK_ANYWHERE Parcel(char* bytes, const Shape& shape) : Parcel(bytes, shape.parts) {}

  CROSSDOCK_ANYWHERE Header& header() const { return *reinterpret_cast<Header*>(bytes_); }
  /// In a direct combine, the first row of each source instead.
  CROSSDOCK_ANYWHERE int* counts() const { return reinterpret_cast<int*>(bytes_ + kCountsAt); }
  CROSSDOCK_ANYWHERE Entry* entries() const { return reinterpret_cast<Entry*>(bytes_ + parts_.entries_at); }
  /// In a combine, instead of the entries: a bit for each row that each token has.
  CROSSDOCK_ANYWHERE int* marks() const { return reinterpret_cast<int*>(bytes_ + parts_.entries_at); }
  CROSSDOCK_ANYWHERE char* scales() const { return bytes_ + parts_.scales_at; }
  CROSSDOCK_ANYWHERE char* rows() const { return bytes_ + parts_.rows_at; }

 private:
  char* bytes_;
  const ParcelLayout& parts_;
};

/// What a dispatch leaves for its combines: an array of 32-bit words that its caller owns.
class Handle {
 public:
  CROSSDOCK_ANYWHERE Handle(int* words, const Shape& shape) : words_(words), shape_(shape) {}

  CROSSDOCK_ANYWHERE static std::int64_t entries_at(const Shape& shape) { return 1 + 2 * shape.ranks + shape.bins(); }

  CROSSDOCK_ANYWHERE static int step_of(const int* words) { return words[0]; }

  CROSSDOCK_ANYWHERE int& step() const { return words_[0]; }
  CROSSDOCK_ANYWHERE int& tokens(int source) const { return words_[1 + source]; }
  /// Whether the source has stored its rows here itself.
  CROSSDOCK_ANYWHERE int& stored(int source) const { return words_[1 + shape_.ranks + source]; }
  CROSSDOCK_ANYWHERE int& first_row(int local_bin, int source) const {
    return words_[1 + (2 + local_bin) * shape_.ranks + source];
  }
  CROSSDOCK_ANYWHERE Entry& entry(int source, int token, int k) const {
    const std::int64_t index = (std::int64_t{source} * shape_.max_tokens + token) * shape_.top_k + k;
    return reinterpret_cast<Entry*>(words_ + entries_at(shape_))[index];
  }

 private:
  int* words_;
  const Shape& shape_;
};

/// Why a group has stopped. It fits in a word, and is never 0.
struct Failure {
  enum class Cause : std::uint8_t {
    silent = 1,
    gone,
    bad_expert,
    out_of_step,
    too_many_rows,
    masked,
    closed,
    overlapped,
    abandoned,
    late
  };

  Cause cause;
  int culprit;
  int witness;

  CROSSDOCK_ANYWHERE Word word() const {
    return static_cast<Word>(cause) | static_cast<Word>(culprit) << 16 | static_cast<Word>(witness) << 32;
  }
  static Failure of(Word word) {
    return {static_cast<Cause>(word & 0xff), static_cast<int>(word >> 16 & 0xffff),
            static_cast<int>(word >> 32 & 0xffff)};
  }
};

/// Words that peers store to. Each flag holds its step's number plus one.
struct Flags {
  Word sent[kSlots][kMaxRanks];
  Word counted[kSlots][kMaxRanks];  ///< The header and the counts are there, if not yet the rows.
  Word pulled[kMaxRanks];           ///< It has finished reading the results of this rank's experts.
  Word alarm;                       ///< A peer's Failure.
};

/// For Desk::gone, when a transfer to the rank has timed out. Any other value means that it has died or left.
inline constexpr Word kUnreachable = Word{1} << 32;

/// Host memory that kernels and the proxy share.
struct Desk {
  // Peers' proxies change these.
  Word alarm;
  Word gone[kMaxRanks];
  Word pulses[kMaxRanks];      ///< It goes up while that rank lives, and is itself held up.
  Word heartbeats[kMaxRanks];  ///< It goes up when that rank's proxy answers this rank's pulses.

  // The proxy stores these.
  Word silent[kMaxRanks];  ///< Not 0 while that rank has left pulses unanswered for about the timeout.

  // Kernels store these.
  Word failure;
  Word waiting;  ///< It changes while a wait is slow.
  Word masked[kMaxRanks];
  /// The queue to the proxy: twice the flag of a step whose parcels are ready, plus one for a combine.
  Word commands[kSlots];
  /// Of an exact dispatch.
  Word rows[kLanes];
  Word overflows[kLanes];
  int counts[kLanes][kMaxExperts];
  std::uint32_t doorbell;
};

/// A rank, as this one sees it.
struct Contact {
  int node;
  int replier;  ///< The rank that sends its node's sums here.
  int gateway;  ///< The rank of this node in whose memory its dispatch is.
  /// These are null unless it is on this node.
  Flags* flags;
  char* arena;
  char* slots[kSlots];
  /// Where its dispatch is read, and the flag of the first slot for that: its own memory, or a gateway's.
  char* parcels[kSlots];
  Word* parcel_flag;
  /// Where this node's sums for it are left, if this rank is its gateway.
  char* answers[kSlots];
  /// Where its node's sums arrive, if it is a replier.
  char* replies[kSlots];
  Word* reply_flag;
};

/// A mask that the caller has asked for can be lifted until a step has gone on without that rank.
enum class Mask : int { none, asked, applied };

/// A rank's own memory on its device. Captured graphs hold its address, and find all else through it.
struct State {
  Word failure;
  Word next_step;
  Word received;  ///< Every step before this one.
  Word steps[kLanes];
  bool busy[kLanes];
  unsigned finished_blocks;
  int any_lender;
  Desk* desk;
  char* far_parcels[kSlots];  ///< What the proxy sends to other nodes.
  Contact contacts[kMaxRanks];
  Mask masked[kMaxRanks];
  // For the direct call that is under way.
  char* their_rows[kMaxRanks];
  char* their_scales[kMaxRanks];
  int first_rows[kMaxExperts];
};

/// One kernel each, in this order. A call skips those that it doesn't need.
enum class Stage : std::uint8_t { count, send, meet, gather, share, await_shares, forward, finish, abandon, mask };

/// The arguments of a dispatch or a combine.
struct Call {
  Shape shape;
  State* state;
  int lane;
  bool combines;
  bool fused;  ///< Its first half ends with the wait of its second.
  bool direct;
  Scaling scaling;  ///< How the sender quantizes.
  bool exact;       ///< The host needs to know how many rows there are.
  bool weighted;    ///< Each rank's share is, by the weights of the dispatch.
  Element element;
  int width;
  int row_bytes;
  int scale_bytes;
  int tokens;
  int rows;
  unsigned sms;
  std::int64_t pool_offset;
  std::int64_t pool_room;
  int* handle;
  const char* input;
  char* output;
  /// Of this rank's tokens. A combine has them only if it keeps rows apart. The weights are 1 if null.
  const std::int64_t* experts;
  const float* weights;
  std::int64_t* waits;  ///< Null, or the nanoseconds spent waiting for each rank.

  // Only for a dispatch. ExpertGroup::Tokens and Arrivals describe them.
  bool overflows;
  bool keeps_weights;
  int scale_panel;
  const char* input_scales;
  const std::int64_t* labels;
  const int* forward_handle;
  int* counts;
  int* offsets;
  std::int64_t* ranges;
  char* scales;
  std::int64_t* row_experts;
  float* row_weights;
  int* row_tokens;

  // Only for a combine. ExpertGroup::Results describes them.
  bool apart;
  bool by_slot;
  std::uint8_t gradient;
  std::int64_t input_stride;
  const char* biases[2];

  CROSSDOCK_ANYWHERE bool quantizes() const { return scaling != Scaling::none; }
  CROSSDOCK_ANYWHERE int rows_a_token() const { return apart ? shape.top_k : 1; }
};

}  // namespace crossdock::ep
