#include "engine/memory/overlap.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <queue>
#include <span>

#include "crossdock/limits.h"
#include "crossdock/span.h"

namespace crossdock {
namespace {

// Marking a block costs about an eighth of what examining a run does.
constexpr std::uint64_t kBlocksPerRun = 8;

/// Patterns whose address ranges overlap, directly or through other patterns of the cluster.
struct Cluster {
  std::span<const Pattern* const> patterns;
  std::uint64_t low;
  std::uint64_t high;
};

class Bitmap {
 public:
  /// Whether a bitmap is worth having: clearing `bits` bits must cost no more than making `marks` marks.
  static bool is_worthwhile(std::uint64_t bits, std::uint64_t marks) { return bits / 512 <= marks + 64; }

  Bitmap() = default;
  explicit Bitmap(std::uint64_t bits) : words_(bits / 64 + 1) {}

  explicit operator bool() const { return !words_.empty(); }

  /// Sets the bits from `first` to `last`. Returns whether any of them was set already, or lies outside the bitmap.
  bool set(std::uint64_t first, std::uint64_t last) {
    return update_range(first, last, [](std::uint64_t& word, std::uint64_t mask) { word |= mask; });
  }
  bool any(std::uint64_t first, std::uint64_t last) {
    return update_range(first, last, [](std::uint64_t& /*word*/, std::uint64_t /*mask*/) {});
  }
  /// As `set`, for the single bit at `origin` plus each id.
  bool set_each(std::uint64_t origin, std::span<const std::uint64_t> ids) {
    std::uint64_t* const words = words_.data();
    const std::uint64_t size = words_.size();
    std::uint64_t seen = 0;
    for (const std::uint64_t id : ids) {
      const std::uint64_t bit = origin + id;
      if (bit / 64 >= size) return true;
      const std::uint64_t mask = std::uint64_t{1} << bit % 64;
      seen |= words[bit / 64] & mask;
      words[bit / 64] |= mask;
    }
    return seen != 0;
  }

 private:
  template <class Update>
  bool update_range(std::uint64_t first, std::uint64_t last, const Update& update) {
    if (first > last || last / 64 >= words_.size()) return true;
    std::uint64_t seen = 0;
    for (std::uint64_t index = first / 64; index <= last / 64; ++index) {
      std::uint64_t mask = ~std::uint64_t{0};
      if (index == first / 64) mask <<= first % 64;
      if (index == last / 64) mask &= ~std::uint64_t{0} >> (63 - last % 64);
      seen |= words_[index] & mask;
      update(words_[index], mask);
    }
    return seen != 0;
  }

  std::vector<std::uint64_t> words_;
};

/// Splits a block's grid into tiles. A tile is a range of `extent` bytes within which the grid names no byte twice.
class Tiles {
 public:
  /// Axes with a stride of `unit` or more lead from one tile to the next.
  Tiles(const Pattern& pattern, std::uint64_t unit) : extent_(pattern.size) {
    std::array<Axis, limits::kAxes> axes{};
    for (std::size_t index = 0; index < pattern.depth; ++index) {
      axes[index] = {pattern.axes[2 * index], pattern.axes[2 * index + 1]};
    }
    std::ranges::sort(axes, {}, &Axis::stride);
    for (const Axis& axis : axes) {
      if (axis.count == 0) continue;
      if (axis.stride >= extent_ && axis.stride < unit) {
        extent_ += (axis.count - 1) * axis.stride;
      } else {
        outer_[depth_++] = axis;
        count_ *= axis.count;
      }
    }
  }

  std::uint64_t extent() const { return extent_; }
  std::uint64_t count() const { return count_; }
  std::uint64_t offset(std::uint64_t tile) const {
    std::uint64_t found = 0;
    for (const Axis& axis : std::span(outer_).first(depth_)) {
      found += tile % axis.count * axis.stride;
      tile /= axis.count;
    }
    return found;
  }

