#pragma once

// The engine's monotonic clock, and arithmetic on deadlines.

#include <chrono>

namespace crossdock {

using Clock = std::chrono::steady_clock;
using Instant = Clock::time_point;
using Duration = std::chrono::nanoseconds;
using namespace std::chrono_literals;

inline constexpr Instant kNever = Instant::max();

/// Returns the time `timeout` from now. The sum saturates, so any timeout is safe.
inline Instant deadline_after(Duration timeout) {
  const Instant now = Clock::now();
  return timeout >= kNever - now ? kNever : now + timeout;
}

/// Returns how long to sleep before the next poll. Polling slows down as the wait gets longer.
inline Duration poll_interval(Duration waited) {
  if (waited < 100ms) return 50us;
  return waited < 2s ? 500us : 5ms;
}

}  // namespace crossdock
