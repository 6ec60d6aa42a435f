#include "engine/ep/buffer_layout.h"

#include <algorithm>

#include "engine/ep/checks.h"

namespace crossdock::ep {
namespace {

constexpr std::int64_t kAlignment = 512;
// torch's allocator rounds a segment up to a multiple of 2 MiB, and pads one that is smaller than 10 MiB.
constexpr std::int64_t kSegmentUnit = std::int64_t{2} << 20;
constexpr std::int64_t kMinSegment = std::int64_t{10} << 20;

// A group that masks failures waits no longer for a late rank than for a frozen one.
Duration late_timeout_of(const GroupOptions& options, Duration timeout) {
  return options.late_timeout && !options.mask_failures ? std::max(*options.late_timeout, timeout) : Duration{};
}

}  // namespace

MessageLayout message_layout_for(const Shape& shape, std::int64_t scale_bytes) {
  const std::int64_t entries_at =
      round_up(TokenMessage::kCountsAt + std::int64_t{4} * (shape.experts + shape.ranks), kAlignment);
  const std::int64_t scales_at =
      entries_at + round_up(std::int64_t{sizeof(Entry)} * shape.max_tokens * shape.top_k, kAlignment);
  return {entries_at, scales_at, scales_at + round_up(shape.max_tokens * scale_bytes, kAlignment)};
}

BufferLayout::BufferLayout(const GroupOptions& options, std::vector<int> nodes, std::vector<int> domains,
                           Duration timeout)
    : nodes_(std::move(nodes)),
      domains_(std::move(domains)),
      ranks_by_node_(static_cast<std::size_t>(std::ranges::max(nodes_)) + 1),
      sources_served_(nodes_.size()) {
  const std::int64_t experts = round_up(options.num_experts, std::ssize(nodes_));
  shape_ = {.rank = options.rank,
            .ranks = static_cast<int>(nodes_.size()),
            .nodes = static_cast<int>(ranks_by_node_.size()),
            .experts = static_cast<int>(experts),
            .top_k = static_cast<int>(options.top_k),
            .local_experts = static_cast<int>(experts / std::ssize(nodes_)),
            .max_tokens = static_cast<int>(options.max_tokens),
            .align = static_cast<int>(options.align),
            .expand = options.expand,
            .mask_failures = options.mask_failures,
            .timeout_ns = static_cast<u64>(timeout.count()),
            .late_timeout_ns = static_cast<u64>(late_timeout_of(options, timeout).count())};
  for (int rank = 0; rank < shape_.ranks; ++rank)
    ranks_by_node_[static_cast<std::size_t>(node_of(rank))].push_back(rank);
  shape_.alone_on_node = is_alone_on_node(shape_.rank);
  for (int source = 0; source < shape_.ranks; ++source) {
    for (int node = 0; node < shape_.nodes; ++node)
      sources_served_[static_cast<std::size_t>(gateway(source, node))] += node != node_of(source) ? 1 : 0;
  }
  inboxes_ = std::max(shape_.nodes - 1, std::ranges::max(sources_served_));

  // A group that is sized in bytes has scales for as many channels as a row could hold in 16-bit numbers.
  const std::int64_t channels = options.row_bytes ? *options.row_bytes / 2 : options.hidden;
  const std::int64_t token_bytes = options.row_bytes.value_or(channels * bytes_of(element_named(options.dtype)));
  // The gradient of the weights is combined as rows of `top_k` floats.
  max_row_bytes_ = std::max(token_bytes, 4 * options.top_k);
  max_scale_words_ = channels / kScaleChannels + 1;
  shape_.message_layout = message_layout_for(shape_, 4 * max_scale_words_);
  message_bytes_ = shape_.message_layout.rows_at + round_up(options.max_tokens * max_row_bytes_, kAlignment);

  // By default the pool holds three results: one round's rows, their expert outputs, and the next round's rows. Each is
  // sized for even routing, plus an eighth.
  const std::int64_t rows =
      options.max_tokens * (options.expand ? options.top_k : std::min<std::int64_t>(options.top_k, shape_.ranks));
  const std::int64_t padding = shape_.local_experts * (options.align - 1);
  const std::int64_t default_bytes = 3 * ((rows + rows / 8 + padding) * token_bytes + 2 * kAlignment);
  pool_bytes_ = round_up(options.pool_bytes.value_or(default_bytes), kAlignment);
  if (!options.place.on_gpu() || pool_bytes_ == 0) return;

  // With `expand`, expert outputs on a GPU don't come from the pool. Two larger segments then allow for uneven routing.
  const std::int64_t segments = options.expand && !options.pool_bytes ? 2 : 3;
  segment_bytes_ = std::max(round_up(std::min(pool_bytes_, default_bytes) / segments, kSegmentUnit), kMinSegment);
  pool_bytes_ = std::max(segments, pool_bytes_ / segment_bytes_) * segment_bytes_ + kAlignment;
}

int BufferLayout::gateway(int source, int node) const {
  return ranks_of(node)[static_cast<std::size_t>(source) % ranks_of(node).size()];
}

int BufferLayout::index_at_gateway(int source, int node) const {
  const auto size = static_cast<int>(ranks_of(node).size());
  int index = 0;
  for (int earlier = source - size; earlier >= 0; earlier -= size) index += node_of(earlier) != node ? 1 : 0;
  return index;
}

std::int64_t BufferLayout::buffer_at(int rank, int buffer) const {
  if (is_alone_on_node(rank)) return buffer * message_bytes_;
  // A combine stages a sum for every rank's tokens here, unless the rank is alone and stages them in its relay.
  return buffer * (shape_.message_layout.rows_at +
                   round_up(std::int64_t{shape_.ranks} * shape_.max_tokens * max_row_bytes_, kAlignment));
}

std::int64_t BufferLayout::own_sums_at(int rank, int buffer) const {
  return is_alone_on_node(rank) ? buffer_at(rank, buffer) : buffer_at(rank, kBuffers) + buffer * message_bytes_;
}

std::int64_t BufferLayout::neighbour_sums_at(int rank, int neighbour, int buffer) const {
  std::int64_t earlier = 0;
  for (int other = 0; other < neighbour; ++other) earlier += are_neighbours(rank, other) ? 1 : 0;
  return buffer_at(rank, kBuffers) + (earlier * kBuffers + buffer) * message_bytes_;
}

std::int64_t BufferLayout::pool_at(int rank) const {
  if (is_alone_on_node(rank)) return neighbour_sums_at(rank, shape_.ranks, 0);
  return buffer_at(rank, kBuffers) + (shape_.nodes > 1 ? kBuffers * message_bytes_ : 0);
}

std::int64_t BufferLayout::area_at(int area, int buffer) const {
  return round_up(sizeof(Flags), kAlignment) + (std::int64_t{area} * kBuffers + buffer) * message_bytes_;
}

}  // namespace crossdock::ep
