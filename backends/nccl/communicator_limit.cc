#include "backends/nccl/communicator_limit.h"

#include <algorithm>
#include <map>

namespace crossdock::nccl {

void CommunicatorLimit::add(std::shared_ptr<Mailroom> mailroom) {
  const std::scoped_lock lock(mutex_);
  open_.push_back(std::move(mailroom));
}

void CommunicatorLimit::enforce(Instant now) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(open_, [](const auto& mailroom) { return mailroom->closed(); });
  std::size_t count = open_.size();
  if (count <= most_) return;
  std::multimap<Instant, Mailroom*> by_last_use;
  for (const auto& mailroom : open_) by_last_use.emplace(mailroom->last_used(), mailroom.get());
  for (const auto& [last_use, mailroom] : by_last_use) {
    if (count > most_ && mailroom->close_if_idle_since(now - kIdleAfter)) --count;
  }
}

}  // namespace crossdock::nccl
