#include "engine/core/rails/pacer.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace crossdock {
namespace {

using Seconds = std::chrono::duration<double>;

// Delays are taken in software, so the target leaves room for a thread to wake.
constexpr Duration kQueueAllowed = 100us;
// A sender with the least window may queue this much more than one with a huge window, which evens their shares out.
constexpr Duration kQueueForSmallWindows = 400us;
constexpr double kGrowthPerRoundTrip = 4096;
constexpr Duration kPeriod = 30s;

}  // namespace

Pacer::Pacer(std::uint64_t line_bytes_per_second)
    : line_rate_(static_cast<double>(std::max<std::uint64_t>(line_bytes_per_second, 1 << 20))) {}

std::uint64_t Pacer::slice_bytes() const { return std::min(window() / 2, kMostSlice) & ~std::uint64_t{4095}; }

Duration Pacer::target() const {
  const Duration least = std::min(least_, least_before_);
  const Seconds scaled = Seconds(kQueueForSmallWindows) * std::sqrt(kLeastWindow / window_);
  return (least == Duration::max() ? 0s : 2 * least) + kQueueAllowed + std::chrono::duration_cast<Duration>(scaled);
}

void Pacer::on_completion(std::uint64_t bytes, Instant posted, Instant now, bool limited) {
  const auto size = static_cast<double>(bytes);
  // The time that the slice itself takes to leave is no sign of a queue.
  const Duration delay =
      std::max<Duration>(now - posted - std::chrono::duration_cast<Duration>(Seconds(size / line_rate_)), 1us);
  if (now - period_began_ > kPeriod) {
    period_began_ = now;
    least_before_ = std::exchange(least_, Duration::max());
  }
  least_ = std::min(least_, delay);

  const double load = Seconds(delay) / Seconds(target());
  if (load <= 1 && limited) {
    // Far below the target, by up to half in a round trip.
    window_ += size * (kGrowthPerRoundTrip / window_ + std::max(0.5 - load, 0.0));
  } else if (load > 1 && posted >= last_cut_) {
    window_ *= std::max(1 - 0.8 * (1 - 1 / load), 0.5);
    last_cut_ = now;
  }
  window_ = std::clamp<double>(window_, kLeastWindow, kMostWindow);
}

}  // namespace crossdock
