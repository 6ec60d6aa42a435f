#include "engine/control/ticker.h"

#include <algorithm>
#include <utility>

namespace crossdock {
namespace {

// A tick this late means that this process was stopped.
constexpr Duration kSurelyStopped = 250ms;

}  // namespace

Ticker::Ticker(os::Executor& loop, Duration timeout)
    : timeout_(timeout), task_(std::make_shared<os::FunctionTask>(loop, [this] { return step(); })) {}

void Ticker::add(std::weak_ptr<Client> client) {
  const std::scoped_lock lock(mutex_);
  clients_.push_back(std::move(client));
  if (due_ != kNever) return;
  due_ = Clock::now();
  task_->wake();
}

os::Next Ticker::step() {
  std::unique_lock lock(mutex_);
  // A copy, so that no client is lost if a tick throws. Only this task removes clients, and others add at the end.
  const std::vector<std::weak_ptr<Client>> ticking = clients_;
  const Instant now = Clock::now();
  if (now - due_ > std::max(kSurelyStopped, timeout_ / 2)) resumed_ = now;
  lock.unlock();

  std::vector<std::weak_ptr<Client>> staying;
  for (const auto& weak : ticking) {
    const std::shared_ptr<Client> client = weak.lock();
    if (client && client->tick({now, resumed_})) staying.push_back(weak);
  }

  lock.lock();
  staying.insert(staying.end(), clients_.begin() + std::ssize(ticking), clients_.end());
  clients_ = std::move(staying);
  due_ = clients_.empty() ? kNever : now + std::clamp<Duration>(timeout_ / 10, 1ms, 100ms);
  return os::Next::at(due_);
}

}  // namespace crossdock
