#pragma once

// The state that is private to one rank. No peer reads it, so its layout is no part of the wire format.

#include "engine/ep/protocol/shared_memory.h"

namespace crossdock::ep {

/// kBuffers buffers of the same size.
struct Area {
  CROSSDOCK_HOST_DEVICE char* buffer(int index) const { return bytes + index * stride; }

  char* bytes;
  std::int64_t stride;
};

/// The offsets of an outbox in this rank's relay, and of the inbox in a peer's relay to which its messages go.
struct RelayRoute {
  std::int64_t outbox_at;
  std::int64_t inbox_at;
};

/// Where this rank finds what it shares with one rank of the group, which may be itself.
struct PeerView {
  bool is_far;  ///< Its messages pass through the relays. Otherwise this rank maps its memory.
  int node;
  int gateway;        ///< The rank of this node that receives the peer's tokens, or the peer if it isn't far.
  int far_gateway;    ///< The rank of the peer's node that receives this rank's tokens, and returns their sums.
  int staging_index;  ///< Which part of a staging buffer holds the sums for the peer's tokens.

  Area tokens;             ///< Where the peer's tokens are read: in its staging area, or in its gateway's memory.
  const u64* tokens_flag;  ///< The peer's first word in the ChunkFlags that announce those.

  // These are null if the peer is far.
  Flags* flags;
  char* arena;
};

/// What this rank also needs of a peer that is far.
struct FarView {
  RelayRoute tokens_out;    ///< To the peer's node.
  std::int64_t sums_in_at;  ///< The inbox in this rank's relay for the sums of the peer's node.
  // These are set if this rank is the peer's gateway.
  std::int64_t tokens_in_at;  ///< The inbox in this rank's relay.
  RelayRoute sums_out;
};

/// A mask that the caller has requested can be lifted until a step applies it, by going on without that rank.
enum class MaskState : int { none, requested, applied };

/// A rank's state, in the memory of its device. A captured CUDA graph holds this address and finds everything else
/// through it, so a graph survives a rejoin.
struct RankState {
  /// The call that holds a call slot.
  struct Slot {
    u64 step;
    u64 windows_before;
    bool busy;
  };

  u64 failure;  ///< The first packed Failure, or 0.
  u64 next_step;
  u64 first_unreceived_step;
  u64 windows[kCallSlots];  ///< How many windows the even steps, and the odd steps, have used.
  Slot slots[kCallSlots];
  int reads_in_place;  ///< Whether the current combine reads any rank's expert outputs in place.
  ProxyMailbox* mailbox;
  int node_size;
  Area relay;  ///< The first of the relay's areas.

  /// Counts the blocks of the running kernel, so that the last can tell that it is last.
  alignas(128) unsigned finished_blocks;

  alignas(128) PeerView peers[kMaxRanks];
  FarView far[kMaxRanks];
  Flags* node_flags[kMaxRanks];  ///< Those of the `node_size` ranks that are near, this one included.
  MaskState masks[kMaxRanks];

  // For the in-place call that is under way: where each rank's rows and scales are, or null if they aren't in place.
  char* peer_rows[kMaxRanks];
  char* peer_scales[kMaxRanks];
  int first_rows[kMaxExperts];          ///< For each bin: the receiver's row at which this rank's tokens start.
  std::int64_t inbox_bytes[kMaxRanks];  ///< For each source: how much the next `fetch` stage copies.

  ChunkFlags raised_flags;  ///< By receiver: what this rank's flags there will be once its messages have arrived.
  /// What `put_signal` takes. Its buffer is this rank's relay, its peers are the ranks, and their signals are the
  /// `arrived` flags. No peer is mapped, so every put goes to the group's proxy.
  device::protocol::State channel;
};

/// A view of the routing that a dispatch records for its combines, in an array of 32-bit words that the caller owns.
class DispatchHandle {
 public:
  static constexpr int kTokensAt = 2;
  CROSSDOCK_HOST_DEVICE static std::int64_t entries_at(const Shape& shape) {
    return kTokensAt + 2 * shape.ranks + shape.bins();
  }
  CROSSDOCK_HOST_DEVICE static std::int64_t packing_at(const Shape& shape) {
    return entries_at(shape) + std::int64_t{sizeof(Entry) / sizeof(int)} * shape.ranks * shape.max_tokens * shape.top_k;
  }
  static std::int64_t words_for(const Shape& shape) {
    const std::int64_t indices = shape.nodes > 1 ? shape.ranks + shape.nodes : 0;
    return packing_at(shape) + indices * PackingIndex::words_for(shape.max_tokens) + 1;
  }
  CROSSDOCK_HOST_DEVICE static int step_of(const int* words) { return words[0]; }

  CROSSDOCK_HOST_DEVICE DispatchHandle(int* words, const Shape& shape) : words_(words), shape_(shape) {}

  CROSSDOCK_HOST_DEVICE int& step() const { return words_[0]; }
  CROSSDOCK_HOST_DEVICE int& most_tokens() const { return words_[1]; }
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
  /// Of the rows that pass between a far source and this node.
  CROSSDOCK_HOST_DEVICE PackingIndex packing_from(int source) const { return {packing_words(source), tokens(source)}; }
  /// Of the rows that pass between this rank and a node. These lie end to end, so that one scan makes them all.
  CROSSDOCK_HOST_DEVICE PackingIndex packing_to(int node, int own_tokens) const {
    return {packing_words(shape_.ranks) + std::int64_t{node} * PackingIndex::words_for(own_tokens), own_tokens};
  }

 private:
  CROSSDOCK_HOST_DEVICE int* packing_words(int index) const {
    return words_ + packing_at(shape_) + std::int64_t{index} * PackingIndex::words_for(shape_.max_tokens);
  }

  int* words_;
  const Shape& shape_;
};

}  // namespace crossdock::ep
