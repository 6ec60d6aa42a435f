#pragma once

#include <atomic>

namespace crossdock {

/// While an object of this class lives, the process's kernels may fill its GPU and wait there for a staged transfer.
///
/// A copy kernel would then find no room on an SM, so staging takes the driver's copies where it can. It doesn't do so
/// always, because those queue behind the application's own copies, which may in turn wait for a long kernel.
class WaitingKernels {
 public:
  WaitingKernels() { ++count_; }
  ~WaitingKernels() { --count_; }
  WaitingKernels(const WaitingKernels&) = delete;
  WaitingKernels& operator=(const WaitingKernels&) = delete;

  static bool may_exist() { return count_.load(std::memory_order_relaxed) > 0; }

 private:
  static inline std::atomic<int> count_ = 0;
};

}  // namespace crossdock
