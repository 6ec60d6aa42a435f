// Tests the codec on the CPU: what survives, what shrinks, and what is refused.

#include <gtest/gtest.h>

#include <functional>

#include "tests/engine/support/float_values.h"

namespace crossdock::testing {
namespace {

using compression::BlockEntry;
using compression::kBlockBytes;

/// Returns what the frame decodes to, or nothing if it is refused. The frame is copied to a buffer of its exact length,
/// so that AddressSanitizer sees any access past it.
std::optional<std::string> decoded(const std::string& frame, std::size_t nbytes) {
  const std::vector<char> exact(frame.begin(), frame.end());
  std::string values(nbytes, '\0');
  if (!compression::decompress({exact.data(), exact.size()}, layout_of(values))) return {};
  return values;
}

double ratio_of(const std::string& values) {
  const std::string frame = frame_of(values);
  EXPECT_TRUE(decoded(frame, values.size()) == values);
  return static_cast<double>(values.size()) / static_cast<double>(frame.size());
}

TEST(Codec, ShrinksEachKindOfFloat) {
  EXPECT_GT(ratio_of(normal_values(Floats::bf16, 1 << 16)), 1.39);
  EXPECT_GT(ratio_of(normal_values(Floats::fp16, 1 << 16)), 1.1);
  EXPECT_GT(ratio_of(normal_values(Floats::fp32, 1 << 16)), 1.14);
  EXPECT_GT(ratio_of(normal_values(Floats::fp32, 2 + (1 << 16)).substr(2)), 1.14);
  EXPECT_GT(ratio_of(std::string(1 << 16, '\0')), 1.39);
}

TEST(Codec, KeepsEveryBitPattern) { EXPECT_GT(ratio_of(values_with_every_pattern()), 1.06); }

TEST(Codec, KeepsExponentsOfAnySpreadAroundAnyCentre) {
  std::string values = random_bytes(kBlockBytes);
  const std::string noise = random_bytes(kBlockBytes, 2);
  for (const unsigned spread : {1U, 7U, 8U, 15U, 24U, 63U, 128U, 256U}) {
    for (const unsigned lowest : {0U, 3U, 120U, 127U, 245U, 254U}) {
      for (std::size_t at = 0; at < kBlockBytes; at += 2) {
        const unsigned exponent = lowest + static_cast<std::uint8_t>(noise[at]) % spread;
        values[at] = static_cast<char>((values[at] & 0x7F) | (exponent & 1) << 7);
        values[at + 1] = static_cast<char>((values[at + 1] & 0x80) | (exponent >> 1 & 0x7F));
      }
      EXPECT_TRUE(decoded(frame_of(values), kBlockBytes) == values) << spread << " from " << lowest;
    }
  }
}

TEST(Codec, TakesAnyLengthAndAnyRuns) {
  const std::string values = normal_values(Floats::bf16, 3 * kBlockBytes + 1);
  for (const std::size_t nbytes : {1U, 2U, kBlockBytes - 1, kBlockBytes, kBlockBytes + 3, 3 * kBlockBytes + 1}) {
    const std::string part = values.substr(0, nbytes);
    const std::string frame = frame_of(part);
    EXPECT_TRUE(decoded(frame, nbytes) == part) << nbytes;

    std::string scattered(2 * nbytes + 1, 'G');
    std::string expected = scattered;
    Layout runs;
    for (std::size_t at = 0, length = 1; at < nbytes; at += length, length = length * 3 + 1) {
      runs.append(Pattern::run(os::address_of(&scattered[2 * at]), std::min(length, nbytes - at)));
      part.copy(&expected[2 * at], length, at);
    }
    EXPECT_TRUE(compression::decompress(frame, runs) && scattered == expected) << nbytes;
    std::string again(frame.size(), '\0');
    EXPECT_TRUE(compression::compress(runs, again) == frame.size() && again == frame) << nbytes;
  }
}

TEST(Codec, GivesUpOnDataThatDoesNotShrinkOrFit) {
  EXPECT_EQ(frame_of(random_bytes(1 << 16)).size(), 0);
  const std::string values = normal_values(Floats::bf16, 1 << 14);
  for (const std::size_t room : {std::size_t{0}, std::size_t{20}, frame_of(values).size() - 1}) {
    std::vector<char> frame(room);
    EXPECT_EQ(compression::compress(layout_of(values), frame), 0);
  }
}

TEST(Codec, GivesValuesOfOneDistributionFramesOfOneLength) {
  const std::size_t length = frame_of(normal_values(Floats::bf16, 1 << 16)).size();
  for (unsigned seed = 2; seed < 6; ++seed)
    EXPECT_EQ(frame_of(normal_values(Floats::bf16, 1 << 16, seed)).size(), length);
}

TEST(Codec, PutsNothingOfItsBufferInAFrame) {
  const std::string values = normal_values(Floats::bf16, 1 << 15);
  EXPECT_TRUE(frame_of(values, '\0') == frame_of(values, '\xFF'));
}

TEST(Codec, NeverDecodesADamagedFrameToOtherValues) {
  const std::string values = normal_values(Floats::bf16, kBlockBytes) + normal_values(Floats::fp32, kBlockBytes);
  const std::string frame = frame_of(values);
  // Every bit of the index is flipped, and a bit of every 13th byte after it.
  const std::size_t index_bits = 8 * compression::index_bytes(values.size());
  std::size_t unnoticed = 0;
  for (std::size_t bit = 0; bit < 8 * frame.size(); bit += bit < index_bits ? 1 : 8 * 13 + 1) {
    std::string damaged = frame;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ 1 << bit % 8);
    const std::optional<std::string> result = decoded(damaged, values.size());
    EXPECT_TRUE(!result || result == values) << bit;
    unnoticed += result ? 1U : 0U;
  }
  // Only the padding of a list of escapes, and the base of plain exponents, have no meaning.
  EXPECT_LE(unnoticed, 8 + 3);
}

TEST(Codec, RefusesAnIndexThatLies) {
  const std::string values = normal_values(Floats::bf16, 2 * kBlockBytes);
  const std::string frame = frame_of(values);
  for (const auto& lie : std::initializer_list<std::function<void(BlockEntry*)>>{
           [](BlockEntry* index) { index[1].offset = ~7U; }, [](BlockEntry* index) { index[1].offset += 8; },
           [](BlockEntry* index) { index[0].offset += 1; }, [](BlockEntry* index) { index[0].offset = 0; },
           [](BlockEntry* index) { index[1].halves[1].escapes = 0xFFFF; },
           [](BlockEntry* index) { index[1].halves[1].bits = 0; },
           [](BlockEntry* index) { index[0].halves[0].bits = 255; },
           [](BlockEntry* index) { std::swap(index[0], index[1]); }}) {
    std::array<BlockEntry, 2> index{};
    std::memcpy(index.data(), frame.data(), sizeof index);
    lie(index.data());
    std::string damaged = frame;
    std::memcpy(damaged.data(), index.data(), sizeof index);
    EXPECT_FALSE(decoded(damaged, values.size()));
  }
  for (const std::size_t length : {std::size_t{0}, std::size_t{31}, frame.size() - 8})
    EXPECT_FALSE(decoded(frame.substr(0, length), values.size()));
  EXPECT_FALSE(decoded(frame + std::string(8, '\0'), values.size()));
  EXPECT_FALSE(decoded(frame, kBlockBytes));
  EXPECT_FALSE(decoded(frame, 3 * kBlockBytes));
}

}  // namespace
}  // namespace crossdock::testing
