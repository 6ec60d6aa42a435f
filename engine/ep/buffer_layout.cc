#include "engine/ep/buffer_layout.h"

#include <algorithm>

#include "engine/ep/checks.h"

namespace crossdock::ep {
namespace {

constexpr std::int64_t kAlignment = 512;
constexpr std::int64_t kHeader = MessageLayout::kHeaderBytes;
// torch's allocator rounds a segment up to a multiple of 2 MiB, and pads one that is smaller than 10 MiB.
constexpr std::int64_t kSegmentUnit = std::int64_t{2} << 20;
constexpr std::int64_t kMinSegment = std::int64_t{10} << 20;

// The default of `buffer_bytes`. It holds a whole prefill of 4,096 tokens for a node of 8 ranks, and leaves room for
// the heads within 2 GiB.
constexpr std::int64_t kDefaultBudget = std::int64_t{1920} << 20;

// A chunk costs an iteration and a write. That is worth paying sooner when it crosses the bus to the host twice, but
// chunks below these sizes have made steps slower.
constexpr std::int64_t kLeastChunk = 12 << 20;
constexpr std::int64_t kLeastChunkThroughHost = 4 << 20;

// A group that masks failures waits no longer for a late rank than for a frozen one.
Duration late_timeout_of(const GroupOptions& options, Duration timeout) {
  return options.late_timeout && !options.mask_failures ? std::max(*options.late_timeout, timeout) : Duration{};
}

/// A long row starts on a cache line. A short one is only aligned for vector loads.
std::int64_t row_stride_for(std::int64_t row_bytes, std::int64_t scale_bytes) {
  return round_up(round_up(row_bytes, 4) + scale_bytes, row_bytes >= 2048 ? 128 : 16);
}

std::int64_t entries_at_for(const Shape& shape) {
  return round_up(kHeader + std::int64_t{sizeof(int)} * (shape.experts + shape.ranks), kHeader);
}

/// Sets the layout of a dispatch's head.
void lay_out_head(Shape& shape) {
  MessageLayout& layout = shape.message_layout;
  const int entry_bytes = shape.top_k * int{sizeof(Entry)};
  layout.entries_at = static_cast<int>(entries_at_for(shape));
  if (shape.nodes == 1) {
    layout.fixed_head_bytes = layout.entries_at + std::int64_t{entry_bytes} * shape.max_tokens;
    return;
  }
  const int packing_bytes = PackingIndex::words_for(0) * int{sizeof(int)};
  layout.fixed_head_bytes = layout.entries_at + packing_bytes;
  layout.head_bytes_per_token = entry_bytes + packing_bytes;
}

}  // namespace

BufferLayout::BufferLayout(const GroupOptions& options, Topology topology, bool host_relay, Duration timeout)
    : topology_(std::move(topology)) {
  const int ranks = topology_.ranks();
  const std::int64_t experts = round_up(options.num_experts, ranks);
  shape_ = {.rank = options.rank,
            .ranks = ranks,
            .nodes = topology_.node_count(),
            .experts = static_cast<int>(experts),
            .top_k = static_cast<int>(options.top_k),
            .local_experts = static_cast<int>(experts / ranks),
            .max_tokens = static_cast<int>(options.max_tokens),
            .align = static_cast<int>(options.align),
            .expand = options.expand,
            .mask_failures = options.mask_failures,
            .is_gateway = topology_.is_gateway(options.rank),
            .host_relay = host_relay && topology_.node_count() > 1,
            .timeout_ns = static_cast<u64>(timeout.count()),
            .late_timeout_ns = static_cast<u64>(late_timeout_of(options, timeout).count())};

  // A group that is sized in bytes has scales for as many channels as a row could hold in 16-bit numbers.
  const std::int64_t channels = options.row_bytes ? *options.row_bytes / 2 : options.hidden;
  const std::int64_t token_bytes = options.row_bytes.value_or(channels * bytes_of(element_named(options.dtype)));
  // The gradient of the weights is combined as rows of `top_k` floats.
  max_row_bytes_ = std::max(token_bytes, 4 * options.top_k);
  max_scale_words_ = channels / kScaleChannels + 1;

  int most_parts = 0;
  for (int rank = 0; rank < ranks; ++rank)
    most_parts = std::max(most_parts, staged_parts(rank) + 2 * boxes(rank) + inbox_copies(rank));
  window_budget_ = options.buffer_bytes.value_or(kDefaultBudget) / kBuffers / most_parts;

  // However small the budget, a chunk has one token, which may have a row for each of its entries.
  const std::int64_t stride = row_stride_for(max_row_bytes_, 4 * max_scale_words_);
  const std::int64_t least_rows =
      options.mask_failures ? options.max_tokens : std::max(options.slab_tokens, kStreamedChunks * options.top_k);
  const std::int64_t rows = std::min(options.max_tokens * stride, std::max(window_budget_, least_rows * stride));
  may_stream_ = !options.mask_failures && options.max_tokens * stride > window_budget_;
  rows_bytes_ = round_up(rows + (kMaxChunks + 1) * 2 * kHeader, kAlignment);
  lay_out_head(shape_);
  head_bytes_ = round_up(shape_.message_layout.rows_at(shape_.max_tokens, {0}), kAlignment);
  size_pool(options, token_bytes);
}

void BufferLayout::size_pool(const GroupOptions& options, std::int64_t token_bytes) {
  // By default the pool holds three results: one round's rows, their expert outputs, and the next round's rows. Each is
  // sized for even routing, plus an eighth. On a GPU it is of use only where peers store and read rows in place.
  const std::int64_t rows =
      options.max_tokens * (options.expand ? options.top_k : std::min<std::int64_t>(options.top_k, shape_.ranks));
  const std::int64_t padding = shape_.local_experts * (options.align - 1);
  const std::int64_t default_bytes = 3 * ((rows + rows / 8 + padding) * token_bytes + 2 * kAlignment);
  if (options.place.on_gpu() && !shape_.allows_in_place()) return;
  pool_bytes_ = round_up(options.pool_bytes.value_or(default_bytes), kAlignment);
  if (!options.place.on_gpu() || pool_bytes_ == 0) return;

  // With `expand`, expert outputs on a GPU don't come from the pool. Two larger segments then allow for uneven routing.
  const std::int64_t segments = options.expand && !options.pool_bytes ? 2 : 3;
  segment_bytes_ = std::max(round_up(std::min(pool_bytes_, default_bytes) / segments, kSegmentUnit), kMinSegment);
  pool_bytes_ = std::max(segments, pool_bytes_ / segment_bytes_) * segment_bytes_ + kAlignment;
}

int BufferLayout::boxes(int rank) const {
  return shape_.nodes > 1 ? std::max({topology_.far_nodes(rank), topology_.served_sources(rank), 1}) : 0;
}

std::int64_t BufferLayout::buffer_bytes(int rank) const {
  return std::int64_t{sizeof(Flags) + sizeof(ProxyMailbox)} + pool_at(rank) + relay_bytes(rank);
}

void BufferLayout::lay_out(DispatchCall& call) const {
  call.shape.message_layout = {};
  lay_out_head(call.shape);
  lay_out_rows(call, call.scale_bytes, 1);
}

void BufferLayout::lay_out(CombineCall& call) const {
  // Only a combine within one node has counts in its head.
  call.shape.message_layout = {.fixed_head_bytes = shape_.nodes == 1 ? entries_at_for(call.shape) : 2 * kHeader};
  lay_out_rows(call, 0, call.rows_per_token());
}

void BufferLayout::lay_out_rows(Call& call, int scale_bytes, int rows_per_token) const {
  Shape& shape = call.shape;
  const std::int64_t stride = row_stride_for(call.row_bytes, scale_bytes);
  const std::int64_t token_bytes = stride * rows_per_token;
  const std::int64_t fit = std::max<std::int64_t>(window_budget_ / token_bytes, kStreamedChunks);
  // A rank that was masked between two chunks would leave rows that have been counted, and never come.
  if (shape.mask_failures) {
    shape.window_chunks = 1;
    shape.chunk_tokens = shape.max_tokens;
  } else if (shape.max_tokens > fit && shape.slab_rows == 0) {
    shape.window_chunks = kStreamedChunks;
    shape.chunk_tokens = static_cast<int>(fit / kStreamedChunks);
  } else {
    const std::int64_t least = shape.host_relay ? kLeastChunkThroughHost : kLeastChunk;
    const std::int64_t chunks =
        shape.nodes == 1 ? 1 : std::clamp<std::int64_t>(shape.max_tokens * stride / least, 1, kMaxChunks);
    shape.window_chunks = static_cast<int>(chunks);
    shape.chunk_tokens = static_cast<int>((shape.max_tokens + chunks - 1) / chunks);
  }

  MessageLayout& layout = shape.message_layout;
  layout.scales_at = static_cast<int>(round_up(call.row_bytes, 4));
  layout.row_stride = static_cast<int>(stride);
  layout.chunk_stride = round_up(shape.chunk_tokens * token_bytes, kHeader) + kHeader;
  layout.window_stride = round_up(std::min(shape.window_tokens(), shape.max_tokens) * token_bytes, kHeader) +
                         2 * kHeader * shape.window_chunks;
  require_within("the bytes of a call with slabs", layout.window_stride, 0, rows_bytes_);
}

}  // namespace crossdock::ep
