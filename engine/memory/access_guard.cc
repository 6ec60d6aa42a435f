#include "engine/memory/access_guard.h"

#include <algorithm>

namespace crossdock {

AccessGuard::Ref AccessGuard::enter(std::shared_ptr<AccessGuard> guard, os::Task* holder) {
  Ref pass;
  std::unique_lock lock(guard->mutex_, std::defer_lock);
  if (holder) lock.lock();
  for (std::size_t state = 0; !guard->state_.compare_exchange_weak(state, state + kOnePass);) {
    if ((state & kClosed) != 0) return pass;
  }
  if (holder) guard->holders_.emplace_back(holder, holder->weak_from_this());
  pass.holder_ = holder;
  pass.gate_ = std::move(guard);
  return pass;
}

void AccessGuard::leave(os::Task* holder) {
  if (holder) {
    const std::scoped_lock lock(mutex_);
    holders_.erase(std::ranges::find(holders_, holder, &decltype(holders_)::value_type::first));
  }
  if (state_.fetch_sub(kOnePass) != (kOnePass | kClosed)) return;
  std::function<void()> emptied;
  {
    const std::scoped_lock lock(mutex_);
    emptied.swap(emptied_);
  }
  if (emptied) emptied();
}

bool AccessGuard::close(std::function<void()> emptied) {
  if (std::size_t open_and_empty = 0; state_.compare_exchange_strong(open_and_empty, kClosed)) return true;
  decltype(holders_) holders;
  {
    // The last to leave takes the mutex too, and so finds the function.
    const std::scoped_lock lock(mutex_);
    if (state_.fetch_or(kClosed) < kOnePass) return true;
    emptied_ = std::move(emptied);
    holders = holders_;
  }
  for (const auto& holder : holders) {
    if (const auto task = holder.second.lock()) task->wake();
  }
  return false;
}

}  // namespace crossdock
