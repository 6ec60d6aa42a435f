#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "engine/transport/peer_state.h"

namespace crossdock {

/// Keeps alive the paired peers that have no connection. They may come back and send their calls again, and each call
/// must still be applied only once. Thread-safe.
class DormantPeers {
 public:
  /// Returns the peer that has been dormant longest, if it had to make room.
  std::shared_ptr<PeerState> add(std::shared_ptr<PeerState> peer) {
    const std::scoped_lock lock(mutex_);
    const PeerState* const added = peer.get();
    take(added);
    positions_[added] = by_age_.insert(by_age_.end(), std::move(peer));
    return by_age_.size() > kMaxPeers ? take(by_age_.front().get()) : nullptr;
  }

  /// The caller keeps the peer alive.
  void remove(const PeerState& peer) {
    const std::scoped_lock lock(mutex_);
    take(&peer);
  }

 private:
  using List = std::list<std::shared_ptr<PeerState>>;

  static constexpr std::size_t kMaxPeers = 4096;

  std::shared_ptr<PeerState> take(const PeerState* peer) {
    const auto entry = positions_.extract(peer);
    if (!entry) return nullptr;
    std::shared_ptr<PeerState> taken = std::move(*entry.mapped());
    by_age_.erase(entry.mapped());
    return taken;
  }

  std::mutex mutex_;
  List by_age_;
  std::unordered_map<const PeerState*, List::iterator> positions_;
};

}  // namespace crossdock
