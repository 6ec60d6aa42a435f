#pragma once

#include <atomic>

#include "crossdock/transfer.h"
#include "engine/os/clock.h"
#include "engine/os/fd.h"

namespace crossdock {

/// The descriptor that a channel's thread sleeps on. It combines the NICs' descriptors, a timer, and signals from other
/// threads. A channel that never sleeps has no descriptor. All but `ended` and `signal` are used under the channel's
/// lock.
class ChannelWakeup final : public Watcher {
 public:
  /// Forgets earlier signals, and returns the descriptor. It becomes readable after `longest` at the latest.
  int arm(Duration longest);
  /// Adds a descriptor, once `arm` has been called.
  void add(int descriptor) const;
  void remove(int descriptor) const;

  /// Wakes the thread if it has armed the descriptor.
  void signal() noexcept;
  void ended() noexcept override;
  /// Returns whether a watched transfer has ended since the last call.
  bool take_ended() { return ended_.load() && ended_.exchange(false); }

 private:
  os::Fd epoll_;
  os::Fd signals_;
  os::Fd timer_;
  std::atomic<bool> armed_ = false;
  std::atomic<bool> ended_ = false;
};

}  // namespace crossdock
