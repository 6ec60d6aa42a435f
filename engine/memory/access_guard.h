#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/os/executor.h"

namespace crossdock {

/// Guards memory that threads touch outside the endpoint's lock. Once it is closed and empty, nobody does.
class AccessGuard {
 public:
  /// The right to touch the memory. An empty pass grants nothing.
  class Ref {
   public:
    Ref() = default;
    Ref(Ref&& other) noexcept = default;
    Ref& operator=(Ref other) noexcept {
      std::swap(gate_, other.gate_);
      std::swap(holder_, other.holder_);
      return *this;
    }
    ~Ref() {
      if (gate_) gate_->leave(holder_);
    }

    explicit operator bool() const { return gate_ != nullptr; }
    /// Whether the guard has closed, and is waiting for this pass to be dropped.
    bool recalled() const { return gate_ && gate_->closed(); }

   private:
    friend class AccessGuard;

    std::shared_ptr<AccessGuard> gate_;
    os::Task* holder_ = nullptr;
  };

  /// Returns an empty pass if the guard is closed. A task that keeps a pass between steps names itself, and is woken
  /// when the guard closes.
  static Ref enter(std::shared_ptr<AccessGuard> guard, os::Task* holder = nullptr);

  /// Returns true if nobody is inside. If not, the last to leave calls `emptied`, under whatever locks it holds.
  bool close(std::function<void()> emptied = {});
  bool closed() const { return (state_.load(std::memory_order_acquire) & kClosed) != 0; }
  bool empty() const { return state_.load(std::memory_order_acquire) < kOnePass; }

 private:
  void leave(os::Task* holder);

  static constexpr std::size_t kClosed = 1, kOnePass = 2;

  std::atomic<std::size_t> state_ = 0;  ///< Counts the passes, above the bit that says it is closed.
  std::mutex mutex_;                    ///< Guards the rest, which a small transfer never needs.
  std::vector<std::pair<os::Task*, std::weak_ptr<os::Task>>> holders_;
  std::function<void()> emptied_;
};

}  // namespace crossdock
