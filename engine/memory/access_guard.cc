#include "engine/memory/access_guard.h"

#include <algorithm>

namespace crossdock {

AccessGuard::Ref AccessGuard::enter(std::shared_ptr<AccessGuard> guard, os::Task* task) {
  Ref access;
  std::unique_lock lock(guard->mutex_, std::defer_lock);
  if (task) lock.lock();
  for (std::size_t state = 0; !guard->state_.compare_exchange_weak(state, state + kOneRef);) {
    if ((state & kClosed) != 0) return access;
  }
  if (task) guard->tasks_.emplace_back(task, task->weak_from_this());
  access.task_ = task;
  access.guard_ = std::move(guard);
  return access;
}

void AccessGuard::leave(os::Task* task) {
  if (task) {
    const std::scoped_lock lock(mutex_);
    tasks_.erase(std::ranges::find(tasks_, task, &decltype(tasks_)::value_type::first));
  }
  if (state_.fetch_sub(kOneRef) != (kOneRef | kClosed)) return;
  std::function<void()> emptied;
  {
    const std::scoped_lock lock(mutex_);
    emptied.swap(emptied_);
  }
  if (emptied) emptied();
}

bool AccessGuard::close(std::function<void()> emptied) {
  if (std::size_t open_and_empty = 0; state_.compare_exchange_strong(open_and_empty, kClosed)) return true;
  decltype(tasks_) tasks;
  {
    // The last thread to leave takes the mutex too, so it can't miss `emptied`.
    const std::scoped_lock lock(mutex_);
    if (state_.fetch_or(kClosed) < kOneRef) return true;
    emptied_ = std::move(emptied);
    tasks = tasks_;
  }
  for (const auto& task : tasks) {
    if (const auto alive = task.second.lock()) alive->wake();
  }
  return false;
}

}  // namespace crossdock
