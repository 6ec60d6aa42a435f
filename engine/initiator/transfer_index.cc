#include "engine/initiator/transfer_index.h"

#include <algorithm>
#include <utility>

namespace crossdock {
namespace {

template <class Function>
void for_each_resource(const PeerTransfer::Request& request, const Function& function) {
  for (const auto& region : request.regions) function(region.get());
  for (const auto& remote : request.remotes) function(remote.get());
  if (request.atomic) function(request.atomic->remote.get());
}

}  // namespace

void TransferIndex::add_changed(std::weak_ptr<ActiveTransfers> peer) {
  const std::scoped_lock lock(mutex_);
  sweep_.erase_if_doubled(changed_, [](const auto& weak) { return weak.expired(); });
  changed_.push_back(std::move(peer));
}

TransferIndex::Users TransferIndex::users_of(const void* resource) {
  Users users;
  const std::scoped_lock one_search(search_mutex_);
  std::unique_lock lock(mutex_);
  const std::vector<std::weak_ptr<ActiveTransfers>> changed = std::exchange(changed_, {});
  sweep_ = {};
  lock.unlock();

  for (const auto& weak : changed) {
    if (const std::shared_ptr<ActiveTransfers> active = weak.lock()) {
      const std::scoped_lock peer_lock(active->peer_.mutex());
      users.being_copied |= active->update_index(resource);
    }
  }

  lock.lock();
  if (const auto found = users_.find(resource); found != users_.end()) {
    for (PeerTransfer* user : found->second) users.transfers.push_back(user->shared_from_this());
  }
  lock.unlock();
  std::ranges::sort(users.transfers, {}, &PeerTransfer::posted);
  return users;
}

void ActiveTransfers::announce_to_index() {
  index_.add_changed(peer_.share(*this));
  announced_ = true;
}

bool ActiveTransfers::update_index(const void* resource) {
  announced_ = false;
  // Inline copies are not indexed, so the next search must come here again.
  if (!copies_.empty()) announce_to_index();
  const std::scoped_lock lock(index_.mutex_);
  for (auto newest = list_.rbegin(); newest != list_.rend() && !std::exchange((*newest)->indexed, true); ++newest) {
    for_each_resource((*newest)->request, [&](const void* used) { index_.users_[used].insert(newest->get()); });
  }
  return std::ranges::any_of(
      copies_, [&](const InlineCopy* copy) { return copy->region == resource || copy->remote == resource; });
}

std::shared_ptr<PeerTransfer> ActiveTransfers::remove(PeerTransfer& transfer) {
  if (transfer.indexed) {
    const std::scoped_lock lock(index_.mutex_);
    auto& users = index_.users_;
    for_each_resource(transfer.request, [&](const void* resource) {
      const auto found = users.find(resource);
      if (found != users.end() && found->second.erase(&transfer) > 0 && found->second.empty()) users.erase(found);
    });
  }
  std::shared_ptr<PeerTransfer> removed = std::move(*transfer.position);
  list_.erase(transfer.position);
  return removed;
}

}  // namespace crossdock