 private:
  std::uint64_t extent_;
  std::uint64_t count_ = 1;
  std::array<Axis, limits::kAxes> outer_{};
  std::size_t depth_ = 0;
};

/// Divides memory into cells of one block's stride, and tells whether two tiles touch the same cell.
class BlockCells {
 public:
  BlockCells(const Cluster& cluster, const Pattern& largest, std::uint64_t tiles) : unit_(largest.stride) {
    const std::uint64_t block = largest.base + largest.ids[0] * unit_;
    origin_ = block - (block - cluster.low + unit_ - 1) / unit_ * unit_;
    if (const std::uint64_t cells = (cluster.high - origin_) / unit_ + 1; Bitmap::is_worthwhile(cells, tiles)) {
      dense_ = Bitmap(cells);
    }
  }

  /// Marks one tile of each of the pattern's blocks. Returns true as soon as it knows of a collision.
  bool mark(const Pattern& pattern, std::uint64_t offset, std::uint64_t extent) {
    const std::uint64_t start = pattern.base + offset - origin_;
    if (!pattern.ids) return mark_tile(start, extent);
    const std::span ids(pattern.ids, pattern.blocks());
    const std::uint64_t first = start + ids[0] * unit_;
    if (dense_ && pattern.stride == unit_ && first % unit_ + extent <= unit_) {
      return dense_.set_each(first / unit_ - ids[0], ids);
    }
    return std::ranges::any_of(ids, [&](std::uint64_t id) { return mark_tile(start + id * pattern.stride, extent); });
  }

  /// Returns whether any tiles collide that `mark` couldn't tell of. Call this after all tiles have been marked.
  bool collide() {
    std::ranges::sort(sparse_);
    const auto touch = [](const auto& earlier, const auto& later) { return earlier.second >= later.first; };
    return std::ranges::adjacent_find(sparse_, touch) != sparse_.end();
  }

 private:
  bool mark_tile(std::uint64_t start, std::uint64_t extent) {
    if (dense_) return dense_.set(start / unit_, (start + extent - 1) / unit_);
    sparse_.emplace_back(start / unit_, (start + extent - 1) / unit_);
    return false;
  }

