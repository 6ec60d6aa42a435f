#pragma once

// What the proxy thread sleeps on.

#include <array>
#include <atomic>

#include "crossdock/transfer.h"
#include "engine/os/clock.h"
#include "engine/os/fd.h"

namespace crossdock::ep {

/// Any thread may ring it, and one sleeps on it. As a Watcher, it rings when a transfer ends.
class Doorbell final : public Watcher {
 public:
  /// Further descriptors that end a sleep when they become readable. -1 stands for none.
  using Descriptors = std::array<int, 2>;

  Doorbell();

  void ring() noexcept;
  void ended() noexcept override { ring(); }
  /// Returns at once if the bell has rung since the last sleep ended. It may return early.
  void sleep(Duration longest, const Descriptors& others);

 private:
  os::Fd event_;
  std::atomic<bool> rung_ = false;
  std::atomic<bool> asleep_ = false;  ///< A ring costs a system call only while this is set.
};

}  // namespace crossdock::ep
