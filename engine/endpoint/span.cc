// Implements crossdock/span.h: checks the user's slices, blocks and segments, and turns them into layouts.

#include "crossdock/span.h"

#include <array>
#include <limits>
#include <stdexcept>
#include <unordered_map>

#include "crossdock/limits.h"
#include "engine/initiator/remote_state.h"
#include "engine/memory/id_pool.h"
#include "engine/memory/region.h"
#include "engine/memory/run_list.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

__extension__ using Wide = unsigned __int128;

std::string describe(const RegionState&) { return "the local span"; }
std::string describe(const RemoteState& remote) { return fmt::format("the span of {}", remote.peer->label()); }

template <class Source>
std::string past_the_end_of(const BasicSpan<Source>& span) {
  return fmt::format("past the end of {} ({} bytes)",
                     span.sources().empty() ? "the span" : describe(*span.sources().front()),
                     group_digits(span.nbytes()));
}

void check_segments(std::uint64_t count) {
  if (count > limits::kSegments) {
    throw std::invalid_argument(fmt::format(
        "a span may have at most {} segments, and this has more; split the transfer", group_digits(limits::kSegments)));
  }
}

void check_total(Wide nbytes) {
  if ((nbytes >> 61) != 0) throw std::invalid_argument("the span's length overflows");
}

// Copies the ids, and returns the least and the greatest. Each id is read only once, so those bounds hold for the copy
// even if another thread is changing the original.
CROSSDOCK_VECTORISED std::pair<std::int64_t, std::int64_t> copy_ids(std::span<const std::int64_t> ids,
                                                                    std::uint64_t* __restrict copy) {
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  std::int64_t greatest = std::numeric_limits<std::int64_t>::min();
  for (std::size_t index = 0; index < ids.size(); ++index) {
    const std::int64_t id = ids[index];
    copy[index] = static_cast<std::uint64_t>(id);
    least = id < least ? id : least;
    greatest = id > greatest ? id : greatest;
  }
  return {least, greatest};
}

/// A block's axes, the fastest first, with adjacent axes merged wherever their strides allow.
struct Grid {
  explicit Grid(const BlockShape& shape) : size(shape.size), extent(shape.size) {
    if (shape.size == 0) throw std::invalid_argument("the block size must be positive");
    if (shape.axes.size() > limits::kAxes) {
      throw std::invalid_argument(
          fmt::format("a block may have at most {} axes, not {}", limits::kAxes, shape.axes.size()));
    }
    if (!shape.axes.empty() && !shape.stride) throw std::invalid_argument("blocks with axes need a stride");
    Wide nbytes = size;
    for (std::size_t index = shape.axes.size(); index-- > 0;) {
      const Axis& axis = shape.axes[index];
      if (axis.count == 0) throw std::invalid_argument(fmt::format("the count of axis {} must be positive", index));
      check_total(nbytes *= axis.count);
      check_total(extent += Wide{axis.count - 1} * axis.stride);
      add(axis);
    }
  }

  void add(const Axis& axis) {
    if (axis.count == 1) return;
    if (depth == 0 && axis.stride == size) {
      size *= axis.count;
      return;
    }
    cells *= axis.count;
    if (depth > 0 && axis.stride == axis_values[2 * depth - 2] * axis_values[2 * depth - 1]) {
      axis_values[2 * depth - 2] *= axis.count;
    } else {
      axis_values[2 * depth] = axis.count;
      axis_values[2 * depth++ + 1] = axis.stride;
    }
  }

  std::uint64_t size;
  Wide extent;  ///< The distance from a block's first byte to just past its last.
  std::uint64_t cells = 1;
  std::size_t depth = 0;
  std::array<std::uint64_t, 2 * limits::kAxes> axis_values{};  ///< The count and the stride of each axis.
};

}  // namespace

template <class Source>
BasicSpan<Source> BasicSpan<Source>::select(const Pattern& inner) const {
  check_total(Wide{inner.count} * inner.size);
  Layout selected;
  selected.append_selection(layout_, inner, limits::kSegments);
  check_segments(selected.blocks());
  return {std::move(selected), sources_};
}

template <class Source>
BasicSpan<Source> BasicSpan<Source>::slice(std::uint64_t start, std::uint64_t stop) const {
  if (stop > nbytes() || start > nbytes()) {
    throw std::invalid_argument(fmt::format("the slice [{}:{}] reaches {}", start, stop, past_the_end_of(*this)));
  }
  if (start > stop) throw std::invalid_argument(fmt::format("the slice [{}:{}] ends before it starts", start, stop));
  return {layout_.slice(start, stop - start), sources_};
}

