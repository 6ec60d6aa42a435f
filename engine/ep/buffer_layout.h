#pragma once

// The sizes and offsets of every rank's buffers. Ranks address each other's memory by these, so any change here needs a
// new wire version.

#include "engine/ep/options.h"
#include "engine/ep/protocol/calls.h"
#include "engine/ep/topology.h"

namespace crossdock::ep {

/// Every rank computes the same layout from the options and the topology. An area has kBuffers buffers, each of which
/// holds one window.
///
/// A rank's arena is on its device. It holds the staging area; at a gateway with a host relay, a copy of each inbox
/// that takes tokens; and then the pool.
///
/// A rank's relay exists only if there are several nodes. It holds the inboxes, and then as many outboxes. Each carries
/// tokens in a dispatch, and sums in a combine.
class BufferLayout {
 public:
  /// How many chunks a window has in a call that needs several windows.
  static constexpr int kStreamedChunks = 4;

  BufferLayout(const GroupOptions& options, Topology topology, bool host_relay, Duration timeout);

  const Shape& shape() const { return shape_; }
  const Topology& topology() const { return topology_; }
  /// The most that a row of any call may have.
  std::int64_t max_row_bytes() const { return max_row_bytes_; }
  std::int64_t max_scale_words() const { return max_scale_words_; }

  bool may_stream() const { return may_stream_; }

  /// These cut a call into chunks and windows, and lay out its messages. The result stays the same if the group grows.
  void lay_out(DispatchCall& call) const;
  void lay_out(CombineCall& call) const;

  /// The size of one buffer of the rank's staging area, which starts its arena.
  std::int64_t staging_bytes(int rank) const { return head_bytes_ + staged_parts(rank) * rows_bytes_; }
  /// The size of one buffer of an inbox or an outbox.
  std::int64_t box_bytes() const { return head_bytes_ + rows_bytes_; }

  // Offsets in that rank's arena.
  std::int64_t inbox_copy_at(int rank, int index) const { return kBuffers * staging_bytes(rank) + inbox_at(index); }
  std::int64_t pool_at(int rank) const { return inbox_copy_at(rank, inbox_copies(rank)); }
  std::int64_t pool_bytes() const { return pool_bytes_; }
  /// On a GPU, the pool is a whole number of segments of this size, and a few bytes more. On the host this is 0.
  std::int64_t segment_bytes() const { return segment_bytes_; }

  // Offsets in that rank's relay. An index is Topology's of a far node, or of a source that the rank serves.
  std::int64_t inbox_at(int index) const { return std::int64_t{index} * kBuffers * box_bytes(); }
  std::int64_t outbox_at(int rank, int index) const { return inbox_at(boxes(rank) + index); }
  std::int64_t relay_bytes(int rank) const { return shape_.nodes > 1 ? outbox_at(rank, boxes(rank)) : 0; }

  /// All the memory that the rank shares, on its device and on the host, but for the pool.
  std::int64_t buffer_bytes(int rank) const;

 private:
  /// For how many ranks' tokens a combine stages sums. A gateway has one part more, for its node's sums.
  int staged_parts(int rank) const {
    return topology_.is_gateway(rank) ? shape_.ranks + 1 : topology_.mapped_ranks(rank);
  }
  int boxes(int rank) const;
  int inbox_copies(int rank) const {
    return shape_.host_relay && topology_.is_gateway(rank) ? topology_.served_sources(rank) : 0;
  }
  void lay_out_rows(Call& call, int scale_bytes, int rows_per_token) const;
  void size_pool(const GroupOptions& options, std::int64_t token_bytes);

  Shape shape_{};
  Topology topology_;
  std::int64_t max_scale_words_ = 0;
  std::int64_t max_row_bytes_ = 0;
  std::int64_t window_budget_ = 0;  ///< The bytes of one rank's rows in one window, beyond which a call is streamed.
  bool may_stream_ = false;
  std::int64_t head_bytes_ = 0;
  std::int64_t rows_bytes_ = 0;  ///< The room for one rank's rows in one window.
  std::int64_t pool_bytes_ = 0;
  std::int64_t segment_bytes_ = 0;
};

}  // namespace crossdock::ep
