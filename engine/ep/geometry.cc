#include "engine/ep/geometry.h"

#include <algorithm>

#include "engine/ep/agreement.h"

namespace crossdock::ep {
namespace {

constexpr std::int64_t kUnit = 512;
// torch's allocator rounds a segment up to a multiple of the first of these, and pads one that is under the second.
constexpr std::int64_t kSegmentUnit = std::int64_t{2} << 20;
constexpr std::int64_t kLeastSegment = std::int64_t{10} << 20;

// A rank that may be masked is waited for no longer than one that is frozen.
Duration late_timeout_of(const ExpertOptions& options, Duration timeout) {
  return options.late_timeout && !options.mask_failures ? std::max(*options.late_timeout, timeout) : Duration{};
}

}  // namespace

ParcelLayout parcel_layout(const Shape& shape, std::int64_t scale_bytes) {
  const std::int64_t entries_at = round_up(Parcel::kCountsAt + std::int64_t{4} * (shape.experts + shape.ranks), kUnit);
  const std::int64_t scales_at =
      entries_at + round_up(std::int64_t{sizeof(Entry)} * shape.max_tokens * shape.top_k, kUnit);
  return {entries_at, scales_at, scales_at + round_up(shape.max_tokens * scale_bytes, kUnit)};
}

Geometry::Geometry(const ExpertOptions& options, std::vector<int> nodes, Duration timeout)
    : nodes_(std::move(nodes)),
      members_(static_cast<std::size_t>(std::ranges::max(nodes_)) + 1),
      served_(nodes_.size()) {
  shape_ = {.rank = options.rank,
            .ranks = static_cast<int>(nodes_.size()),
            .nodes = static_cast<int>(members_.size()),
            .experts = static_cast<int>(options.num_experts),
            .top_k = static_cast<int>(options.top_k),
            .local_experts = static_cast<int>(options.num_experts / std::ssize(nodes_)),
            .max_tokens = static_cast<int>(options.max_tokens),
            .align = static_cast<int>(options.align),
            .expand = options.expand,
            .masks = options.mask_failures,
            .timeout_ns = static_cast<Word>(timeout.count()),
            .late_timeout_ns = static_cast<Word>(late_timeout_of(options, timeout).count())};
  for (int rank = 0; rank < shape_.ranks; ++rank) members_[static_cast<std::size_t>(node_of(rank))].push_back(rank);
  shape_.alone = is_alone(shape_.rank);
  for (int source = 0; source < shape_.ranks; ++source) {
    for (int node = 0; node < shape_.nodes; ++node)
      served_[static_cast<std::size_t>(gateway(source, node))] += node != node_of(source) ? 1 : 0;
  }
  inboxes_ = std::max(shape_.nodes - 1, std::ranges::max(served_));

  // The gradient of the weights is combined as rows of `top_k` floats.
  const std::int64_t token_bytes = options.hidden * bytes_of(element_named(options.dtype));
  row_bytes_ = std::max(token_bytes, 4 * options.top_k);
  scale_words_ = options.hidden / kScaleChannels + 1;
  shape_.parts = parcel_layout(shape_, 4 * scale_words_);
  parcel_bytes_ = shape_.parts.rows_at + round_up(options.max_tokens * row_bytes_, kUnit);

  // Under even routing and a bit more: one round's rows and their results, and the next round's rows.
  const std::int64_t rows =
      options.max_tokens * (options.expand ? options.top_k : std::min<std::int64_t>(options.top_k, shape_.ranks));
  const std::int64_t padding = shape_.local_experts * (options.align - 1);
  const std::int64_t usual = 3 * ((rows + rows / 8 + padding) * token_bytes + 2 * kUnit);
  pool_bytes_ = round_up(options.pool_bytes.value_or(usual), kUnit);
  if (!options.place.on_gpu() || pool_bytes_ == 0) return;

  // With a row for each expert, results don't come from the pool, so two segments leave room for uneven routing.
  const std::int64_t segments = options.expand && !options.pool_bytes ? 2 : 3;
  segment_bytes_ = std::max(round_up(std::min(pool_bytes_, usual) / segments, kSegmentUnit), kLeastSegment);
  pool_bytes_ = std::max(segments, pool_bytes_ / segment_bytes_) * segment_bytes_ + kUnit;
}

int Geometry::gateway(int source, int node) const {
  return members(node)[static_cast<std::size_t>(source) % members(node).size()];
}

int Geometry::turn_of(int source, int node) const {
  const auto size = static_cast<int>(members(node).size());
  int turn = 0;
  for (int earlier = source - size; earlier >= 0; earlier -= size) turn += node_of(earlier) != node ? 1 : 0;
  return turn;
}

std::int64_t Geometry::slot_at(int rank, int slot) const {
  if (is_alone(rank)) return slot * parcel_bytes_;
  return slot * (shape_.parts.rows_at + round_up(std::int64_t{shape_.ranks} * shape_.max_tokens * row_bytes_, kUnit));
}

std::int64_t Geometry::own_answer_at(int rank, int slot) const {
  return is_alone(rank) ? slot_at(rank, slot) : slot_at(rank, kSlots) + slot * parcel_bytes_;
}

std::int64_t Geometry::area_at(int area, int slot) const {
  return round_up(sizeof(Flags), kUnit) + (std::int64_t{area} * kSlots + slot) * parcel_bytes_;
}

}  // namespace crossdock::ep
