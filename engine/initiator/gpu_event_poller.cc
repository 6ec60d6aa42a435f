#include "engine/initiator/gpu_event_poller.h"

#include <algorithm>
#include <iterator>

#include "engine/os/text.h"

namespace crossdock {

void GpuEventPoller::hold(std::shared_ptr<PeerTransfer> transfer, GpuWorks works) {
  {
    const std::scoped_lock lock(mutex_);
    arrived_.push_back({std::move(transfer), std::move(works)});
  }
  wake();
}

void GpuEventPoller::clear() {
  held_.clear();
  std::vector<Held> dropped;  // Destroying an event calls the driver, so these outlive the lock.
  const std::scoped_lock lock(mutex_);
  dropped.swap(arrived_);
}

bool GpuEventPoller::try_to_release(Held& held) {
  PeerTransfer& transfer = *held.transfer;
  if (transfer.ended()) return true;
  try {
    if (!all_done(held.works)) return false;
  } catch (const std::exception& error) {
    transfer.abort({Fault::failed, fmt::format("the GPU work before it failed: {}", error.what())});
    return true;
  }
  const std::scoped_lock lock(transfer.peer->mutex());
  transfer.driver.release_hold(transfer);
  return true;
}

os::Next GpuEventPoller::step() {
  bool changed = false;
  {
    const std::scoped_lock lock(mutex_);
    changed = !arrived_.empty();
    std::ranges::move(arrived_, std::back_inserter(held_));
    arrived_.clear();
  }
  if (std::erase_if(held_, try_to_release) > 0 || changed) last_change_ = Clock::now();
  if (held_.empty()) return {};
  // While many wait, a late start hides behind the rest, and each step costs a query for every one.
  constexpr std::size_t kFew = 8;
  return os::Next::poll(last_change_, held_.size() <= kFew ? 2000us : 200us);
}

}  // namespace crossdock
