#pragma once

// The state that is private to one rank. No peer reads it, so its layout is no part of the wire format.

#include "engine/ep/protocol/shared_memory.h"

namespace crossdock::ep {

/// Where this rank finds the memory that it shares with one rank of the group, which may be itself.
struct PeerView {
  int node;
  int sum_sender;  ///< The rank of the peer's node that sends that node's sums to this rank.
  int gateway;     ///< The rank of this node in whose memory the peer's dispatched tokens can be read.

  // The peer's own memory. These are null unless the peer is on this node.
  Flags* flags;
  char* arena;
  char* buffers[kBuffers];

  /// Where the peer's dispatch message is read: in its own memory, or in its gateway's.
  char* messages[kBuffers];
  u64* message_flag;  ///< The ready flag of `messages[0]`.
  /// Where this node's sums for the peer's tokens are staged. Null unless this rank is the peer's gateway.
  char* outgoing_sums[kBuffers];
  /// Where the sums of the peer's node arrive. Null unless the peer is that node's `sum_sender`.
  char* incoming_sums[kBuffers];
  u64* incoming_sums_flag;  ///< The ready flag of `incoming_sums[0]`.
};

/// A mask that the caller has requested can be lifted until a step applies it, by going on without that rank.
enum class MaskState : int { none, requested, applied };

/// A rank's state, in the memory of its device. A captured CUDA graph holds this address and finds everything else
/// through it, so a graph survives a rejoin.
struct RankState {
  u64 failure;  ///< The first packed Failure, or 0.
  u64 next_step;
  u64 first_unreceived_step;
  u64 steps[kCallSlots];  ///< The step of the call that holds each slot.
  bool busy[kCallSlots];
  unsigned finished_blocks;  ///< Counts the blocks of the running kernel, so that the last can tell that it is last.
  int reads_in_place;        ///< Whether the current combine reads any rank's expert outputs in place.
  ProxyMailbox* mailbox;
  char* internode_messages[kBuffers];  ///< Where tokens are staged for the proxy to write to other nodes.
  PeerView peers[kMaxRanks];
  MaskState masks[kMaxRanks];

  // For the in-place call that is under way: where each rank's rows and scales are, or null if they aren't in its pool.
  char* peer_rows[kMaxRanks];
  char* peer_scales[kMaxRanks];
  int first_rows[kMaxExperts];  ///< For each bin: the receiver's row at which this rank's tokens start.
};

/// A view of the routing that a dispatch records for its combines, in an array of 32-bit words that the caller owns.
class DispatchHandle {
 public:
  static constexpr int kTokensAt = 1;
  CROSSDOCK_HOST_DEVICE static std::int64_t entries_at(const Shape& shape) {
    return kTokensAt + 2 * shape.ranks + shape.bins();
  }
  CROSSDOCK_HOST_DEVICE static int step_of(const int* words) { return words[0]; }

  CROSSDOCK_HOST_DEVICE DispatchHandle(int* words, const Shape& shape) : words_(words), shape_(shape) {}

  CROSSDOCK_HOST_DEVICE int& step() const { return words_[0]; }
  CROSSDOCK_HOST_DEVICE int& tokens(int source) const { return words_[kTokensAt + source]; }
  /// Whether the source has itself stored its tokens in their final rows on this rank.
  CROSSDOCK_HOST_DEVICE int& stored_in_place(int source) const { return words_[kTokensAt + shape_.ranks + source]; }
  CROSSDOCK_HOST_DEVICE int& first_row(int local_bin, int source) const {
    return words_[kTokensAt + (2 + local_bin) * shape_.ranks + source];
  }
  CROSSDOCK_HOST_DEVICE Entry& entry(int source, int token, int k) const {
    const std::int64_t index = (std::int64_t{source} * shape_.max_tokens + token) * shape_.top_k + k;
    return reinterpret_cast<Entry*>(words_ + entries_at(shape_))[index];
  }

 private:
  int* words_;
  const Shape& shape_;
};

}  // namespace crossdock::ep
