#pragma once

#include <cstdint>

#include "engine/os/clock.h"

namespace crossdock {

/// How many bytes one rail may have in flight, by the delay that its slices meet. As in Swift, the window grows while
/// the delay is under a target, and above it shrinks in proportion, once a round trip. Senders that crowd one receiver
/// so keep its switch's queue short, with no help from the network.
class Pacer {
 public:
  static constexpr std::uint64_t kLeastWindow = 64 << 10;
  static constexpr std::uint64_t kMostWindow = 16 << 20;
  static constexpr std::uint64_t kMostSlice = 256 << 10;

  explicit Pacer(std::uint64_t line_bytes_per_second);

  std::uint64_t window() const { return dip_began_ == kNever ? static_cast<std::uint64_t>(window_) : kLeastWindow; }
  /// Small enough that several are in flight.
  std::uint64_t slice_bytes() const;

  /// `limited`: the window, and not a lack of work, was holding the sender back.
  void on_completion(std::uint64_t bytes, Instant posted, Instant now, bool limited);

 private:
  void learn_path(Duration delay, Instant posted, Instant now);

  double line_rate_;
  double window_ = 2 * kMostSlice;
  Duration path_ = Duration::max();  ///< The least delay: that of the path with no queue, it is hoped.
  Instant last_cut_;
  Instant last_off_floor_;
  Instant last_dip_;
  Instant dip_began_ = kNever;
};

}  // namespace crossdock
