#include "backends/nccl/communicator_limit.h"

#include <algorithm>
#include <map>

namespace crossdock::nccl {

void CommunicatorLimit::add(std::shared_ptr<StagingQueue> staging_queue) {
  const std::scoped_lock lock(mutex_);
  open_.push_back(std::move(staging_queue));
}

void CommunicatorLimit::enforce(Instant now) {
  std::multimap<Instant, std::shared_ptr<StagingQueue>> by_last_use;
  {
    const std::scoped_lock lock(mutex_);
    std::erase_if(open_, [](const auto& queue) { return queue->closed(); });
    if (open_.size() <= limit_) return;
    for (const auto& queue : open_) by_last_use.emplace(queue->last_used(), queue);
  }
  // Closing a queue releases GPU memory, so it is done after the unlock. If two threads get here at once, they choose
  // the same queues, and each counts those that the other has just closed.
  std::size_t count = by_last_use.size();
  for (const auto& [last_use, queue] : by_last_use) {
    if (count > limit_ && queue->close_if_idle_since(now - kIdleAfter)) --count;
  }
}

}  // namespace crossdock::nccl
