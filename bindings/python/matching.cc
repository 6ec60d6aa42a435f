#include "bindings/python/matching.h"

#include <algorithm>
#include <stdexcept>

#include "bindings/python/descriptions.h"
#include "crossdock/endpoint.h"
#include "crossdock/limits.h"
#include "engine/os/text.h"

namespace crossdock::python {
namespace {

constexpr const char* kTakeAsBytes = "to copy the bytes as they lie, slice the remote side with [:]";

std::string owner_of(const SpanPair& spans) { return printable(peer_of(spans.remote).name()); }

std::string subject_of(const SpanPair& spans) {
  return spans.name ? fmt::format("the span '{}'", printable(*spans.name)) : "the span";
}

[[noreturn]] void refuse(const SpanPair& spans, const DescribedTensor& here, const DescribedTensor& there,
                         std::string_view rule) {
  const std::uint64_t start = std::max(here.start, there.start);
  throw std::invalid_argument(fmt::format("{}{} is {} here and {} at {}: {}; {}", subject_of(spans),
                                          start > 0 ? fmt::format(", from byte {},", group_digits(start)) : "",
                                          here.type.text(), there.type.text(), owner_of(spans), rule, kTakeAsBytes));
}

// Removes the axes of size one, which affect no item's position.
std::vector<Axis> squeezed(std::vector<Axis> axes) {
  std::erase_if(axes, [](const Axis& axis) { return axis.count == 1; });
  return axes;
}

// Returns the axes that `view(dtype)` would give a uint8 tensor, or nothing if torch would refuse that view.
std::optional<std::vector<Axis>> widened(const TensorType& type, std::uint64_t item_bytes) {
  std::vector<Axis> axes = squeezed(type.axes);
  if (type.item_bytes == item_bytes) return axes;
  if (axes.empty() || axes.back().stride != 1 || axes.back().count % item_bytes != 0) return {};
  axes.back() = {axes.back().count / item_bytes, item_bytes};
  return squeezed(std::move(axes));
}

/// Returns the "walk": the local axes, sorted into the remote tensor's storage order with the slowest first. Adjacent
/// axes are merged if they are contiguous on both sides.
std::vector<Axis> walk_of(const std::vector<Axis>& here, const std::vector<Axis>& there) {
  std::vector<std::pair<std::uint64_t, Axis>> ordered;
  ordered.reserve(here.size());
  for (std::size_t index = 0; index < here.size(); ++index) ordered.emplace_back(there[index].stride, here[index]);
  std::ranges::sort(ordered, std::greater(), [](const auto& pair) { return pair.first; });
  std::vector<Axis> walk;
  for (const auto& [remote_stride, axis] : ordered) {
    if (!walk.empty() && walk.back().stride == axis.count * axis.stride) {
      walk.back() = {walk.back().count * axis.count, axis.stride};
    } else {
      walk.push_back(axis);
    }
  }
  return walk;
}

/// Returns the tensor's bytes in the order of the walk, or nothing if that takes more runs than a span can have. The
/// fastest axes become the grid of each block, and the others become the blocks' ids.
std::optional<Span> walked(const Span& tensor, std::vector<Axis> walk, std::uint64_t item_bytes) {
  BlockShape shape{.size = item_bytes, .stride = 1};
  if (!walk.empty() && walk.back().stride == item_bytes) {
    shape.size *= walk.back().count;
    walk.pop_back();
  }
  if (walk.empty()) return tensor;
  if (tensor.nbytes() / shape.size > limits::kGridPoints) return {};
  const auto grid = walk.end() - static_cast<std::ptrdiff_t>(std::min(walk.size(), limits::kAxes));
  shape.axes.assign(grid, walk.end());
  std::vector<std::int64_t> ids{0};
  for (const Axis& axis : std::span(walk.begin(), grid)) {
    if (axis.count > limits::kSegments / ids.size()) return {};
    for (const std::int64_t slower : std::exchange(ids, {})) {
      for (std::uint64_t step = 0; step < axis.count; ++step)
        ids.push_back(slower + static_cast<std::int64_t>(step * axis.stride));
    }
  }
  return tensor.blocks(ids, shape);
}

// Matches two tensors that cover the same bytes of the transfer.
void match_pair(const SpanPair& spans, const DescribedTensor& here, const DescribedTensor& there, Span& part) {
  const std::uint64_t item_bytes = std::max(here.type.item_bytes, there.type.item_bytes);
  const auto ours = widened(here.type, item_bytes);
  const auto theirs = widened(there.type, item_bytes);
  if (!ours || !theirs || !std::ranges::equal(*ours, *theirs, {}, &Axis::count, &Axis::count)) {
    // A contiguous uint8 tensor of another shape is only a container for a contiguous tensor of wider items.
    if (here.type.item_bytes != there.type.item_bytes && here.type.row_major() && there.type.row_major()) return;
    refuse(spans, here, there, "the shapes must be equal");
  }
  std::optional<Span> reordered = walked(part, walk_of(*ours, *theirs), item_bytes);
  if (!reordered) refuse(spans, here, there, "their strides differ in too many runs, so make both contiguous");
  part = std::move(*reordered);
}

// Returns whether `part` is whole rows of `whole`, as after torch.stack, or torch.cat on the first axis. Both tensors
// are row-major.
bool is_rows_of(const DescribedTensor& part, const DescribedTensor& whole) {
  std::span<const Axis> axes = part.type.axes;
  while (axes.size() > 2 && axes.front().count == 1) axes = axes.subspan(1);
  const std::span<const Axis> row = axes.subspan(1);
  const std::uint64_t row_bytes = (part.stop - part.start) / axes.front().count;
  return row.size() <= whole.type.axes.size() && (part.start - whole.start) % row_bytes == 0 &&
         std::ranges::equal(row, std::span(whole.type.axes).last(row.size()), {}, &Axis::count, &Axis::count);
}

// Matches two tensors that have some bytes of the transfer in common.
void match_overlap(const SpanPair& spans, const DescribedTensor& here, const DescribedTensor& there, Span& part) {
  const bool same_dtype = here.type.dtype == there.type.dtype && here.type.item_bytes == there.type.item_bytes;
  if (!same_dtype && !here.type.holds_bytes() && !there.type.holds_bytes()) {
    refuse(spans, here, there, "the dtypes must be equal, or one must be uint8");
  }
  if (here.type.axes.size() <= 1 || there.type.axes.size() <= 1) return;
  if (here.start == there.start && here.stop == there.stop) return match_pair(spans, here, there, part);
  // Several tensors on one side may fill one tensor on the other, as with torch.cat.
  const bool nested =
      (here.start <= there.start && there.stop <= here.stop) || (there.start <= here.start && here.stop <= there.stop);
  if (!nested) refuse(spans, here, there, "the tensors of two lists must line up");
  if (!here.type.row_major() || !there.type.row_major()) {
    refuse(spans, here, there, "tensors that are joined or split must be contiguous");
  }
  const bool here_is_part = here.stop - here.start < there.stop - there.start;
  if (here.type.item_bytes == there.type.item_bytes &&
      !(here_is_part ? is_rows_of(here, there) : is_rows_of(there, here))) {
    refuse(spans, here, there, "tensors can be joined or split only along their first axis");
  }
}

}  // namespace

void match_tensors(const SpanPair& spans) {
  const std::uint64_t nbytes = spans.remote.nbytes();
  if (match_trivially(spans.here, spans.there)) return;
  const auto ours = parse_description(spans.here, nbytes);
  const auto theirs = parse_description(spans.there, nbytes);
  if (!ours || !theirs) {
    throw std::invalid_argument(fmt::format("the ticket of {} describes {} in a form that is not a tensor's; {}",
                                            owner_of(spans), subject_of(spans), kTakeAsBytes));
  }
  auto part = spans.parts.begin();
  std::uint64_t part_start = 0;
  auto there = theirs->begin();
  for (const DescribedTensor& here : *ours) {
    while (part_start + part->nbytes() <= here.start) part_start += (part++)->nbytes();
    for (; there != theirs->end() && there->start < here.stop; ++there) {
      match_overlap(spans, here, *there, *part);
      if (there->stop > here.stop) break;
    }
  }
}

}  // namespace crossdock::python
