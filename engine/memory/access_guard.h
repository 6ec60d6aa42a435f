#pragma once

// Lets a thread touch memory with no lock held, while another thread can still learn when all such access has ended.

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/os/executor.h"

namespace crossdock {

/// Counts the threads that may touch some memory. Once the guard is closed and empty, no thread touches that memory
/// again. Thread-safe.
class AccessGuard {
 public:
  /// The right to touch the memory. An empty Ref grants nothing.
  class Ref {
   public:
    Ref() = default;
    Ref(Ref&& other) noexcept = default;
    Ref& operator=(Ref other) noexcept {
      std::swap(guard_, other.guard_);
      std::swap(task_, other.task_);
      return *this;
    }
    ~Ref() {
      if (guard_) guard_->leave(task_);
    }

    explicit operator bool() const { return guard_ != nullptr; }
    /// Whether the guard has closed, and is waiting for this Ref to be dropped.
    bool guard_closed() const { return guard_ && guard_->closed(); }

   private:
    friend class AccessGuard;

    std::shared_ptr<AccessGuard> guard_;
    os::Task* task_ = nullptr;
  };

  /// Returns an empty Ref if the guard is closed. A task that keeps the Ref between its steps passes itself as `task`,
  /// and is woken when the guard closes.
  static Ref enter(std::shared_ptr<AccessGuard> guard, os::Task* task = nullptr);

  /// Lets nobody else enter, and returns true if the guard is empty. Otherwise the last thread to leave calls
  /// `emptied`, under whatever locks that thread holds.
  bool close(std::function<void()> emptied = {});
  bool closed() const { return (state_.load(std::memory_order_acquire) & kClosed) != 0; }
  bool empty() const { return state_.load(std::memory_order_acquire) < kOneRef; }

 private:
  void leave(os::Task* task);

  static constexpr std::size_t kClosed = 1, kOneRef = 2;

  /// The lowest bit says that the guard is closed, and the others count the Refs.
  std::atomic<std::size_t> state_ = 0;
  std::mutex mutex_;  ///< The mutex guards the members below, which a small transfer never needs.
  std::vector<std::pair<os::Task*, std::weak_ptr<os::Task>>> tasks_;
  std::function<void()> emptied_;
};

}  // namespace crossdock
