// Checks random layouts against plain lists of their addresses.

#include "crossdock/layout.h"

#include <gtest/gtest.h>

#include <random>

#include "engine/device/gpu.h"
#include "engine/memory/id_pool.h"
#include "engine/memory/run_list.h"
#include "engine/os/copy.h"
#include "engine/os/cursor.h"
#include "engine/os/system.h"
#include "engine/wire/codec.h"

namespace crossdock {
namespace {

using Addresses = std::vector<std::uint64_t>;

Addresses every_byte(const Layout& layout) {
  Addresses all;
  for (Cursor at(layout); !at.ended(); at.advance(1)) all.push_back(at.address());
  return all;
}

class Layouts : public ::testing::TestWithParam<unsigned> {
 protected:
  /// Returns a layout of a few patterns of each kind, within the first `extent` bytes.
  Layout scattered(std::uint64_t extent) {
    Layout layout;
    RunList runs(layout);
    for (std::uint64_t patterns = 1 + random() % 4; patterns > 0; --patterns, runs.flush()) {
      if (extent > 300 && random() % 2 == 0) {
        layout.append(grids(extent));
        continue;
      }
      const std::uint64_t size = random() % 2 == 0 ? 1 + random() % std::min<std::uint64_t>(extent, 20) : 0;
      for (std::uint64_t count = 1 + random() % 12; count > 0; --count) {
        const std::uint64_t length = size > 0 ? size : 1 + random() % std::min<std::uint64_t>(extent, 20);
        runs.add(random() % (extent - length + 1), length);
      }
    }
    return layout;
  }

  /// Returns blocks with up to four axes, of which the first and the last are partial.
  Pattern grids(std::uint64_t extent) {
    const auto words = allocate_ids(13);
    Pattern pattern{.size = 1 + random() % 9, .stride = 1, .ids = words.get() + 8, .high = extent};
    pattern.axes = words.get();
    pattern.storage = words;
    pattern.depth = 1 + random() % 4;
    for (std::ptrdiff_t axis = 0; axis < pattern.depth; ++axis) {
      words[2 * axis] = 2 + random() % 2;
      pattern.cells *= static_cast<std::uint32_t>(words[2 * axis]);
      words[2 * axis + 1] = random() % 30;
    }
    std::generate_n(words.get() + 8, 5, [&] { return random() % (extent - 250); });
    const std::uint64_t runs = std::uint64_t{5} * pattern.cells;
    pattern.keep(random() % (runs / 2), runs - random() % (runs / 2));
    return pattern;
  }

