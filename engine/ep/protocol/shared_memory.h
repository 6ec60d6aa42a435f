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
  /// Between nodes: the bytes that have come with this header. A later chunk's header has only this field.
  std::int64_t nbytes;

  // The receiver compares these four with its own, to detect ranks that are making different calls.
  u64 signature;
  u64 routing;
  int row_bytes;
  int scale_bytes;

  int tokens;
  int overflows;  ///< Not 0 if the sender had more than `max_tokens` tokens, and so sends none.

  /// In a dispatch: the sender stores tokens in their final rows, and offers `pool_bytes` at `offset` for the rows that
  /// it receives. In a combine: peers may read the sender's expert outputs directly, at `offset`.
  int in_place;
  int loan;  ///< The loan in which `offset` counts, or -1 for the sender's arena.
  std::int64_t offset;
  std::int64_t pool_bytes;
};

/// The byte offset of the scales when FP8 rows and their scales share one block of the pool.
CROSSDOCK_HOST_DEVICE std::int64_t scales_offset(std::int64_t rows, int row_bytes) {
  return round_up(rows * row_bytes, 256);
}

/// Numbers the rows that cross between one rank and one node, which are packed in the order of their tokens. A dispatch
/// sends a row for each token that needs the node, and a combine may instead return one for each entry that does.
///
/// For each way of counting, it has a running count before each token, and after the last. Only differences have a
/// meaning, so the index serves chunks of any size.
struct PackingIndex {
  CROSSDOCK_HOST_DEVICE static int words_for(int tokens) { return 2 * (tokens + 1); }

  /// The index may have come from a peer, so the result is kept from 0 to `most`.
  CROSSDOCK_HOST_DEVICE int rows_between(int first_token, int token, bool by_entry, int most) const {
    const int* counts = by_entry ? words + tokens + 1 : words;
    const unsigned rows = static_cast<unsigned>(counts[token]) - static_cast<unsigned>(counts[first_token]);
    return rows < static_cast<unsigned>(most) ? static_cast<int>(rows) : most;
  }

  int* words;
  int tokens;
};

/// A view of what one rank sends in one window: a head, and then the rows of each chunk, each row with its scales. The
/// head is written only in a call's first window. It has a header, and in a dispatch counts, the entries of all the
/// call's tokens, and between nodes a PackingIndex.
class TokenMessage {
 public:
  static_assert(sizeof(MessageHeader) <= MessageLayout::kHeaderBytes);

  CROSSDOCK_HOST_DEVICE TokenMessage(char* bytes, const Shape& shape) : bytes_(bytes), shape_(shape) {}

  CROSSDOCK_HOST_DEVICE char* bytes() const { return bytes_; }
  CROSSDOCK_HOST_DEVICE MessageHeader& header() const { return *reinterpret_cast<MessageHeader*>(bytes_); }
  /// A dispatch puts the number of rows for each bin here. An in-place combine puts the first row of each source rank.
  CROSSDOCK_HOST_DEVICE int* counts() const { return reinterpret_cast<int*>(bytes_ + MessageLayout::kHeaderBytes); }
  CROSSDOCK_HOST_DEVICE Entry* entries() const {
    return reinterpret_cast<Entry*>(bytes_ + shape_.message_layout.entries_at);
  }

  // These take the number of tokens that the message's rank has dispatched.
  CROSSDOCK_HOST_DEVICE PackingIndex packing(int tokens) const {
    return {reinterpret_cast<int*>(entries() + std::int64_t{tokens} * shape_.top_k), tokens};
  }
  CROSSDOCK_HOST_DEVICE MessageHeader& header_of(int tokens, Chunk chunk) const {
    return *reinterpret_cast<MessageHeader*>(bytes_ + shape_.message_layout.chunk_at(tokens, chunk));
  }
  CROSSDOCK_HOST_DEVICE char* rows(int tokens, Chunk chunk) const {
    return bytes_ + shape_.message_layout.rows_at(tokens, chunk);
  }

 private:
  char* bytes_;
  const Shape& shape_;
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

/// A word for each buffer, place in a window, and sending rank. It is raised to the window's number once that chunk can
/// be read. Windows are numbered from 1, so flags never need clearing.
using ChunkFlags = u64[kBuffers * kMaxChunks * kMaxRanks];

/// The words that the ranks of a node store to.
struct Flags {
  ChunkFlags ready;                       ///< A gateway raises those of the ranks whose tokens it receives.
  u64 counts_ready[kBuffers][kMaxRanks];  ///< The peer's head can be read, but perhaps not its rows.
  u64 done_reading[kMaxRanks];  ///< Set to a step's number plus one once the peer has read its expert outputs in place.
  u64 peer_failure;             ///< A peer's packed Failure.
};

/// The value of `ProxyMailbox::gone` when a transfer to the rank has timed out. Any other value but 0 means that the
/// rank has died or left.
inline constexpr u64 kUnreachable = u64{1} << 32;

/// One iteration of a step usually queues at most one command for each rank.
inline constexpr int kQueuedCommands = 2 * kMaxRanks;

/// Host memory through which a rank's stages, its proxy thread and its peers' proxies talk to each other.
struct ProxyMailbox {
  ChunkFlags arrived;  ///< The counters of the peers' writes to this rank's relay.

  // Peers' proxies change these with remote atomics.
  u64 peer_failure;  ///< A peer's packed Failure.
  u64 gone[kMaxRanks];
  u64 heartbeats[kMaxRanks];         ///< Goes up while that rank is itself stuck in a slow wait.
  u64 heartbeat_replies[kMaxRanks];  ///< Goes up when that rank's proxy answers this rank's heartbeats.

  // This rank's proxy stores these.
  u64 silent[kMaxRanks];  ///< Not 0 while that rank has left heartbeats unanswered for about the timeout.

  alignas(128) device::protocol::HostWords channel;  ///< The host's part of `RankState::channel`.

  /// This rank's Lender stores the address at which it has mapped each loan of each rank, or 0.
  alignas(128) u64 loans[kMaxLoans][kMaxRanks];

  // This rank's stages store these.
  u64 commands[kQueuedCommands * device::CommandQueue::kCommandWords];
  u64 failure;
  u64 slow_wait_time;  ///< Keeps changing while a wait is slow, which makes the proxy send heartbeats.
  u64 masked[kMaxRanks];
  u64 loan_uses[kMaxLoans];  ///< The latest use of each of this rank's loans that has ended.
  // The sizes that an exact dispatch reports to the host.
  u64 rows[kCallSlots];
  u64 most_tokens[kCallSlots];
  u64 overflows[kCallSlots];
  int counts[kCallSlots][kMaxExperts];
};

}  // namespace crossdock::ep