  std::uint64_t unit_;
  std::uint64_t origin_;
  Bitmap dense_;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> sparse_;
};

// A result of true is certain. False means only that the blocks' ids can't prove it.
bool blocks_are_disjoint(const Cluster& cluster, std::uint64_t max_tiles) {
  const Pattern& largest = **std::ranges::max_element(cluster.patterns, {}, &Pattern::blocks);
  if (std::ranges::any_of(cluster.patterns, &Pattern::marks) || !largest.ids) return false;
  if (cluster.patterns.size() == 1 && largest.blocks() == 1) return Tiles(largest, ~std::uint64_t{0}).count() == 1;
  if (largest.stride < largest.size || largest.stride > cluster.high - cluster.low) return false;

  std::uint64_t total = 0;
  for (const Pattern* pattern : cluster.patterns) total += pattern->blocks() * Tiles(*pattern, largest.stride).count();
  if (total > max_tiles) return false;
  BlockCells cells(cluster, largest, total);
  for (const Pattern* pattern : cluster.patterns) {
    const Tiles tiles(*pattern, largest.stride);
    for (std::uint64_t tile = 0; tile < tiles.count(); ++tile) {
      if (cells.mark(*pattern, tiles.offset(tile), tiles.extent())) return false;
    }
  }
  return !cells.collide();
}

struct PlacedRun {
  std::uint64_t address;
  std::uint64_t end;
  std::uint64_t offset;  ///< The run's position in the layout.
};

template <class Visitor>
void for_each_run(const Cluster& cluster, const Visitor& visitor) {
  for (const Pattern* pattern : cluster.patterns) {
    for (std::uint64_t index = 0; index < pattern->count; ++index) {
      const std::uint64_t address = pattern->address(index);
      visitor(PlacedRun{address, address + pattern->length(index), pattern->start + pattern->bytes_before(index)});
    }
  }
}

// Returns runs that may overlap others. Every run that does overlap is included, except for the middle ones of a series
// of identical runs.
std::vector<PlacedRun> candidate_runs(const Cluster& cluster, std::uint64_t count) {
  std::uint64_t edges = 0;
  std::uint64_t reached = 0;
  bool rising = true;
  for_each_run(cluster, [&](const PlacedRun& run) {
    edges |= (run.address - cluster.low) | (run.end - cluster.low);
    rising &= run.address >= std::exchange(reached, run.end);
  });
  std::vector<PlacedRun> candidates;
  if (rising) return candidates;
  const auto keep = [&](const PlacedRun& run) {
    // A padded block table names one block many times in a row. The first and the last stand for them all.
    const auto is_identical = [&](const PlacedRun& other) {
      return other.address == run.address && other.end == run.end && other.offset < run.offset;
    };
    if (candidates.size() >= 2 && is_identical(candidates.back()) && is_identical(candidates[candidates.size() - 2]))
      candidates.pop_back();
    candidates.push_back(run);
  };

  const int shift = std::countr_zero(edges);
  const std::uint64_t cells = ((cluster.high - cluster.low) >> shift) + 1;
  if (!Bitmap::is_worthwhile(cells, count)) {
    for_each_run(cluster, keep);
    return candidates;
  }
  const auto first = [&](const PlacedRun& run) { return (run.address - cluster.low) >> shift; };
  const auto last = [&](const PlacedRun& run) { return (run.end - 1 - cluster.low) >> shift; };
  Bitmap named(cells);
  Bitmap repeated;
  for_each_run(cluster, [&](const PlacedRun& run) {
    if (!named.set(first(run), last(run))) return;
    if (!repeated) repeated = Bitmap(cells);
    repeated.set(first(run), last(run));
  });
  if (!repeated) return candidates;
  for_each_run(cluster, [&](const PlacedRun& run) {
    if (repeated.any(first(run), last(run))) keep(run);
  });
  return candidates;
}

// Sweeps the addresses in rising order, and keeps track of the runs that cover the current address.
void add_last_repeats(std::vector<PlacedRun> runs, std::vector<ByteRange>& found) {
  std::ranges::sort(runs, {}, &PlacedRun::address);
  const auto earlier = [](const PlacedRun& a, const PlacedRun& b) { return a.offset < b.offset; };
  std::priority_queue<PlacedRun, std::vector<PlacedRun>, decltype(earlier)> latest(earlier);
  std::priority_queue<std::uint64_t, std::vector<std::uint64_t>, std::greater<>> ends;
  std::uint64_t at = 0;
  for (auto next = runs.begin(); next != runs.end() || !ends.empty();) {
    if (ends.empty()) at = next->address;
    for (; next != runs.end() && next->address == at; ++next) {
      latest.push(*next);
      ends.push(next->end);
    }
    const std::uint64_t until = next == runs.end() ? ends.top() : std::min(ends.top(), next->address);
    while (latest.top().end <= at) latest.pop();
    if (ends.size() > 1) found.push_back({latest.top().offset + (at - latest.top().address), until - at});
    for (at = until; !ends.empty() && ends.top() == at;) ends.pop();
  }
}

void sort_and_merge(std::vector<ByteRange>& ranges) {
  std::ranges::sort(ranges, {}, &ByteRange::offset);
  std::size_t kept = 0;
  for (const ByteRange range : ranges) {
    if (kept > 0 && ranges[kept - 1].offset + ranges[kept - 1].length == range.offset) {
      ranges[kept - 1].length += range.length;
    } else {
      ranges[kept++] = range;
    }
  }
  ranges.resize(kept);
}

}  // namespace

std::optional<std::vector<ByteRange>> last_repeats(const Layout& layout, std::uint64_t max_runs) {
  std::vector<ByteRange> found;
  if (layout.runs() <= 1) return found;
  const std::uint64_t max_tiles = kBlocksPerRun * max_runs;
  if (layout.patterns().size() > max_runs || layout.blocks() > max_tiles) return {};
  std::vector<const Pattern*> sorted;
  for (const Pattern& pattern : layout.patterns()) sorted.push_back(&pattern);
  std::ranges::sort(sorted, {}, &Pattern::low);

  for (auto next = sorted.begin(); next != sorted.end();) {
    const auto first = next;
    Cluster cluster{{}, (*first)->low, (*first)->high};
    std::uint64_t runs = 0;
    for (; next != sorted.end() && (*next)->low < cluster.high; ++next) {
      cluster.high = std::max(cluster.high, (*next)->high);
      runs += (*next)->count;
    }
    cluster.patterns = {first, next};
    if (runs == 1 || blocks_are_disjoint(cluster, max_tiles)) continue;
    if (runs > max_runs) return {};
    max_runs -= runs;
    add_last_repeats(candidate_runs(cluster, runs), found);
  }
  sort_and_merge(found);
  return found;
}

}  // namespace crossdock
