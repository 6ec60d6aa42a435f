// Tests the codec's kernels against the CPU's code.

#include <gtest/gtest.h>

#include <numeric>
#include <thread>

#include "engine/device/gpu.h"
#include "engine/os/mapping.h"
#include "tests/engine/support/float_values.h"

namespace crossdock::testing {
namespace {

/// The values and the frame lie in pinned memory, which both the kernels and the test can reach.
class GpuCodec : public ::testing::Test {
 protected:
  static constexpr std::size_t kPartBytes = 4 << 20;

  void SetUp() override {
    if (const std::string reason = gpu_unavailable_reason(true); !reason.empty()) GTEST_SKIP() << reason;
    pin_ = gpu().pin(0, memory_.data(), 2 * kPartBytes);
  }

  char* values() const { return memory_.data(); }
  char* frame() const { return memory_.data() + kPartBytes; }

  /// Runs of `run` bytes with equal gaps, from `skew` on. The last may be shorter.
  Layout runs_of(std::size_t nbytes, std::size_t run, std::size_t skew) {
    ids_.resize(nbytes / run + 1);
    std::iota(ids_.begin(), ids_.end(), 0);
    const Pattern all{.base = os::address_of(values() + skew),
                      .count = ids_.size(),
                      .size = run,
                      .stride = 2 * run,
                      .ids = ids_.data()};
    return Layout(all).slice(0, nbytes);
  }

  static std::uint64_t finish(const std::unique_ptr<GpuWork>& work) {
    while (!work->done()) std::this_thread::yield();
    return work->value();
  }

  /// Returns whether the kernel has accepted the frame.
  bool decompress(const std::string& bytes, const Layout& to) const {
    EXPECT_TRUE(compression::has_valid_index(bytes, to.nbytes()));
    std::ranges::copy(bytes, frame());
    return finish(gpu().decompress(0, frame(), to, 3)) == 0;
  }

  void expect_agreement(const std::string& bytes, std::size_t run, std::size_t skew) {
    const Layout layout = runs_of(bytes.size(), run, skew);
    const std::string by_cpu = frame_of(bytes);
    std::memset(values(), 'G', kPartBytes);
    ASSERT_TRUE(compression::decompress(by_cpu, layout));
    const std::string expected(values(), kPartBytes);
    std::memset(values(), 'G', kPartBytes);
    EXPECT_TRUE(decompress(by_cpu, layout) && expected == std::string_view(values(), kPartBytes));

    std::memset(frame(), 'G', kPartBytes);
    finish(gpu().compress(0, layout, {frame(), by_cpu.size()}, 3));
    ASSERT_EQ(compression::pad({frame(), kPartBytes}, bytes.size()), by_cpu.size());
    EXPECT_EQ(frame()[by_cpu.size()], 'G');
    std::string back(bytes.size(), '\0');
    EXPECT_TRUE(compression::decompress({frame(), by_cpu.size()}, layout_of(back)) && back == bytes);
    // The blocks come in another order, but their bytes are the same, padding included.
    const auto sum_of = [&](const char* start) {
      return std::accumulate(start + compression::index_bytes(bytes.size()), start + by_cpu.size(), std::uint64_t{0});
    };
    EXPECT_EQ(sum_of(frame()), sum_of(by_cpu.data()));
  }

 private:
  os::Mapping memory_{2 * kPartBytes};
  std::shared_ptr<void> pin_;
  std::vector<std::uint64_t> ids_;
};

TEST_F(GpuCodec, AgreesWithTheCpuOnEveryKindOfValueAndRun) {
  const std::string mixed = normal_values(Floats::bf16, 50'000) + normal_values(Floats::fp16, 50'000) +
                            normal_values(Floats::fp32, 50'000) + std::string(20'000, '\0') + random_bytes(20'001);
  for (const auto& [run, skew] : std::initializer_list<std::pair<std::size_t, std::size_t>>{
           {1 << 20, 0}, {1 << 20, 2}, {1 << 20, 1}, {8192, 16}, {4096, 0}, {384, 0}, {50, 2}, {7, 3}}) {
    SCOPED_TRACE(::testing::Message() << "runs of " << run << " from " << skew);
    expect_agreement(mixed, run, skew);
  }
  expect_agreement(values_with_every_pattern(), 1 << 20, 0);
}

TEST_F(GpuCodec, WritesNothingPastAFrameThatIsTooShort) {
  constexpr std::size_t kLength = 1 << 17;
  std::ranges::copy(random_bytes(kLength), values());
  std::memset(frame(), 'G', kPartBytes);
  finish(gpu().compress(0, runs_of(kLength, kLength, 0), {frame(), kLength / 2}, 0));
  EXPECT_EQ(compression::pad({frame(), kLength / 2}, kLength), 0);
  EXPECT_EQ(std::string_view(frame(), kPartBytes).find_first_not_of('G', kLength / 2), std::string_view::npos);
}

TEST_F(GpuCodec, FindsDamageWhereTheCpuDoesAndStoresNoneOfIt) {
  const std::string bytes = normal_values(Floats::bf16, compression::kBlockBytes);
  const std::string honest = frame_of(bytes);
  const Layout layout = runs_of(bytes.size(), bytes.size(), 0);
  std::string by_cpu(bytes.size(), '\0');
  for (std::size_t at = 0; at < honest.size(); ++at) {
    std::string damaged = honest;
    damaged[at] = static_cast<char>(damaged[at] ^ 1 << at % 8);
    if (!compression::has_valid_index(damaged, bytes.size())) continue;
    std::memset(values(), 'G', bytes.size());
    const bool accepted = decompress(damaged, layout);
    ASSERT_EQ(accepted, compression::decompress(damaged, layout_of(by_cpu))) << at;
    ASSERT_TRUE(std::string_view(values(), bytes.size()) == (accepted ? bytes : std::string(bytes.size(), 'G'))) << at;
  }
}

}  // namespace
}  // namespace crossdock::testing
