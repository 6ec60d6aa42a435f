#pragma once

// The layout of the memory that other ranks read or write. Any change here needs a new wire version.

#include "engine/ep/protocol/shape.h"

namespace crossdock::ep {

/// One of a token's top-k choices.
struct Entry {
  std::int16_t expert;  ///< -1 means no expert.
  std::int16_t label;   ///< The id that the receiver reports beside the row: `expert`, unless the call has labels.
  /// In a message: the index of the token's row among the sender's rows for the same bin. A token has one row in a bin,
  /// however many of its entries name that bin. In a handle, for a local expert: the index of the received row.
  int position;
  float weight;
};

struct MessageHeader {
  // The receiver compares these four with its own, to detect ranks that are making different calls.
  u64 signature;
  u64 routing;
  int row_bytes;
  int scale_bytes;

  int tokens;
  int overflows;  ///< Not 0 if the sender had more than `max_tokens` tokens, and so sends none.

  // The sender's proxy reads these three, and `layout`, to find the rows that it must write to each node.
  int top_k;
  int local_experts;
  int rows_per_token;

  /// In a dispatch: the sender stores tokens in their final rows, and offers `pool_bytes` at `pool_offset` for the rows
  /// that it receives. In a combine: peers may read the sender's expert outputs directly, at `pool_offset`.
  int in_place;
  std::int64_t pool_offset;  ///< From the start of the sender's arena.
  std::int64_t pool_bytes;
  MessageLayout layout;
};

/// The byte offset of the scales when FP8 rows and their scales share one block of the pool.
CROSSDOCK_HOST_DEVICE std::int64_t scales_offset(std::int64_t rows, int row_bytes) {
  return round_up(rows * row_bytes, 256);
}

/// A view of what one rank sends in one step: a header, counts, entries, scales and rows. Rows are indexed by token, so
/// a token that isn't sent leaves a gap.
class TokenMessage {
 public:
  static constexpr std::int64_t kCountsAt = 128;
  static_assert(sizeof(MessageHeader) <= kCountsAt);

  CROSSDOCK_HOST_DEVICE TokenMessage(char* bytes, const MessageLayout& layout) : bytes_(bytes), layout_(layout) {}
  CROSSDOCK_HOST_DEVICE TokenMessage(char* bytes, const Shape& shape) : TokenMessage(bytes, shape.message_layout) {}

  CROSSDOCK_HOST_DEVICE MessageHeader& header() const { return *reinterpret_cast<MessageHeader*>(bytes_); }
  /// A dispatch puts the number of rows for each bin here. An in-place combine puts the first row of each source rank.
  CROSSDOCK_HOST_DEVICE int* counts() const { return reinterpret_cast<int*>(bytes_ + kCountsAt); }
  CROSSDOCK_HOST_DEVICE Entry* entries() const { return reinterpret_cast<Entry*>(bytes_ + layout_.entries_at); }
  /// A combine has these in place of the entries: one word for each token, with a bit for each row that it has.
  CROSSDOCK_HOST_DEVICE int* row_masks() const { return reinterpret_cast<int*>(bytes_ + layout_.entries_at); }
  CROSSDOCK_HOST_DEVICE char* scales() const { return bytes_ + layout_.scales_at; }
  CROSSDOCK_HOST_DEVICE char* rows() const { return bytes_ + layout_.rows_at; }

 private:
  char* bytes_;
  const MessageLayout& layout_;
};

/// Why a group has stopped. A failure packs into one word that is never 0, so one atomic store can publish it.
struct Failure {
  enum class Cause : std::uint8_t {
    silent = 1,      ///< The rank timed out.
    gone,            ///< The rank has died, or has left the group.
    bad_expert,      ///< The rank gave an expert id that is out of range.
    different_call,  ///< The rank's message is not from the call that the reporter is making.
    too_many_rows,   ///< More rows arrived at the rank than its output holds.
    masked,          ///< The reporter has masked the rank.
    closed,          ///< A CUDA graph was replayed after its group had closed.
    overlapped,      ///< The rank replayed a CUDA graph while a call was in flight.
    abandoned,       ///< The rank was interrupted, or dropped a call between its halves.
    late,            ///< The rank answers heartbeats, but the late timeout has passed.
  };

  Cause cause;
  int rank;      ///< The rank that is at fault.
  int reporter;  ///< The rank that detected the failure.

  CROSSDOCK_HOST_DEVICE u64 pack() const {
    return static_cast<u64>(cause) | static_cast<u64>(rank) << 16 | static_cast<u64>(reporter) << 32;
  }
  static Failure unpack(u64 word) {
    return {static_cast<Cause>(word & 0xff), static_cast<int>(word >> 16 & 0xffff),
            static_cast<int>(word >> 32 & 0xffff)};
  }
};

/// The words that peers store to, indexed by the peer's rank. A flag is raised for step n by storing n + 1, so flags
/// never need clearing.
struct Flags {
  u64 ready[kBuffers][kMaxRanks];         ///< The peer's whole message can be read.
  u64 counts_ready[kBuffers][kMaxRanks];  ///< The peer's header and counts can be read, but perhaps not its rows.
  u64 done_reading[kMaxRanks];            ///< The peer has finished reading this rank's expert outputs in place.
  u64 peer_failure;                       ///< A peer's packed Failure.
};

/// The value of `ProxyMailbox::gone` when a transfer to the rank has timed out. Any other value but 0 means that the
/// rank has died or left.
inline constexpr u64 kUnreachable = u64{1} << 32;

/// Host memory through which a rank's stages, its proxy thread and its peers' proxies talk to each other.
struct ProxyMailbox {
  // Peers' proxies change these with remote atomics.
  u64 peer_failure;  ///< A peer's packed Failure.
  u64 gone[kMaxRanks];
  u64 heartbeats[kMaxRanks];         ///< Goes up while that rank is itself stuck in a slow wait.
  u64 heartbeat_replies[kMaxRanks];  ///< Goes up when that rank's proxy answers this rank's heartbeats.

  // This rank's proxy stores these.
  u64 silent[kMaxRanks];  ///< Not 0 while that rank has left heartbeats unanswered for about the timeout.

  // This rank's stages store these.
  u64 failure;
  u64 slow_wait_time;  ///< Keeps changing while a wait is slow, which makes the proxy send heartbeats.
  u64 masked[kMaxRanks];
  /// The proxy's command queue. A command is twice the flag of a step whose messages are staged, plus 1 for a combine.
  u64 commands[kBuffers];
  // The sizes that an exact dispatch reports to the host.
  u64 rows[kCallSlots];
  u64 overflows[kCallSlots];
  int counts[kCallSlots][kMaxExperts];

  std::uint32_t doorbell;  ///< The futex on which the proxy sleeps.
};

}  // namespace crossdock::ep
