// Checks the search for bytes that a span names twice against a byte-by-byte loop.

#include "engine/memory/overlap.h"

#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <random>

#include "crossdock/span.h"
#include "engine/os/cursor.h"

namespace crossdock {
namespace {

constexpr std::uint64_t kNoLimit = 1 << 26;

Span all_of_memory() { return {Layout(Pattern::run(1 << 20, std::uint64_t{1} << 40)), {}}; }

Span joined_spans(const std::vector<Span>& parts) {
  Layout whole;
  for (const Span& part : parts) whole.append_slice(part.layout(), 0, part.nbytes());
  return {whole, {}};
}

std::vector<ByteRange> last_repeats_byte_by_byte(const Layout& layout) {
  std::map<std::uint64_t, std::vector<std::uint64_t>> offsets;
  std::uint64_t offset = 0;
  for (Cursor at(layout); !at.ended(); at.advance(1)) offsets[at.address()].push_back(offset++);
  std::vector<bool> wins(offset);
  for (const auto& [address, named] : offsets) wins[named.back()] = named.size() > 1;
  std::vector<ByteRange> ranges;
  for (offset = 0; offset < wins.size(); ++offset) {
    if (!wins[offset]) continue;
    if (offset == 0 || !wins[offset - 1]) ranges.push_back({offset, 0});
    ++ranges.back().length;
  }
  return ranges;
}

class RandomTargets : public ::testing::TestWithParam<unsigned> {
 protected:
  std::uint64_t below(std::uint64_t bound) { return random() % bound; }

  Span part(std::uint64_t stride, std::uint64_t id_range) {
    std::vector<std::int64_t> ids(1 + below(6));
    for (std::int64_t& id : ids) id = static_cast<std::int64_t>(below(id_range));
    if (below(4) == 0) ids.insert(ids.end(), 3, ids.front());
    if (below(5) == 0) {
      std::vector<std::int64_t> lengths(ids.size());
      for (std::int64_t& length : lengths) length = static_cast<std::int64_t>(1 + below(9));
      return all_of_memory().segments(ids, lengths);
    }
    BlockShape shape{.size = 1 + below(8), .stride = below(8) == 0 ? below(40) : stride, .offset = below(stride)};
    for (std::uint64_t axes = below(4); axes > 0; --axes) {
      shape.axes.push_back({2 + below(2), below(3) == 0 ? stride * id_range : below(stride / 2)});
    }
    const Span blocks = all_of_memory().blocks(ids, shape);
    return below(3) == 0 ? blocks.slice(below(blocks.nbytes()), blocks.nbytes()) : blocks;
  }

  std::mt19937_64 random{GetParam()};
};

TEST_P(RandomTargets, TheLastRepeatsAreThoseOfAPlainLoop) {
  int without_repeats = 0;
  for (int round = 0; round < 500; ++round) {
    const std::uint64_t stride = 16 + below(100);
    const std::uint64_t id_range = std::uint64_t{8} << 4 * below(6);
    std::vector<Span> parts;
    for (std::uint64_t count = 1 + below(3); count > 0; --count) parts.push_back(part(stride, id_range));
    const Layout layout = joined_spans(parts).layout();
    const std::vector<ByteRange> expected = last_repeats_byte_by_byte(layout);
    ASSERT_EQ(last_repeats(layout, kNoLimit), expected) << "in round " << round;
    without_repeats += expected.empty() ? 1 : 0;
  }
  EXPECT_GT(without_repeats, 50);
  EXPECT_LT(without_repeats, 450);
}

INSTANTIATE_TEST_SUITE_P(Overlap, RandomTargets, ::testing::Range(0U, 4U));

TEST(Overlap, DistinctBlocksOfAPagedCacheAreToldApartWithoutListingTheirRuns) {
  std::vector<std::int64_t> ids(1000);
  std::iota(ids.rbegin(), ids.rend(), 1);
  const std::vector<std::int64_t> last = {0};
  constexpr std::uint64_t kBlock = 32768;
  // The span has keys and then values, half of each token's heads, and a last block that is partly filled.
  const auto heads = [&](std::uint64_t tokens) {
    return BlockShape{.size = 1024, .stride = kBlock, .offset = 1024, .axes = {{2, 4096 * kBlock}, {tokens, 2048}}};
  };
  const Span span = joined_spans({all_of_memory().blocks(ids, heads(16)), all_of_memory().blocks(last, heads(5))});
  ASSERT_GT(span.layout().runs(), 30'000);
  EXPECT_EQ(last_repeats(span.layout(), 512), std::vector<ByteRange>());

  ids.back() = ids.front();
  EXPECT_EQ(last_repeats(all_of_memory().blocks(ids, heads(16)).layout(), 512), std::nullopt);
}

}  // namespace
}  // namespace crossdock