  std::mt19937_64 random{GetParam()};
};

TEST_P(Layouts, SlicesAndSelectionsNameTheSameBytesAsIndexing) {
  const Layout outer = scattered(1000);
  const Layout inner = scattered(outer.nbytes());
  const Addresses bytes = every_byte(outer);
  Layout selected;
  for (const Pattern& pattern : inner.patterns()) ASSERT_TRUE(selected.append_selection(outer, pattern, 100'000));
  Addresses expected;
  for (const std::uint64_t position : every_byte(inner)) expected.push_back(bytes[position]);
  EXPECT_EQ(every_byte(selected), expected);

  const std::uint64_t start = random() % bytes.size();
  const std::span wanted = std::span(bytes).subspan(start, random() % (bytes.size() - start + 1));
  EXPECT_EQ(every_byte(outer.slice(start, wanted.size())), Addresses(wanted.begin(), wanted.end()));
}

TEST_P(Layouts, WhatFitsIsNeverEmptyAndKeepsBothBounds) {
  const Layout layout = scattered(1000);
  for (std::uint64_t offset = 0; offset < layout.nbytes(); ++offset) {
    const std::uint64_t length = layout.fit(offset, 50, 3);
    EXPECT_TRUE(length > 0 && length <= 50);
    EXPECT_LE(layout.slice(offset, length).runs(), 3);
    const std::uint64_t by_blocks = layout.fit_blocks(offset, 5000, 3);
    EXPECT_GT(by_blocks, 0);
    EXPECT_LE(layout.slice(offset, by_blocks).blocks(), 3 + 2);
  }
}

TEST_P(Layouts, WalkingFindsTheSameBytesAsSeeking) {
  const Layout layout = scattered(1000);
  const Addresses walked = every_byte(layout);
  for (std::uint64_t offset = 0; offset < layout.nbytes(); ++offset) {
    ASSERT_EQ(Cursor(layout, offset).address(), walked[offset]);
  }
}

TEST_P(Layouts, SurviveTheWire) {
  const Layout whole = scattered(1000);
  const Layout layout = whole.slice(whole.nbytes() / 3, whole.nbytes() / 2);
  Layout received;
  for (const Pattern& pattern : layout.patterns()) received.append(Reader(Writer().pattern(pattern).bytes()).pattern());
  EXPECT_EQ(every_byte(received), every_byte(layout));
}

TEST_P(Layouts, StreamingStoresCopyExactlyAtAnyAlignment) {
  std::vector<char> source(6000);
  std::vector<char> target(6000);
  std::ranges::generate(source, [this] { return static_cast<char>(1 + random() % 100); });
  const std::uint64_t from = random() % 100;
  const std::uint64_t to = random() % 100;
  const std::uint64_t length = 400 + random() % 5000;
  os::copy(Layout(Pattern::run(os::address_of(&source[from]), length)),
           Layout(Pattern::run(os::address_of(&target[to]), length)), true);
  std::vector<char> expected(6000);
  std::copy_n(&source[from], length, &expected[to]);
  EXPECT_EQ(target, expected);
}

TEST_P(Layouts, StreamingStoresCopyShortRunsExactly) {
  alignas(64) std::array<char, 1 << 17> source{};
  alignas(64) std::array<char, 1 << 17> target{};
  std::ranges::generate(source, [this] { return static_cast<char>(1 + random() % 100); });
  const std::uint64_t size = random() % 2 == 0 ? 64 * (1 + random() % 17) : 1 + random() % 1088;
  Layout from;
  Layout to;
  auto expected = target;
  for (std::uint64_t index = 0; index < 60; ++index) {
    from.append(Pattern::run(os::address_of(&source[2 * size * index]), size));
    to.append(Pattern::run(os::address_of(&target[2 * size * (59 - index)]), size));
    std::copy_n(&source[2 * size * index], size, &expected[2 * size * (59 - index)]);
  }
  os::copy(from, to, true);
  EXPECT_EQ(target, expected);
}

TEST_P(Layouts, StreamingStoresCopyRunsThatTheSidesCutDifferently) {
  constexpr std::uint64_t kBytes = 1 << 16;
  std::vector<char> source(3 * kBytes);
  std::vector<char> target(3 * kBytes);
  std::ranges::generate(source, [this] { return static_cast<char>(1 + random() % 100); });
  const auto cut = [this](std::vector<char>& memory) {
    const std::uint64_t longest = std::uint64_t{128} << random() % 8;
    const std::uint64_t unit = random() % 2 == 0 ? 64 : 1;
    Layout layout;
    for (std::uint64_t at = -os::address_of(memory.data()) % unit; layout.nbytes() < kBytes;) {
      const std::uint64_t length = std::min((1 + random() % (longest / unit)) * unit, kBytes - layout.nbytes());
      layout.append(Pattern::run(os::address_of(&memory[at]), length));
      at += 2 * length;
    }
    return layout;
  };
  const Layout from = cut(source);
  const Layout to = cut(target);
  os::copy(from, to);
  const std::vector<char> expected = target;
  std::ranges::fill(target, 0);
  os::copy(from, to, true);
  EXPECT_EQ(target, expected);
  EXPECT_EQ(std::ranges::count(target, 0), 2 * kBytes);
}

INSTANTIATE_TEST_SUITE_P(Seeded, Layouts, ::testing::Range(0U, 100U));

TEST(Layout, ABlockBetweenTheOutermostIdsCannotWrapOutOfBounds) {
  // The first and last blocks are both at offset 0, and the middle one is at 2 to the 63.
  const std::array<std::uint64_t, 3> ids = {0, 1, 2};
  const std::string bytes = Writer().pattern({.count = 3, .size = 1, .stride = 1ULL << 63, .ids = ids.data()}).take();
  EXPECT_THROW(Reader(bytes).pattern(), Malformed);
}

TEST(Layout, OneKernelIsNeverGivenMorePatternsThanItsTableHolds) {
  Layout layout;
  for (std::uint64_t index = 0; index < 3 * Gpu::kMaxPatterns; ++index) layout.append(Pattern::run(10 * index, 4));
  const std::uint64_t length = fit_one_copy(layout, 2, layout.nbytes());
  EXPECT_GT(length, 0);
  EXPECT_LE(layout.slice(2, length).patterns().size(), Gpu::kMaxPatterns);
}

}  // namespace
}  // namespace crossdock
