#pragma once

#include "engine/os/clock.h"

namespace crossdock {

/// Times the progress reports that tell a sender that its message is still arriving. The sender can't see that for
/// itself, because buffers on the way take its bytes at once. On a fast network, a message ends before a report is due.
class ProgressTimer {
 public:
  /// Called when bytes have arrived and the message is still incomplete. Returns whether to send a report now.
  bool due(Instant now) {
    if (since_ == kNever) since_ = now;
    if (now - since_ < kInterval) return false;
    since_ = now;
    return true;
  }
  void reset() { since_ = kNever; }

 private:
  static constexpr Duration kInterval = 20ms;

  Instant since_ = kNever;
};

}  // namespace crossdock
