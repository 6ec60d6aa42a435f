#pragma once

// One-time initialization that may be slow, such as loading kernels or pinning memory.

#include <atomic>
#include <condition_variable>
#include <mutex>

namespace crossdock::os {

/// Like std::call_once, but the function runs with no lock held. It also lets a function throw on every platform, which
/// libstdc++'s call_once does not.
class Once {
 public:
  /// Returns once a call of `function` has succeeded, on this thread or another. If the function throws, the next
  /// caller tries again.
  template <class Function>
  void run(const Function& function) {
    if (state_.load(std::memory_order_acquire) == State::done || !begin()) return;
    try {
      function();
    } catch (...) {
      end(State::idle);
      throw;
    }
    end(State::done);
  }

 private:
  enum class State { idle, running, done };

  /// Returns whether the caller must run the function.
  bool begin() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return state_ != State::running; });
    if (state_ == State::done) return false;
    state_ = State::running;
    return true;
  }

  void end(State state) {
    const std::scoped_lock lock(mutex_);
    state_ = state;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<State> state_ = State::idle;
};

}  // namespace crossdock::os
