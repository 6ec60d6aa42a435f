#pragma once

#include <vector>

#include "engine/ep/experts.h"
#include "engine/ep/format.h"

namespace crossdock::ep {

/// For a call of that shape, with that many bytes of scales for each token.
ParcelLayout parcel_layout(const Shape& shape, std::int64_t scale_bytes);

/// Sizes and offsets in any rank's memory, and who relays for whom. Every rank works out the same.
///
/// A rank's arena is on its device: its slots, its own node's sums, and its pool. Its relay is on the host, and exists
/// only if there are several nodes: flags, its parcels for other nodes, what comes from them, and its answers to them.
class Geometry {
 public:
  Geometry(const ExpertOptions& options, std::vector<int> nodes, Duration timeout);

  const Shape& shape() const { return shape_; }
  const std::vector<int>& nodes() const { return nodes_; }
  int node_of(int rank) const { return nodes_[static_cast<std::size_t>(rank)]; }
  bool is_alone(int rank) const { return shape_.nodes > 1 && members(node_of(rank)).size() == 1; }
  /// The rank of that node through which the source's tokens go, and their sums return.
  int gateway(int source, int node) const;
  /// The most bytes in a row of any call.
  std::int64_t scale_words() const { return scale_words_; }
  std::int64_t row_bytes() const { return row_bytes_; }

  std::int64_t slot_at(int rank, int slot) const;
  std::int64_t own_answer_at(int rank, int slot) const;
  std::int64_t pool_at(int rank) const {
    return slot_at(rank, kSlots) + (shape_.nodes > 1 && !is_alone(rank) ? kSlots * parcel_bytes_ : 0);
  }
  std::int64_t pool_bytes() const { return pool_bytes_; }
  /// On a GPU, the pool is a row of these and a few bytes more.
  std::int64_t segment_bytes() const { return segment_bytes_; }

  std::int64_t far_parcel_at(int slot) const { return area_at(0, slot); }
  /// At the gateway of this node for that source.
  std::int64_t parcel_at(int source, int node, int slot) const { return area_at(1 + turn_of(source, node), slot); }
  std::int64_t answer_at(int source, int node, int slot) const {
    return area_at(1 + inboxes_ + turn_of(source, node), slot);
  }
  /// At the source, for the sums of that node.
  std::int64_t reply_at(int source, int node, int slot) const {
    return area_at(node < node_of(source) ? 1 + node : node, slot);
  }
  std::int64_t relay_bytes(int rank) const {
    return area_at(1 + inboxes_ + served_[static_cast<std::size_t>(rank)], 0);
  }

 private:
  const std::vector<int>& members(int node) const { return members_[static_cast<std::size_t>(node)]; }
  /// How many earlier sources have the same gateway.
  int turn_of(int source, int node) const;
  std::int64_t area_at(int area, int slot) const;

  Shape shape_{};
  std::vector<int> nodes_;
  std::vector<std::vector<int>> members_;
  std::vector<int> served_;  ///< For how many sources each rank is a gateway.
  int inboxes_ = 0;
  std::int64_t scale_words_ = 0;
  std::int64_t row_bytes_;
  std::int64_t parcel_bytes_;
  std::int64_t pool_bytes_;
  std::int64_t segment_bytes_ = 0;
};

}  // namespace crossdock::ep
