#include "engine/stream/slice_window.h"

#include <bit>

namespace crossdock {
namespace {

// The delay includes the time for threads to wake at both ends, and for GPU data to be staged.
constexpr Duration kSliceQueueAllowed = 20ms;
// In this many round trips, the windows shrink enough to empty a queue of their own making.
constexpr int kMaxLateRounds = 6;
constexpr std::uint64_t kSlicesPerWindow = 4;

}  // namespace

Duration DelayTarget::get() const { return kSliceQueueAllowed + (base_ == Duration::max() ? 0ns : 2 * base_); }

void DelayTarget::on_reply(Instant sent, Instant now) {
  const Duration delay = now - sent;
  base_ = std::min(base_, delay);
  if (delay <= get()) {
    late_rounds_ = 0;
    round_began_ = now;
  } else if (sent >= round_began_) {
    round_began_ = now;
    // A delay that smaller windows don't shorten comes from a longer route, or from the traffic of others.
    if (++late_rounds_ == kMaxLateRounds) base_ = delay;
  }
}

std::uint64_t SliceWindow::slice_bytes() const {
  return std::max(std::bit_floor(bytes_ / kSlicesPerWindow), kMinBytes / 2);
}

// The replies of one round trip add up to the window. In that time the window is thus multiplied by the ratio of the
// target to the delay, but it at most doubles or halves.
void SliceWindow::on_reply(const Mark& slice, Instant now, Duration target) {
  in_flight_ -= slice.bytes;
  const double ratio = std::chrono::duration<double>(target) / std::max<Duration>(now - slice.sent, 1ns);
  const auto share = [&](double fraction) {
    return static_cast<std::uint64_t>(static_cast<double>(slice.bytes) * fraction);
  };
  if (ratio < 1) {
    bytes_ -= std::min(share(std::clamp(1 - ratio, 0.1, 0.5)), bytes_ - kMinBytes);
  } else if (bytes_ < kSlicesPerWindow * slice.in_flight) {  // Otherwise the slice says little about a full window.
    bytes_ = std::min(bytes_ + share(std::min(ratio - 1, 1.0)), kMaxBytes);
  }
}

}  // namespace crossdock
