#pragma once

// How many bytes one TCP connection may have in flight, and how long its slices are.

#include <algorithm>
#include <cstdint>

#include "engine/os/clock.h"

namespace crossdock {

/// How long a slice may take from being given to a connection until its reply. All connections to one peer share the
/// target, so they all finish what they hold at about the same time.
class DelayTarget {
 public:
  Duration get() const;
  void on_reply(Instant sent, Instant now);

 private:
  Duration base_ = Duration::max();  ///< The least delay seen, which is taken for the delay with no queue.
  Instant round_began_;
  int late_rounds_ = 0;  ///< Round trips in a row in which no slice has met the target.
};

/// Keeps a connection's bytes in flight at what it delivers within the delay target. The kernel's congestion control
/// still sets the rate. The window only keeps a slow connection from taking slices that a fast one would finish sooner.
class SliceWindow {
 public:
  static constexpr std::uint64_t kMinBytes = 32 << 10;
  static constexpr std::uint64_t kMaxBytes = 128 << 20;

  /// What a slice's reply is measured against.
  struct Mark {
    Instant sent;
    std::uint64_t bytes = 0;
    std::uint64_t in_flight = 0;  ///< When the slice was sent, and with it.
  };

  SliceWindow() = default;
  explicit SliceWindow(std::uint64_t bytes) : bytes_(std::clamp(bytes, kMinBytes, kMaxBytes)) {}

  std::uint64_t bytes() const { return bytes_; }
  std::uint64_t in_flight() const { return in_flight_; }
  bool has_room() const { return in_flight_ < bytes_; }
  /// How long the next slice may be. It is short enough that several slices are in flight.
  std::uint64_t slice_bytes() const;

  Mark on_sent(std::uint64_t bytes, Instant now) { return {now, bytes, in_flight_ += bytes}; }
  void on_reply(const Mark& slice, Instant now, Duration target);
  void raise_to(std::uint64_t bytes) { bytes_ = std::max(bytes_, bytes); }

 private:
  std::uint64_t bytes_ = kMinBytes;
  std::uint64_t in_flight_ = 0;
};

}  // namespace crossdock
