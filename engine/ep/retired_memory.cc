#include "engine/ep/retired_memory.h"

#include <algorithm>

namespace crossdock::ep {

RetiredMemory::RetiredMemory(const Membership& membership, Duration close_timeout)
    : tickets_(membership.tickets), close_timeout_(close_timeout) {
  for (const auto& region : {membership.flags, membership.mailbox, membership.arena, membership.relay}) {
    if (region) regions_.push_back(*region);
  }
}

void RetiredMemory::revoke(Endpoint& endpoint) {
  for (std::size_t index = 0; index < tickets_.size(); ++index) {
    if (index == revocations_.size()) {
      revocations_.push_back(endpoint.revoke(tickets_[index]));
    } else if (revocations_[index].error()) {
      revocations_[index] = endpoint.revoke(tickets_[index]);
    }
  }
}

bool RetiredMemory::wait_until(Instant deadline, const Poll& poll) const {
  while (!wait_for(revocations_, kPollInterval, false) && Clock::now() < deadline) poll();
  return is_fenced();
}

bool RetiredMemory::free_if_fenced() const {
  const bool fenced = is_fenced();
  if (fenced) std::ranges::for_each(regions_, &Region::close);
  return fenced;
}

bool RetiredMemory::is_fenced() const {
  return std::ranges::all_of(revocations_, [](const Transfer& one) { return one.done() && !one.error(); });
}

}  // namespace crossdock::ep
