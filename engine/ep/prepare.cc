#include "engine/ep/prepare.h"

#include <algorithm>
#include <stdexcept>

#include "engine/ep/checks.h"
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

void set_row_bytes(Call& call, const BufferLayout& layout, int element_bytes) {
  require_within("a row's width", call.width, 1, layout.max_row_bytes() / element_bytes);
  call.row_bytes = call.width * element_bytes;
}

void set_scale_bytes(DispatchCall& call, const BufferLayout& layout) {
  if (call.quantizes()) {
    const int scales = (call.width + kScaleChannels - 1) / kScaleChannels;
    call.scale_bytes = call.fp8 == Fp8Mode::ue8m0_scales ? scales : 4 * scales;
    if (call.scale_bytes % 4 != 0) throw std::invalid_argument("packed scales need a width that is a multiple of 512");
  }
  require_within("the scales of a row", call.scale_bytes / 4, 0, layout.max_scale_words());
  if (call.scale_bytes % 4 != 0) throw std::invalid_argument("the scales of a row must be whole 32-bit words");
}

u64 routing_word(const Shape& shape) {
  return static_cast<u64>(shape.slab_rows != 0 ? 1 : 0) << 63 | static_cast<u64>(shape.max_tokens) << 37 |
         static_cast<u64>(shape.align) << 20 | static_cast<u64>(shape.experts) << 7 |
         static_cast<u64>(shape.top_k) << 1 | (shape.expand ? 1U : 0U);
}

std::int64_t worst_case_rows(const Shape& shape) {
  if (shape.slab_rows != 0) return std::int64_t{shape.slab_rows} * shape.local_experts;
  const int rows_per_token = shape.expand ? std::min(shape.top_k, shape.local_experts) : 1;
  return round_up(shape.ranks * shape.max_tokens * rows_per_token + shape.local_bins() * (shape.align - 1),
                  shape.align);
}

}  // namespace

Shape shape_for(const BufferLayout& layout, const Routing& routing) {
  Shape shape = layout.shape();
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
  shape.by_ranks = Divisor(shape.ranks);
  shape.by_top_k = Divisor(shape.top_k);
  shape.by_local_experts = Divisor(shape.local_experts);
  shape.by_max_tokens = Divisor(shape.max_tokens);
  shape.slab_rows = routing.slabs ? shape.ranks * shape.max_tokens : 0;
  require_within("the rows of all slabs", std::int64_t{shape.slab_rows} * shape.local_experts, 0, kMaxRows);
  return shape;
}

void prepare(DispatchCall& call, const BufferLayout& layout, const Routing& routing, bool on_host) {
  const Shape& shape = call.shape = shape_for(layout, routing);
  call.overflows = call.tokens > shape.max_tokens && call.may_overflow && call.exact;
  if (call.tokens < 0 || (call.tokens > shape.max_tokens && !call.overflows)) {
    throw std::invalid_argument(
        fmt::format("there are {} tokens, and the group's max_tokens is {}", call.tokens, shape.max_tokens));
  }
  const bool has_rows = call.rows != DispatchCall::kWorstCaseRows;
  if (call.exact && (has_rows || shape.slab_rows != 0)) throw std::invalid_argument("an exact call finds its own rows");
  if (call.labels && shape.expand) throw std::invalid_argument("labels need a row for each token and rank");
  if (call.quantizes() && call.element == Element::byte) throw std::invalid_argument("bytes can't be quantized");
  if (on_host) {
    check_experts(call.experts, call.tokens, shape);
    check_experts(call.labels, call.tokens, shape);
  }
  if (call.overflows) call.tokens = 0;
  // Storing in place needs every rank's counts first, so the first half must be free to wait for them.
  call.in_place = call.single_phase && call.exact && shape.allows_in_place();
  set_row_bytes(call, layout, call.quantizes() ? 1 : bytes_of(call.element));
  set_scale_bytes(call, layout);
  call.scale_stride = std::max(shape.slab_rows, 1);
  call.by_scale_stride = Divisor(call.scale_stride);
  call.routing = routing_word(shape);
  layout.lay_out(call);
  if (has_rows) {
    require_within("rows", call.rows, 0, kMaxRows);
  } else {
    call.rows = static_cast<int>(worst_case_rows(shape));
  }
}

void prepare(CombineCall& call, const BufferLayout& layout, const Routing& routing) {
  const Shape& shape = call.shape = shape_for(layout, routing);
  call.per_expert_rows = call.per_expert_rows && shape.expand;
  call.weighted = call.weighted && shape.expand && !call.per_expert_rows;
  if (!call.per_expert_rows) {
    call.experts = nullptr;
    call.weights = nullptr;
  }
  require_within("the rows that come back", std::int64_t{shape.max_tokens} * call.rows_per_token(), 1,
                 layout.shape().max_tokens);
  // Each bias and each entry takes one lane of a warp.
  if (call.biases[0]) require_within("with a bias, top_k", shape.top_k, 1, kMaxTopK - 2);
  if (call.element == Element::byte) throw std::invalid_argument("bytes can't be summed");
  set_row_bytes(call, layout, bytes_of(call.element));
  layout.lay_out(call);
  call.routing = routing_word(shape);
  if (call.most_tokens < 0) call.most_tokens = shape.max_tokens;
  if (call.input_stride == CombineCall::kDense) call.input_stride = call.row_bytes;
}

}  // namespace crossdock::ep
