#pragma once

// How long a rail waits before it gives up, and before it closes for lack of use.

#include <algorithm>

#include "engine/os/settings.h"

namespace crossdock {

struct RailTimeouts {
  /// A rail that has no other beside it waits up to twice as long, because its failure stops all traffic to the peer,
  /// and congestion is as likely a cause as a dead link. Half of the transfers' timeout is left for the failover.
  RailTimeouts(const Settings& settings, bool alone)
      : retry(settings.rdma_retry_timeout),
        stall(settings.rdma_stall_timeout),
        trial(std::min(stall, std::max<Duration>(stall / 5 * 2, 1s))),
        idle(std::clamp<Duration>(3 * settings.timeout, 3s, 1min)) {
    if (!alone) return;
    const Duration longer = std::clamp(settings.timeout / 2, stall, 2 * stall);
    retry = std::chrono::duration_cast<Duration>(retry * (longer / std::chrono::duration<double>(stall)));
    stall = longer;
  }

  Duration retry;  ///< See `QueueOptions::retry_timeout`.
  Duration stall;  ///< How long the rail may complete nothing.
  /// The same for a rail that has yet to prove itself. It is short, so that several spares can be tried in turn.
  Duration trial;
  Duration idle;  ///< How long the rail stays open with nothing to carry.
};

}  // namespace crossdock
