#include "engine/rdma/pacer.h"

#include <algorithm>
#include <cmath>

namespace crossdock {
namespace {

using Seconds = std::chrono::duration<double>;

// Delays are taken in software, so the target leaves room for a thread to wake.
constexpr Duration kQueueAllowed = 100us;
// A sender with the least window may queue this much more than one with a huge window, which evens their shares out.
constexpr Duration kQueueForSmallWindows = 400us;
constexpr double kGrowthPerRoundTrip = 8192;
constexpr Duration kShortPath = 50us;
constexpr int kRoundTripsBetweenDips = 64;
constexpr Duration kLongestOnFloor = 1s;

}  // namespace

Pacer::Pacer(std::uint64_t line_bytes_per_second)
    : line_rate_(static_cast<double>(std::max<std::uint64_t>(line_bytes_per_second, 1 << 20))) {}

std::uint64_t Pacer::slice_bytes() const { return std::min(window() / 2, kMostSlice) & ~std::uint64_t{4095}; }

// A sender that joins a crowd takes its queue for a long path, and would crowd the others out. So one whose path seems
// long lets its own bytes drain now and then, and measures again.
void Pacer::learn_path(Duration delay, Instant posted, Instant now) {
  if (window_ > kLeastWindow) last_off_floor_ = now;
  if (delay < path_ || now - last_off_floor_ > kLongestOnFloor) {
    path_ = delay;
    last_off_floor_ = now;
  }
  if (posted > dip_began_) {
    dip_began_ = kNever;
    last_dip_ = now;
  } else if (path_ > kShortPath && now - last_dip_ > kRoundTripsBetweenDips * path_) {
    dip_began_ = std::min(dip_began_, now);
  }
}

void Pacer::on_completion(std::uint64_t bytes, Instant posted, Instant now, bool limited) {
  const auto size = static_cast<double>(bytes);
  // The time that the slice itself takes to leave is no sign of a queue.
  const Duration delay =
      std::max<Duration>(now - posted - std::chrono::duration_cast<Duration>(Seconds(size / line_rate_)), 1us);
  learn_path(delay, posted, now);

  const Seconds path = std::max(path_, kShortPath);
  const Seconds allowed = path / 8 + kQueueAllowed + Seconds(kQueueForSmallWindows) * std::sqrt(kLeastWindow / window_);
  const double load = std::max((delay - path) / allowed, 0.0);
  if (load <= 1 && limited) {
    // Far below the target, by up to half in a round trip.
    window_ += size * (kGrowthPerRoundTrip / window_ + std::max(0.5 - load, 0.0));
  } else if (load > 1 && posted >= last_cut_) {
    window_ *= std::max(1 - 0.8 * (1 - (path + allowed) / delay), 0.5);
    last_cut_ = now;
  }
  window_ = std::clamp<double>(window_, kLeastWindow, kMostWindow);
}

}  // namespace crossdock
