#pragma once

// What the two ends of a target's queue pair have in common.

#include <array>
#include <memory>

#include "crossdock/limits.h"
#include "engine/channel/wakeup.h"
#include "engine/rdma/nic.h"
#include "engine/rdma/rail_timeouts.h"

namespace crossdock {

/// How many counted writes may be on their way with no acknowledgement. Each takes one receive at the owner, and its
/// acknowledgement takes at most one at the holder.
inline constexpr unsigned kCountWindow = 128;

/// A counted write's immediate has the counter's index in its high half, and what to add in its low half.
inline constexpr unsigned kAddBits = 16;
static_assert(limits::kChannelAdd == (1U << kAddBits) - 1 && limits::kChannelCounters == 1U << (32 - kAddBits));

/// A target has no other queue pair to fail over to, so its NIC retries for as long as that of a lone rail.
inline QueueOptions polled_queue_options(const Settings& settings, unsigned depth) {
  return {.depth = depth, .receives = kCountWindow, .retry_timeout = RailTimeouts(settings, true).retry};
}

/// One end of a queue pair that a channel's thread polls. Used under the channel's lock.
class NicConnection {
 public:
  explicit NicConnection(std::unique_ptr<QueuePairs> queue_pair)
      : queue_pair_(std::move(queue_pair)), limits_(queue_pair_->limits()) {}

  QueuePairs& queue_pair() const { return *queue_pair_; }
  const QueueLimits& limits() const { return limits_; }

  /// Calls `handle` for each completion that isn't a failure. Then throws if there was a failure.
  template <class Handle>
  void poll(const Handle& handle) {
    const char* failure = nullptr;
    // An honest peer can't fill this many rounds, and another must not keep the thread here.
    constexpr unsigned kMaxRounds = 64;
    for (unsigned round = 0; round < kMaxRounds; ++round) {
      const std::size_t count = queue_pair_->poll(completions_);
      for (const Completion& completion : std::span(completions_).first(count)) {
        if (completion.kind != Completion::Kind::failed) [[likely]] {
          handle(completion);
        } else if (!failure) {
          failure = completion.reason;
        }
      }
      if (count < completions_.size()) break;
    }
    if (failure) throw Error(Fault::failed, failure);
  }

  void arm(const ChannelWakeup& wakeup) {
    const int descriptor = queue_pair_->arm();
    if (descriptor_ < 0) wakeup.add(descriptor);
    descriptor_ = descriptor;
  }
  void disarm(const ChannelWakeup& wakeup) {
    if (descriptor_ >= 0) wakeup.remove(std::exchange(descriptor_, -1));
  }

  /// Gives the queue pair away, for the caller to destroy outside the channel's lock. Nothing may be posted or polled
  /// afterwards.
  std::unique_ptr<QueuePairs> release() { return std::move(queue_pair_); }

 private:
  std::unique_ptr<QueuePairs> queue_pair_;
  QueueLimits limits_;
  int descriptor_ = -1;
  std::array<Completion, 32> completions_;
};

}  // namespace crossdock