template <class Source>
BasicSpan<Source> BasicSpan<Source>::blocks(std::span<const std::int64_t> ids, const BlockShape& shape) const {
  // One block of one run is the usual small transfer, where the general case below would take a fifth of the time.
  if (ids.size() == 1 && shape.axes.empty() && shape.size > 0 && layout_.runs() == 1) {
    const std::int64_t id = ids.front();
    const Wide start = Wide{static_cast<std::uint64_t>(id)} * shape.stride.value_or(shape.size) + shape.offset;
    if (id >= 0 && start + shape.size <= nbytes()) {
      const Pattern& run = layout_.patterns().front();
      return {run.base + static_cast<std::uint64_t>(start), shape.size, run.tag, sources_};
    }
  }

  check_segments(ids.size());
  const Grid grid(shape);
  if (ids.empty()) return {{}, sources_};
  if (Wide{grid.cells} * ids.size() > limits::kGridPoints) {
    throw std::invalid_argument(
        fmt::format("the blocks have more than {} runs; split the transfer", group_digits(limits::kGridPoints)));
  }

  Pattern pattern{.base = shape.offset,
                  .count = ids.size() * grid.cells,
                  .size = grid.size,
                  .stride = shape.stride.value_or(shape.size),
                  .depth = static_cast<std::uint32_t>(grid.depth),
                  .cells = static_cast<std::uint32_t>(grid.cells)};
  std::uint64_t only = 0;
  std::uint64_t* copy = &only;
  if (pattern.count > 1) {
    auto storage = allocate_ids(ids.size() + 2 * grid.depth);
    copy = storage.get();
    pattern.axes = copy + ids.size();
    std::copy_n(grid.axis_values.begin(), 2 * grid.depth, copy + ids.size());
    pattern.storage = std::move(storage);
  }
  pattern.ids = copy;
  const auto [least, greatest] = copy_ids(ids, copy);
  const auto end_of_block = [&, extent = grid.extent](std::uint64_t id) {
    return Wide{id} * pattern.stride + pattern.base + extent;
  };
  if (least < 0 || end_of_block(static_cast<std::uint64_t>(greatest)) > nbytes()) {
    for (std::size_t index = 0;; ++index) {
      const auto id = static_cast<std::int64_t>(copy[index]);
      if (id < 0) throw std::invalid_argument(fmt::format("block {} has a negative id ({})", index, id));
      const Wide end = end_of_block(copy[index]);
      if (end <= nbytes()) continue;
      throw std::invalid_argument(fmt::format(
          "block {} (id {}) ends {}{}. Were the ids made for another block size?", index, id,
          (end >> 64) == 0 ? fmt::format("at byte {}, ", group_digits(static_cast<std::uint64_t>(end))) : "",
          past_the_end_of(*this)));
    }
  }
  pattern.low = pattern.base + static_cast<std::uint64_t>(least) * pattern.stride;
  pattern.high = static_cast<std::uint64_t>(end_of_block(static_cast<std::uint64_t>(greatest)));
  return select(pattern);
}

template <class Source>
BasicSpan<Source> BasicSpan<Source>::segments(std::span<const std::int64_t> offsets,
                                              std::span<const std::int64_t> lengths) const {
  if (offsets.size() != lengths.size()) {
    throw std::invalid_argument(fmt::format("there are {} offsets and {} lengths", offsets.size(), lengths.size()));
  }
  check_segments(offsets.size());
  Layout inner;
  RunList runs(inner);
  Wide total = 0;
  for (std::size_t index = 0; index < offsets.size(); ++index) {
    const std::int64_t offset = offsets[index];
    const std::int64_t length = lengths[index];
    const std::uint64_t end = static_cast<std::uint64_t>(offset) + static_cast<std::uint64_t>(length);
    if (offset < 0 || length < 0 || end > nbytes()) {
      throw std::invalid_argument(
          fmt::format("segment {} (offset {}, length {}) {}", index, offset, length,
                      offset < 0 || length < 0 ? "is negative" : fmt::format("reaches {}", past_the_end_of(*this))));
    }
    runs.add(static_cast<std::uint64_t>(offset), static_cast<std::uint64_t>(length));
    total += static_cast<std::uint64_t>(length);
  }
  check_total(total);
  runs.flush();
  if (total == 0) return {{}, sources_};
  Pattern pattern = inner.patterns().front();
  if (pattern.marks) pattern.size = 0;
  return select(pattern);
}

template <class Source>
BasicSpan<Source> BasicSpan<Source>::join(std::span<const BasicSpan> parts) {
  BasicSpan whole;
  std::unordered_map<const Source*, std::uint32_t> tags;
  std::vector<std::uint32_t> retagged;
  for (const BasicSpan& part : parts) {
    check_total(Wide{whole.nbytes()} + part.nbytes());
    retagged.clear();
    for (const auto& source : part.sources_) {
      const auto [entry, is_new] = tags.try_emplace(source.get(), whole.sources_.size());
      if (is_new) whole.sources_.push_back(source);
      retagged.push_back(entry->second);
    }
    for (Pattern pattern : part.layout_.patterns()) {
      pattern.tag = retagged[pattern.tag];
      whole.layout_.append(std::move(pattern));
    }
    check_segments(whole.layout_.blocks());
  }
  return whole;
}

template class BasicSpan<RegionState>;
template class BasicSpan<RemoteState>;

}  // namespace crossdock
