#include "engine/ep/calls.h"

#include <algorithm>
#include <stdexcept>

#include "engine/ep/agreement.h"
#include "engine/os/text.h"

namespace crossdock::ep {
namespace {

constexpr std::int64_t kMaxRows = 0x7fffffff / kMaxTopK;

void check_experts(const std::int64_t* experts, std::int64_t tokens, const Shape& shape) {
  for (std::int64_t index = 0; experts && index < tokens * shape.top_k; ++index) {
    if (experts[index] >= -1 && experts[index] < shape.experts) continue;
    throw std::invalid_argument(fmt::format("token {} has the expert id {}, outside -1 to {}", index / shape.top_k,
                                            experts[index], shape.experts - 1));
  }
}

void set_rows(Call& call, const Geometry& geometry, std::int64_t width) {
  const int each = call.quantizes() ? 1 : bytes_of(call.element);
  require_within("a row's width", width, 1, geometry.row_bytes() / each);
  call.width = static_cast<int>(width);
  call.row_bytes = call.width * each;
}

std::int64_t worst_rows(const Shape& shape) {
  if (shape.slab != 0) return std::int64_t{shape.slab} * shape.local_experts;
  const int each = shape.expand ? std::min(shape.top_k, shape.local_experts) : 1;
  return round_up(shape.ranks * shape.max_tokens * each + shape.local_bins() * (shape.align - 1), shape.align);
}

}  // namespace

Shape shape_for(const Geometry& geometry, const ExpertGroup::Routing& routing) {
  Shape shape = geometry.shape();
  require_within("num_experts", routing.num_experts, 1, shape.experts);
  require_experts_divide(routing.num_experts, shape.ranks);
  require_within("top_k", routing.top_k, 1, shape.top_k);
  require_within("max_tokens", routing.max_tokens, 1, shape.max_tokens);
  require_within("align", routing.align, 1, routing.expand && !routing.slabs ? kMaxAlign : 1);
  if (routing.slabs && !routing.expand) throw std::invalid_argument("slabs need expand");
  shape.experts = static_cast<int>(routing.num_experts);
  shape.local_experts = shape.experts / shape.ranks;
  shape.top_k = static_cast<int>(routing.top_k);
  shape.max_tokens = static_cast<int>(routing.max_tokens);
  shape.align = static_cast<int>(routing.align);
  shape.expand = routing.expand;
  shape.slab = routing.slabs ? shape.ranks * shape.max_tokens : 0;
  require_within("the rows of all slabs", std::int64_t{shape.slab} * shape.local_experts, 0, kMaxRows);
  return shape;
}

Call dispatch_call(const Geometry& geometry, const ExpertGroup::Tokens& tokens, bool fused, bool on_host) {
  Call call{.shape = shape_for(geometry, tokens.routing), .fused = fused};
  const Shape& shape = call.shape;
  call.overflows = tokens.count > shape.max_tokens && tokens.may_overflow && tokens.exact;
  if (tokens.count < 0 || (tokens.count > shape.max_tokens && !call.overflows)) {
    throw std::invalid_argument(
        fmt::format("there are {} tokens, and the group's max_tokens is {}", tokens.count, shape.max_tokens));
  }
  if (tokens.exact && (tokens.rows || shape.slab != 0)) throw std::invalid_argument("an exact call finds its own rows");
  if (tokens.labels && shape.expand) throw std::invalid_argument("labels need a row for each token and rank");
  if (on_host) {
    check_experts(tokens.experts, tokens.count, shape);
    check_experts(tokens.labels, tokens.count, shape);
  }
  call.tokens = call.overflows ? 0 : static_cast<int>(tokens.count);
  call.exact = tokens.exact;
  // Rows can be placed only by those who know every count, and so agree on who is masked.
  call.direct = fused && tokens.exact && shape.nodes == 1 && !shape.masks;
  call.scaling = static_cast<Scaling>(tokens.quantize);
  call.element = tokens.dtype == "byte" && !call.quantizes() ? Element::byte : element_named(tokens.dtype);
  set_rows(call, geometry, tokens.width);

  std::int64_t scale_words =
      call.quantizes() ? (tokens.width + kScaleChannels - 1) / kScaleChannels : tokens.scale_words;
  if (call.scaling == Scaling::packed) {
    if (scale_words % 4 != 0) throw std::invalid_argument("packed scales need a width that is a multiple of 512");
    scale_words /= 4;
  }
  require_within("the scales of a row", scale_words, 0, geometry.scale_words());
  call.scale_bytes = 4 * static_cast<int>(scale_words);
  call.shape.parts = parcel_layout(shape, call.scale_bytes);
  if (tokens.rows) require_within("rows", *tokens.rows, 0, kMaxRows);
  call.rows = static_cast<int>(tokens.rows.value_or(worst_rows(shape)));
  call.sms = tokens.sms;
  call.handle = tokens.handle;
  call.forward_handle = tokens.forward_handle;
  call.input = static_cast<const char*>(tokens.x);
  call.input_scales = static_cast<const char*>(tokens.scales);
  call.experts = tokens.experts;
  call.labels = tokens.labels;
  call.weights = tokens.weights;
  call.waits = tokens.waits;
  call.counts = tokens.counts;
  call.offsets = tokens.offsets;
  call.ranges = tokens.ranges;
  return call;
}

Call combine_call(const Geometry& geometry, const ExpertGroup::Results& results, bool fused) {
  Call call{.shape = shape_for(geometry, results.routing), .combines = true, .fused = fused};
  const Shape& shape = call.shape;
  call.shape.parts = parcel_layout(shape, 0);
  call.apart = results.apart && shape.expand;
  call.weighted = results.weighted && shape.expand && !call.apart;
  call.by_slot = results.by_slot;
  call.gradient = static_cast<std::uint8_t>(results.gradient);
  require_within("the rows that come back", std::int64_t{shape.max_tokens} * call.rows_a_token(), 1,
                 geometry.shape().max_tokens);
  // A lane of a warp takes each.
  if (results.biases[0]) require_within("with a bias, top_k", shape.top_k, 1, kMaxTopK - 2);
  call.element = element_named(results.dtype);
  set_rows(call, geometry, results.width);
  call.tokens = static_cast<int>(results.tokens);
  call.sms = results.sms;
  call.handle = results.handle;
  call.input = static_cast<const char*>(results.rows);
  call.input_stride = results.stride.value_or(results.width) * bytes_of(call.element);
  call.experts = call.apart ? results.experts : nullptr;
  call.weights = call.apart ? results.weights : nullptr;
  call.waits = results.waits;
  std::ranges::transform(results.biases, call.biases, [](const void* bias) { return static_cast<const char*>(bias); });
  return call;
}

}  // namespace crossdock::ep
