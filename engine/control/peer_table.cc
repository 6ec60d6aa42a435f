#include "engine/control/peer_table.h"

namespace crossdock {

std::shared_ptr<Pairing> PeerTable::find(Incarnation incarnation) const {
  const std::scoped_lock lock(mutex_);
  const auto found = peers_.find(incarnation);
  return found == peers_.end() ? nullptr : found->second.lock();
}

std::shared_ptr<Pairing> PeerTable::find_or_make(Incarnation incarnation, const std::string& name,
                                                 const std::string& address) {
  const std::scoped_lock lock(mutex_);
  sweep_.erase_if_doubled(peers_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Pairing>& entry = peers_[incarnation];
  std::shared_ptr<Pairing> peer = entry.lock();
  if (!peer) entry = peer = factory_(incarnation, name, address);
  return peer;
}

std::vector<std::shared_ptr<Pairing>> PeerTable::all() const {
  std::vector<std::shared_ptr<Pairing>> alive;
  const std::scoped_lock lock(mutex_);
  alive.reserve(peers_.size());
  for (const auto& [incarnation, weak] : peers_) {
    if (auto peer = weak.lock()) alive.push_back(std::move(peer));
  }
  return alive;
}

}  // namespace crossdock
