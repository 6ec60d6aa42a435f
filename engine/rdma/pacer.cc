#include "engine/rdma/pacer.h"

#include <algorithm>
#include <cmath>

namespace crossdock {
namespace {

using Seconds = std::chrono::duration<double>;

// Delays are measured in software, so the target leaves time for a thread to wake.
constexpr Duration kQueueAllowed = 100us;
// A sender with the smallest window may queue this much longer than one with a huge window, which evens out their
// shares.
constexpr Duration kQueueForSmallWindows = 400us;
constexpr double kGrowthPerRoundTrip = 8192;
constexpr Duration kShortBaseDelay = 50us;
constexpr int kRoundTripsBetweenProbes = 64;
constexpr Duration kMaxTimeAtMinimum = 1s;

}  // namespace

Pacer::Pacer(std::uint64_t line_bytes_per_second)
    : line_rate_(static_cast<double>(std::max<std::uint64_t>(line_bytes_per_second, 1 << 20))) {}

std::uint64_t Pacer::slice_bytes() const { return std::min(window() / 2, kMaxSliceBytes) & ~std::uint64_t{4095}; }

// A sender that starts during congestion mistakes the queue for a long path, and would take more than its share. So a
// sender whose base delay seems long shrinks its window now and then, lets its own bytes leave the queue, and measures
// again.
void Pacer::update_base_delay(Duration delay, Instant posted, Instant now) {
  if (window_ > kMinWindow) last_above_minimum_ = now;
  if (delay < base_delay_ || now - last_above_minimum_ > kMaxTimeAtMinimum) {
    base_delay_ = delay;
    last_above_minimum_ = now;
  }
  if (posted > probe_began_) {
    probe_began_ = kNever;
    last_probe_ = now;
  } else if (base_delay_ > kShortBaseDelay && now - last_probe_ > kRoundTripsBetweenProbes * base_delay_) {
    probe_began_ = std::min(probe_began_, now);
  }
}

void Pacer::on_completion(std::uint64_t bytes, Instant posted, Instant now, bool window_limited) {
  const auto size = static_cast<double>(bytes);
  // The time that the slice itself takes to leave is no sign of a queue.
  const Duration delay =
      std::max<Duration>(now - posted - std::chrono::duration_cast<Duration>(Seconds(size / line_rate_)), 1us);
  update_base_delay(delay, posted, now);

  const Seconds base_delay = std::max(base_delay_, kShortBaseDelay);
  const Seconds allowed =
      base_delay / 8 + kQueueAllowed + Seconds(kQueueForSmallWindows) * std::sqrt(kMinWindow / window_);
  const double load = std::max((delay - base_delay) / allowed, 0.0);
  if (load <= 1 && window_limited) {
    // Far below the target, the window grows by up to half in one round trip.
    window_ += size * (kGrowthPerRoundTrip / window_ + std::max(0.5 - load, 0.0));
  } else if (load > 1 && posted >= last_decrease_) {
    window_ *= std::max(1 - 0.8 * (1 - (base_delay + allowed) / delay), 0.5);
    last_decrease_ = now;
  }
  window_ = std::clamp<double>(window_, kMinWindow, kMaxWindow);
}

}  // namespace crossdock
