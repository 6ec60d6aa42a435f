#include "engine/initiator/remote_state.h"

#include <algorithm>

namespace crossdock {

SaltedLayout::SaltedLayout(const Grant& grant) {
  for (Pattern pattern : grant.layout.patterns()) {
    pattern.shift(grant.buffers[pattern.tag].salted_origin);
    pattern.tag = 0;
    low = std::min(low, pattern.low);
    high = std::max(high, pattern.high);
    layout.append(std::move(pattern));
  }
}

const Ticket::Part* RemoteState::part_named(std::string_view name) const {
  if (!ticket.named) return nullptr;
  std::call_once(parts_indexed_, [this] {
    for (const Ticket::Part& part : ticket.parts) parts_by_name_.emplace(part.name, &part);
  });
  const auto found = parts_by_name_.find(name);
  return found == parts_by_name_.end() ? nullptr : found->second;
}

void RemoteState::drop_grant() {
  grant.reset();
  inflight.reset();
  salted.reset();
  routes.clear();
  incomplete_routes.clear();
}

}  // namespace crossdock
