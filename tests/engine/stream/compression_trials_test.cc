// Tests the trials of compression in simulated time.

#include "engine/stream/compression_trials.h"

#include <gtest/gtest.h>

#include <deque>
#include <random>

namespace crossdock {
namespace {

/// A link that keeps eight slices in flight. Rates are in bytes a second, before compression.
struct TriedLink {
  /// Returns the mean rate, as a multiple of the plain one.
  double run_for(Duration time) {
    double bytes = 0;
    const Instant began = now;
    while (now - began < time) {
      while (in_flight.size() < 8) in_flight.push_back(trials.on_sent(now));
      const bool compressible = in_flight.front();
      in_flight.pop_front();
      const double slice = std::min(plain_rate / 400, 2e6);
      const double jitter = std::uniform_real_distribution(1 - noise, 1 + noise)(random);
      const std::chrono::duration<double> taken(jitter * slice / plain_rate / (compressible ? gain : 1));
      now += std::chrono::duration_cast<Duration>(taken);
      const double saved = compressible ? slice - slice / ratio : 0;
      trials.on_reply({static_cast<std::uint64_t>(slice), static_cast<std::uint64_t>(saved), compressible}, now);
      bytes += slice;
    }
    return bytes / std::chrono::duration<double>(now - began).count() / plain_rate;
  }

  double plain_rate;
  double gain;  ///< The rate with compression, as a multiple of the plain one.
  double ratio = 1.4;
  double noise = 0.3;
  CompressionTrials trials;
  std::deque<bool> in_flight;
  Instant now;
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): the test must repeat
};

TEST(CompressionTrials, TakeNearlyAllTheGainOfASlowLink) {
  TriedLink link{25e6, 1.4};
  link.run_for(500ms);
  EXPECT_TRUE(link.trials.is_chosen());
  EXPECT_GT(link.run_for(20s), 1.385);
}

TEST(CompressionTrials, CostAFastLinkUnderThreePercentAtAnyTime) {
  for (const double rate : {5e8, 2e9, 1e10}) {
    TriedLink link{.plain_rate = rate, .gain = 2e9 / (rate + 2e9), .noise = 0.05};
    double sum = 0;
    for (int step = 1; step <= 100; ++step) {
      sum += link.run_for(100ms);
      ASSERT_GT(sum / step, 0.97) << rate << " at step " << step;
    }
    EXPECT_GT(sum / 100, 0.985);
    EXPECT_FALSE(link.trials.is_chosen());
  }
}

TEST(CompressionTrials, FollowALinkThatChanges) {
  TriedLink link{1e8, 1.4};
  link.run_for(2s);
  EXPECT_TRUE(link.trials.is_chosen());
  link.gain = 0.9;
  link.run_for(5s);
  EXPECT_FALSE(link.trials.is_chosen());
  link.gain = 1.4;
  link.run_for(10s);
  EXPECT_TRUE(link.trials.is_chosen());
}

TEST(CompressionTrials, CreditNoGainToDataThatDoesNotShrinkAndTryAgainSoon) {
  TriedLink link{.plain_rate = 1e8, .gain = 1.3, .ratio = 1};
  link.run_for(20s);
  EXPECT_FALSE(link.trials.is_chosen());
  link.ratio = 1.4;
  link.run_for(1s);
  EXPECT_TRUE(link.trials.is_chosen());
}

TEST(CompressionTrials, CountNeitherIdleTimeNorSlicesThatWereLost) {
  TriedLink link{25e6, 1.4};
  for (int burst = 0; burst < 4; ++burst) {
    link.run_for(250ms);
    link.trials.on_interrupted();
    link.in_flight.clear();
    link.now += 1h;
  }
  EXPECT_TRUE(link.trials.is_chosen());
}

}  // namespace
}  // namespace crossdock
