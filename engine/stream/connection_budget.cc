#include "engine/stream/connection_budget.h"

#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "crossdock/limits.h"

namespace crossdock {

DescriptorUse DescriptorUse::now() {
  rlimit limits{};
  getrlimit(RLIMIT_NOFILE, &limits);
  struct stat folder{};
  if (stat("/proc/self/fd", &folder) == 0 && folder.st_size > 0)
    return {limits.rlim_cur, static_cast<std::uint64_t>(folder.st_size)};
  const int lowest = eventfd(0, EFD_CLOEXEC);  // A new descriptor gets the lowest number that is free.
  if (lowest < 0) return {limits.rlim_cur, limits.rlim_cur};
  ::close(lowest);
  return {limits.rlim_cur, static_cast<std::uint64_t>(lowest)};
}

ConnectionBudget::Lease ConnectionBudget::admit(Member& member, const void* peer, bool extra) {
  const DescriptorUse descriptors = descriptors_();
  const std::uint64_t capacity = std::min<std::uint64_t>(descriptors.limit, limits::kConnections) / 2;
  // The rest of the process may hold far more than the other half. The last quarter is then left to it.
  const bool scarce = descriptors.in_use >= descriptors.limit - descriptors.limit / 4;
  // The lease is made before the lock is taken, since dropping it takes the lock.
  Lease lease(&member, [self = shared_from_this(), peer](const Member* leaving) {
    const std::scoped_lock lock(self->mutex_);
    self->remove(peer, *leaving);
  });

  const std::scoped_lock lock(mutex_);
  if (extra) {
    const auto own = peers_.find(peer);
    const std::size_t with_this = 1 + (own == peers_.end() ? 0 : own->second.size());
    if (scarce || (count_ >= capacity && !close_an_extra(with_this))) return nullptr;
  } else {
    // When descriptors are scarce, a second connection closes to make up for the peer's control connection. That stops
    // at an eighth of the budget, or a lasting scarcity would leave the peers one connection to take turns at.
    const std::size_t keep = scarce && count_ > capacity / 8 ? std::min<std::uint64_t>(capacity, count_ - 1) : capacity;
    while (count_ >= keep && (close_an_extra(0) || close_least_recent())) continue;
  }
  peers_[peer].push_back({&member, extra});
  ++count_;
  return lease;
}

bool ConnectionBudget::close_an_extra(std::size_t more_than) {
  const void* busiest = nullptr;
  Member* newest = nullptr;
  for (const auto& [peer, entries] : peers_) {
    if (entries.size() <= more_than) continue;
    const auto found = std::ranges::find(entries.rbegin(), entries.rend(), true, &Entry::extra);
    if (found == entries.rend()) continue;
    more_than = entries.size();
    busiest = peer;
    newest = found->member;
  }
  if (newest) close(busiest, *newest);
  return newest != nullptr;
}

bool ConnectionBudget::close_least_recent() {
  const void* its_peer = nullptr;
  Member* oldest = nullptr;
  for (const auto& [peer, entries] : peers_) {
    for (const Entry& entry : entries) {
      if (oldest && entry.member->last_progress() >= oldest->last_progress()) continue;
      its_peer = peer;
      oldest = entry.member;
    }
  }
  if (oldest) close(its_peer, *oldest);
  return oldest != nullptr;
}

void ConnectionBudget::close(const void* peer, Member& member) {
  remove(peer, member);
  member.ask_to_close();
}

void ConnectionBudget::remove(const void* peer, const Member& member) {
  const auto found = peers_.find(peer);
  if (found == peers_.end()) return;
  count_ -= found->second.remove_if([&](const Entry& entry) { return entry.member == &member; });
  if (found->second.empty()) peers_.erase(found);
}

}  // namespace crossdock
