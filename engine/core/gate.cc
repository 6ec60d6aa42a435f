#include "engine/core/gate.h"

#include <algorithm>

namespace crossdock {

Gate::Pass Gate::enter(std::shared_ptr<Gate> gate, os::Task* holder) {
  Pass pass;
  const std::scoped_lock lock(gate->mutex_);
  if (gate->closed()) return pass;
  if (holder) gate->holders_.emplace_back(holder, holder->weak_from_this());
  ++gate->inside_;
  pass.holder_ = holder;
  pass.gate_ = std::move(gate);
  return pass;
}

void Gate::leave(os::Task* holder) {
  std::function<void()> emptied;
  {
    const std::scoped_lock lock(mutex_);
    if (holder) holders_.erase(std::ranges::find(holders_, holder, &decltype(holders_)::value_type::first));
    if (--inside_ == 0) emptied.swap(emptied_);
  }
  if (emptied) emptied();
}

bool Gate::close(std::function<void()> emptied) {
  decltype(holders_) holders;
  {
    const std::scoped_lock lock(mutex_);
    closed_.store(true, std::memory_order_release);
    if (inside_ == 0) return true;
    emptied_ = std::move(emptied);
    holders = holders_;
  }
  for (const auto& holder : holders) {
    if (const auto task = holder.second.lock()) task->wake();
  }
  return false;
}

bool Gate::empty() {
  const std::scoped_lock lock(mutex_);
  return inside_ == 0;
}

}  // namespace crossdock
