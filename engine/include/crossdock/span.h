#pragma once

// Spans: the scatter-gather lists that transfers read and write.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "crossdock/api.h"
#include "crossdock/layout.h"

namespace crossdock {

class RegionState;
struct RemoteState;

/// One dimension of a block that is a grid. The stride is in bytes.
struct Axis {
  std::uint64_t count = 0;
  std::uint64_t stride = 0;
};

/// Where the blocks of a span are, in bytes.
struct BlockShape {
  std::uint64_t size = 0;
  std::optional<std::uint64_t> stride;  ///< The distance from one id to the next. The default is `size`.
  std::uint64_t offset = 0;             ///< Where the block with id 0 starts.
  /// With axes, a block is a grid that has `size` bytes at each point, and `stride` must be set. The slowest axis comes
  /// first.
  std::vector<Axis> axes;
};

/// Says which bytes, in which order. A span is immutable, and copies the ids that it is given. A range that doesn't fit
/// throws std::invalid_argument.
template <class Source>
class CROSSDOCK_API BasicSpan {
 public:
  using Sources = SmallVector<std::shared_ptr<Source>>;

  BasicSpan() = default;
  /// For the engine. The tags of `layout` index `sources`.
  BasicSpan(Layout layout, Sources sources) : layout_(std::move(layout)), sources_(std::move(sources)) {}

  std::uint64_t nbytes() const { return layout_.nbytes(); }
  BasicSpan slice(std::uint64_t start, std::uint64_t stop) const;
  BasicSpan blocks(std::span<const std::int64_t> ids, const BlockShape& shape) const;
  BasicSpan segments(std::span<const std::int64_t> offsets, std::span<const std::int64_t> lengths) const;
  static BasicSpan join(std::span<const BasicSpan> parts);

  /// For the engine.
  const Layout& layout() const { return layout_; }
  const Sources& sources() const { return sources_; }

 private:
  BasicSpan(std::uint64_t address, std::uint64_t length, std::uint32_t tag, const Sources& sources)
      : layout_(address, length, tag), sources_(sources) {}

  BasicSpan select(const Pattern& inner) const;

  Layout layout_;
  Sources sources_;
};

/// Bytes of this process.
using Span = BasicSpan<RegionState>;
/// Bytes of a peer, through one ticket or several.
using RemoteSpan = BasicSpan<RemoteState>;

extern template class CROSSDOCK_API BasicSpan<RegionState>;
extern template class CROSSDOCK_API BasicSpan<RemoteState>;

}  // namespace crossdock
