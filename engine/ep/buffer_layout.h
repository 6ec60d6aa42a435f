#pragma once

// The sizes and offsets of every rank's buffers. Ranks address each other's memory by these, so any change here needs a
// new wire version.

#include <vector>

#include "engine/ep/options.h"
#include "engine/ep/protocol/shared_memory.h"

namespace crossdock::ep {

/// The layout of the messages of a call with that shape, and with that many bytes of scales for each token.
MessageLayout message_layout_for(const Shape& shape, std::int64_t scale_bytes);

/// Every rank computes the same layout from the options and the list of nodes.
///
/// A rank's arena is on its device. It holds the staging buffers, then the node's sums for the rank's own tokens, or
/// else one area of outgoing sums for each of its neighbours, and then the pool.
///
/// A rank's relay is in host memory, and exists only if there are several nodes. It holds Flags, and then areas of
/// kBuffers messages each: one area for the rank's outgoing tokens, then the inboxes, and then one area of outgoing
/// sums for each source whose gateway the rank is. An inbox takes tokens in a dispatch, and sums in a combine.
class BufferLayout {
 public:
  /// `domains` numbers the sets of ranks that map each other's arenas. Each is a node, or else has only nodes of one
  /// rank.
  BufferLayout(const GroupOptions& options, std::vector<int> nodes, std::vector<int> domains, Duration timeout);

  const Shape& shape() const { return shape_; }
  const std::vector<int>& nodes() const { return nodes_; }
  int node_of(int rank) const { return nodes_[static_cast<std::size_t>(rank)]; }
  bool is_alone_on_node(int rank) const { return shape_.nodes > 1 && ranks_of(node_of(rank)).size() == 1; }
  /// Whether two ranks read each other's messages in place, although each counts as a node of its own.
  bool are_neighbours(int one, int other) const {
    return node_of(one) != node_of(other) &&
           domains_[static_cast<std::size_t>(one)] == domains_[static_cast<std::size_t>(other)];
  }
  /// The rank of that node which receives the source's tokens, and returns their sums.
  int gateway(int source, int node) const;
  /// The most that a row of any call may have.
  std::int64_t max_row_bytes() const { return max_row_bytes_; }
  std::int64_t max_scale_words() const { return max_scale_words_; }
  /// The size of the area that holds one message.
  std::int64_t message_bytes() const { return message_bytes_; }

  // Offsets in the arena.
  std::int64_t buffer_at(int rank, int buffer) const;
  std::int64_t own_sums_at(int rank, int buffer) const;
  /// Where the rank stages the sums for that neighbour's tokens.
  std::int64_t neighbour_sums_at(int rank, int neighbour, int buffer) const;
  std::int64_t pool_at(int rank) const;
  std::int64_t pool_bytes() const { return pool_bytes_; }
  /// On a GPU, the pool is a whole number of segments of this size, and a few bytes more. On the host this is 0.
  std::int64_t segment_bytes() const { return segment_bytes_; }

  // Offsets in the relay of the source.
  std::int64_t outgoing_tokens_at(int buffer) const { return area_at(0, buffer); }
  std::int64_t incoming_sums_at(int source, int node, int buffer) const {
    return area_at(node < node_of(source) ? 1 + node : node, buffer);
  }
  // Offsets in the relay of the source's gateway on that node.
  std::int64_t incoming_tokens_at(int source, int node, int buffer) const {
    return area_at(1 + index_at_gateway(source, node), buffer);
  }
  std::int64_t outgoing_sums_at(int source, int node, int buffer) const {
    return area_at(1 + inboxes_ + index_at_gateway(source, node), buffer);
  }
  std::int64_t relay_bytes(int rank) const {
    return area_at(1 + inboxes_ + sources_served_[static_cast<std::size_t>(rank)], 0);
  }

 private:
  const std::vector<int>& ranks_of(int node) const { return ranks_by_node_[static_cast<std::size_t>(node)]; }
  /// How many lower ranks have the same gateway on that node as the source has.
  int index_at_gateway(int source, int node) const;
  std::int64_t area_at(int area, int buffer) const;

  Shape shape_{};
  std::vector<int> nodes_;
  std::vector<int> domains_;
  std::vector<std::vector<int>> ranks_by_node_;
  std::vector<int> sources_served_;  ///< For each rank: how many sources it is the gateway of.
  int inboxes_ = 0;
  std::int64_t max_scale_words_ = 0;
  std::int64_t max_row_bytes_;
  std::int64_t message_bytes_;
  std::int64_t pool_bytes_;
  std::int64_t segment_bytes_ = 0;
};

}  // namespace crossdock::ep
