#pragma once

#include <algorithm>

#include "engine/os/clock.h"

namespace crossdock {

/// Says when to try a failed connection again.
class Backoff {
 public:
  /// The connection failed while it carried transfers. Each such failure stalls them, so a connection that keeps
  /// failing is left alone for long.
  void failed_in_use() {
    const Instant now = Clock::now();
    const bool long_ago = now - last_failure_in_use_ > 2 * kLongestPenalty;
    penalty_ = long_ago ? kShortestPause : std::clamp(2 * penalty_, kShortestPause, kLongestPenalty);
    last_failure_in_use_ = now;
    pause_ = {};
    due_ = now + penalty_;
  }

  /// A probe failed, which costs transfers nothing. The pause stays short beside the timeout of those that wait.
  void probe_failed(Duration timeout) {
    pause_ = std::clamp(2 * pause_, kShortestPause, std::clamp(timeout / 10, kShortestPause, kLongestPause));
    due_ = Clock::now() + pause_;
  }

  bool due(Instant now) const { return now >= due_; }

 private:
  static constexpr Duration kShortestPause = 100ms;
  static constexpr Duration kLongestPause = 3s;
  static constexpr Duration kLongestPenalty = 30s;

  Instant due_;
  Duration pause_{};
  Duration penalty_{};
  Instant last_failure_in_use_;
};

}  // namespace crossdock
