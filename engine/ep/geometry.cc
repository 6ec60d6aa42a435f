#include "engine/ep/geometry.h"

#include <algorithm>

#include "engine/ep/agreement.h"

namespace crossdock::ep {
namespace {

constexpr std::int64_t kUnit = 512;

std::int64_t size_of_entries(const Shape& shape) {
  return std::int64_t{sizeof(Entry)} * shape.max_tokens * shape.top_k;
}

}  // namespace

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
            .timeout_ns = static_cast<Word>(timeout.count())};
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
  shape_.entries_at = round_up(Parcel::kCountsAt + 4 * (shape_.experts + shape_.ranks), kUnit);
  shape_.scales_at = shape_.entries_at + round_up(size_of_entries(shape_), kUnit);
  scale_words_ = options.hidden / kScaleChannels + 1;
  shape_.rows_at = shape_.scales_at + round_up(4 * options.max_tokens * scale_words_, kUnit);
  parcel_bytes_ = shape_.rows_at + round_up(options.max_tokens * row_bytes_, kUnit);

  // Under even routing and a bit more: one round's rows and their results, and the next round's rows.
  const std::int64_t rows =
      options.max_tokens * (options.expand ? options.top_k : std::min<std::int64_t>(options.top_k, shape_.ranks));
  const std::int64_t padding = shape_.local_experts * (options.align - 1);
  pool_bytes_ =
      round_up(options.pool_bytes.value_or(3 * ((rows + rows / 8 + padding) * token_bytes + 2 * kUnit)), kUnit);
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
  return slot * (shape_.rows_at + round_up(std::int64_t{shape_.ranks} * shape_.max_tokens * row_bytes_, kUnit));
}

std::int64_t Geometry::own_answer_at(int rank, int slot) const {
  return is_alone(rank) ? slot_at(rank, slot) : slot_at(rank, kSlots) + slot * parcel_bytes_;
}

std::int64_t Geometry::area_at(int area, int slot) const {
  return round_up(sizeof(Flags), kUnit) + (std::int64_t{area} * kSlots + slot) * parcel_bytes_;
}

}  // namespace crossdock::ep
