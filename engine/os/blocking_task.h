#pragma once

// Runs a call that may block on a separate executor, so that it can't stall the engine's other tasks.

#include <atomic>
#include <exception>
#include <functional>
#include <memory>

#include "engine/os/executor.h"

namespace crossdock::os {

/// The call runs to its end even if nobody waits for it. `waiter` is woken when the call has returned.
class BlockingTask final : public Task {
 public:
  static std::shared_ptr<BlockingTask> start(Executor& executor, std::function<void()> call,
                                             std::weak_ptr<Task> waiter = {}) {
    auto task = std::make_shared<BlockingTask>(executor, std::move(call), std::move(waiter));
    task->wake();
    return task;
  }

  BlockingTask(Executor& executor, std::function<void()> call, std::weak_ptr<Task> waiter)
      : Task(executor), call_(std::move(call)), waiter_(std::move(waiter)) {}

  /// Returns whether the call has returned. Throws what the call threw.
  bool done() const {
    if (!done_) return false;
    if (failure_) std::rethrow_exception(failure_);
    return true;
  }

 private:
  Next step() override {
    try {
      std::exchange(call_, nullptr)();
    } catch (...) {
      failure_ = std::current_exception();
    }
    done_ = true;
    if (const auto waiter = waiter_.lock()) waiter->wake();
    return Next::finished();
  }

  std::function<void()> call_;
  std::weak_ptr<Task> waiter_;
  std::exception_ptr failure_;
  std::atomic<bool> done_ = false;
};

}  // namespace crossdock::os
