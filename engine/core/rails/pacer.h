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

  std::uint64_t window() const { return static_cast<std::uint64_t>(window_); }
  /// Small enough that several are in flight.
  std::uint64_t slice_bytes() const;
  Duration target() const;

  /// `limited`: the window, and not a lack of work, was holding the sender back.
  void on_completion(std::uint64_t bytes, Instant posted, Instant now, bool limited);

 private:
  double line_rate_;
  double window_ = 4 * kMostSlice;
  /// The least delay of this period and of the last, so that a path that has grown longer is learnt.
  Duration least_ = Duration::max();
  Duration least_before_ = Duration::max();
  Instant period_began_;
  Instant last_cut_;
};

}  // namespace crossdock
