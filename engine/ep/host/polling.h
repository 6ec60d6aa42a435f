#pragma once

// Lets Ctrl-C end a long wait on the host.

#include <functional>

#include "engine/os/clock.h"

namespace crossdock::ep {

/// A long wait calls this function every kPollInterval. The function throws to end the wait.
using Poll = std::function<void()>;

inline constexpr Duration kPollInterval = 50ms;

/// Paces the polls of one wait. A wait that is shorter than kPollInterval never polls.
class Poller {
 public:
  explicit Poller(const Poll& poll) : poll_(poll) {}

  /// Polls if a poll is due. Returns the time since the first tick.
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
