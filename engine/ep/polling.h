#pragma once

// How a long wait stays open to Ctrl-C.

#include <functional>

#include "engine/os/clock.h"

namespace crossdock::ep {

/// A long wait calls it at intervals. It throws to end the wait.
using Poll = std::function<void()>;

inline constexpr Duration kPollInterval = 50ms;

/// For one wait. A short wait never polls.
class Poller {
 public:
  explicit Poller(const Poll& poll) : poll_(poll) {}

  /// Polls if it is time. Returns how long ago the first tick was.
  Duration tick() {
    const Instant now = Clock::now();
    if (began_ == kNever) polled_ = began_ = now;
    if (now - polled_ >= kPollInterval) {
      polled_ = now;
      poll_();
    }
    return now - began_;
  }

 private:
  const Poll& poll_;
  Instant began_ = kNever;
  Instant polled_ = kNever;
};

}  // namespace crossdock::ep
