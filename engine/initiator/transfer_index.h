#pragma once

// Which transfers are under way, to each peer and through each region or remote.

#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "engine/initiator/peer_transfer.h"
#include "engine/os/mutex.h"
#include "engine/os/sweep.h"

namespace crossdock {

class ActiveTransfers;

/// Finds the transfers that use a region or a remote, whatever their peer. Thread-safe.
///
/// It is filled only when it is asked, so a transfer that ends before then pays nothing for it, and posting touches no
/// memory that other peers' transfers touch.
class TransferIndex {
 public:
  struct Users {
    PeerTransfers transfers;    ///< The oldest first.
    bool being_copied = false;  ///< A posting thread is in the middle of an InlineCopy.
  };

  /// `resource` is a RegionState or a RemoteState. This takes peers' locks, so the caller holds no lock.
  Users users_of(const void* resource);

 private:
  friend class ActiveTransfers;

  void add_changed(std::weak_ptr<ActiveTransfers> peer);

  /// Held for a whole search. Without it, a search could miss the peers that another has taken and not yet indexed.
  os::RankedMutex<os::LockRank::transfer_index> search_mutex_;

  std::mutex mutex_;
  std::vector<std::weak_ptr<ActiveTransfers>> changed_;  ///< The peers that may have transfers which aren't indexed.
  AmortizedSweep sweep_;
  std::unordered_map<const void*, std::unordered_set<PeerTransfer*>> users_;
};

/// One peer's transfers that have started and not ended. Used under the peer's lock.
class ActiveTransfers {
 public:
  using List = std::list<std::shared_ptr<PeerTransfer>>;

  /// A small copy that its posting thread is making, with no PeerTransfer. It lives on that thread's stack.
  struct InlineCopy {
    const RegionState* region;
    const RemoteState* remote;
  };

  ActiveTransfers(PeerState& peer, TransferIndex& index) : peer_(peer), index_(index) {}

  /// Must come before the check that a new transfer's regions are open. A region is marked closed before its users are
  /// searched for, so either that check fails or the search finds this peer.
  void announce() {
    if (!announced_) announce_to_index();
  }

  void add(const std::shared_ptr<PeerTransfer>& transfer) { transfer->position = list_.insert(list_.end(), transfer); }
  std::shared_ptr<PeerTransfer> remove(PeerTransfer& transfer);
  /// The oldest first.
  const List& all() const { return list_; }

  void add(const InlineCopy& copy) { copies_.push_back(&copy); }
  void remove(const InlineCopy& copy) { std::erase(copies_, &copy); }
  bool has_inline_copies() const { return !copies_.empty(); }

 private:
  friend class TransferIndex;

  void announce_to_index();
  /// Adds the new transfers to the index, and returns whether an inline copy is using the resource.
  bool update_index(const void* resource);

  PeerState& peer_;
  TransferIndex& index_;
  List list_;
  std::vector<const InlineCopy*> copies_;
  bool announced_ = false;
};

}  // namespace crossdock
