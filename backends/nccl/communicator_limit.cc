#include "backends/nccl/communicator_limit.h"

#include <algorithm>
#include <map>

namespace crossdock::nccl {

void CommunicatorLimit::add(std::shared_ptr<StagingQueue> staging_queue) {
  const std::scoped_lock lock(mutex_);
  open_.push_back(std::move(staging_queue));
}

void CommunicatorLimit::enforce(Instant now) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(open_, [](const auto& staging_queue) { return staging_queue->closed(); });
  std::size_t count = open_.size();
  if (count <= most_) return;
  std::multimap<Instant, StagingQueue*> by_last_use;
  for (const auto& staging_queue : open_) by_last_use.emplace(staging_queue->last_used(), staging_queue.get());
  for (const auto& [last_use, staging_queue] : by_last_use) {
    if (count > most_ && staging_queue->close_if_idle_since(now - kIdleAfter)) --count;
  }
}

}  // namespace crossdock::nccl
