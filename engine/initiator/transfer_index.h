#pragma once

#include <list>
#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "engine/initiator/peer_transfer.h"

namespace crossdock {

/// The transfers that have started and not ended, oldest first. Used under the endpoint's lock.
class ActiveTransfers {
 public:
  using List = std::list<std::shared_ptr<TransferState>>;

  void add(const std::shared_ptr<TransferState>& operation) {
    operation->listed = list_.insert(list_.end(), operation);
  }
  std::shared_ptr<TransferState> remove(TransferState& operation);
  const List& all() const { return list_; }

  /// Those that use a region, an opened ticket or a peer, oldest first.
  std::vector<std::shared_ptr<TransferState>> users_of(const void* resource);

 private:
  List list_;
  /// Filled only when it is asked, so that a transfer which ends before then pays nothing for it.
  std::unordered_map<const void*, std::unordered_set<TransferState*>> users_;
};

}  // namespace crossdock
