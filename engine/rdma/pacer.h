#pragma once

// Delay-based congestion control for one rail.

#include <cstdint>

#include "engine/os/clock.h"

namespace crossdock {

/// Decides how many bytes a rail may have in flight, from the delay that its slices meet. As in Google's Swift, the
/// window grows while the delay is under a target. Above the target, the window shrinks in proportion to the excess,
/// once in each round trip. Many senders to one receiver thus keep its switch's queue short, with no help from the
/// network.
class Pacer {
 public:
  static constexpr std::uint64_t kMinWindow = 64 << 10;
  static constexpr std::uint64_t kMaxWindow = 16 << 20;
  static constexpr std::uint64_t kMaxSliceBytes = 256 << 10;

  explicit Pacer(std::uint64_t line_bytes_per_second);

  std::uint64_t window() const { return probe_began_ == kNever ? static_cast<std::uint64_t>(window_) : kMinWindow; }
  /// How long the next slice may be. It is small enough that several slices are in flight.
  std::uint64_t slice_bytes() const;

  /// `window_limited` says that the window was holding the sender back, and not a lack of data.
  void on_completion(std::uint64_t bytes, Instant posted, Instant now, bool window_limited);

 private:
  void update_base_delay(Duration delay, Instant posted, Instant now);

  double line_rate_;
  double window_ = 2 * kMaxSliceBytes;
  Duration base_delay_ = Duration::max();  ///< The least delay seen, which is taken for the delay with no queue.
  Instant last_decrease_;
  Instant last_above_minimum_;
  Instant last_probe_;
  Instant probe_began_ = kNever;  ///< While the base delay is being measured again, the window is at its minimum.
};

}  // namespace crossdock
