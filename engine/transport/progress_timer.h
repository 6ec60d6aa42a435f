#pragma once

#include "engine/os/clock.h"

namespace crossdock {

/// Times the reports that tell a sender that its message is still arriving. The sender can't see that for itself, since
/// buffers on the way take its bytes at once. On a fast link, messages are complete before a report is due.
class ProgressTimer {
 public:
  /// Call it when bytes have come, and a message is still incomplete.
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
